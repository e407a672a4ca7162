"""Where a model's chat template puts each option, found by trying it. Needs no vLLM."""

import functools
import json
from collections.abc import Sequence
from contextlib import suppress
from enum import IntEnum
from pathlib import Path
from typing import Any

from jinja2.sandbox import ImmutableSandboxedEnvironment

from prefixstore import arguments
from prefixstore.model_files import model_file
from prefixstore.prompts.requests import template_options
from prefixstore.prompts.routes import Body

_TEXTS = {"system": "SYSTEM\ue000", "user": "USER\ue000"}
_TURNS = [{"role": role, "content": text} for role, text in _TEXTS.items()]
_TOOL = {"name": "f", "description": "", "parameters": {"type": "object", "properties": {}}}
_STAND_INS: dict[str, Body] = {
    "tools": {"tools": [{"type": "function", "function": _TOOL}]},
    "documents": {"documents": [{"title": "t", "text": "x", "doc_id": "1"}]},
    "tool_choice": {},
    "response_format": {},
}


class Place(IntEnum):
    BEFORE_SYSTEM = 0
    """Or wherever that cannot be ruled out."""
    AFTER_SYSTEM = 1
    AFTER_INPUT = 2


class Template:
    def __init__(self, model: str, vllm_args: Sequence[str]) -> None:
        self._template: Any = None
        defaults = arguments.value(vllm_args, "--default-chat-template-kwargs")
        self._defaults = arguments.json_object(defaults or "")
        self._place = functools.lru_cache(1024)(self._find_place)
        with suppress(Exception):  # any template that cannot be read leaves every place unknown
            environment = ImmutableSandboxedEnvironment(
                trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
            )
            environment.filters["tojson"] = lambda value, *_, **__: json.dumps(value)
            environment.globals["strftime_now"] = str
            self._template = environment.from_string(_source(model, vllm_args))
        later = [*_TURNS, {"role": "assistant", "content": "b"}, {"role": "user", "content": "c"}]
        first, second = self._starts({}, _TURNS), self._starts({}, later)
        self.moves_system_text = bool(first and second and first[0] != second[0])

    def place(self, name: str, value: Any) -> Place:
        """Of one field of a request, or of `chat_template_kwargs` with one key."""
        if name in ("reasoning", "output_config") and isinstance(value, dict):
            chat = {"reasoning_effort": value["effort"]} if value.get("effort") else {}
        elif name == "thinking" and isinstance(value, dict):
            chat = {"reasoning_effort": "none" if value.get("type") == "disabled" else "high"}
        elif name in ("reasoning_effort", "chat_template_kwargs"):
            chat = {name: value}
        elif (chat := _STAND_INS.get(name, {name: None})) == {name: None}:
            return Place.BEFORE_SYSTEM
        return self._place(json.dumps(chat)) if chat else Place.AFTER_INPUT

    def _find_place(self, chat: str) -> Place:
        options = template_options(json.loads(chat))
        options |= options.pop("chat_template_kwargs", {})
        usual, changed = self._starts({}, _TURNS), self._starts(options, _TURNS)
        if not (usual and changed):
            return Place.BEFORE_SYSTEM
        return next((p for p in Place if usual[p : p + 1] != changed[p : p + 1]), Place.AFTER_INPUT)

    def _starts(self, options: Body, messages: list[Body]) -> list[str]:
        """What comes before the system text, and before the user's."""
        with suppress(Exception):  # a template may raise anything
            given = self._defaults | options | {"messages": messages, "add_generation_prompt": True}
            text = self._template.render({"bos_token": "", "eos_token": ""} | given)
            return [text[: text.index(each)] for each in _TEXTS.values()]
        return []


def _source(model: str, vllm_args: Sequence[str]) -> str:
    if given := arguments.value(vllm_args, "--chat-template"):
        return given if "{" in given else Path(given).read_text()
    source = arguments.value(vllm_args, "--tokenizer") or model
    with suppress(OSError):
        return Path(model_file(source, "chat_template.jinja")).read_text()
    return str(
        json.loads(Path(model_file(source, "tokenizer_config.json")).read_bytes())["chat_template"]
    )
