"""Prompt files, folders of them and standard input."""

import json
import os
import re
import stat
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from prefixstore.common.display import format_size
from prefixstore.common.errors import PrefixStoreError, UsageError
from prefixstore.prompts.formats import parse_toml, parse_yaml
from prefixstore.prompts.other_formats import FRONT_MATTER, doubt_about
from prefixstore.prompts.prompt import Prompt, make_prompt, normal_name
from prefixstore.prompts.requests import has_request_fields, unwrapped
from prefixstore.prompts.routes import QUERY_FIELDS, objects_in
from prefixstore.prompts.text import MAX_FILE_BYTES, STDIN, label, parse_json, read_text

MAX_PROMPTS = 100_000
MAX_TOTAL_BYTES = 512 * 2**20
FOLDER_SUFFIXES = (".txt", ".md", ".json", ".prompt")
_PARSERS = {".yaml": parse_yaml, ".yml": parse_yaml, ".toml": parse_toml}
_ROLE_MARK = re.compile(r"\{\{ *role +[\"']")


class Selection(NamedTuple):
    """Files to read, and how."""

    paths: Sequence[str]
    name: str | None = None
    raw: bool = False
    flags: Mapping[str, Any] = {}


class Read(NamedTuple):
    prompts: list[Prompt]
    doubts: dict[str, str]
    """By prompt, a warning that its file may be more than the plain text that it was taken for."""


def read_prompts(
    paths: Sequence[str], *, name: str | None = None, raw: bool = False, **flags: Any
) -> list[Prompt]:
    return read_all([Selection(paths, name, raw, flags)], pipes=True).prompts


def read_all(selections: Iterable[Selection], pipes: bool) -> Read:
    """Every limit is checked before any file is read. `pipes` allows those named one by one."""
    chosen: dict[str, tuple[str, Selection]] = {}
    total = 0
    for selection in selections:
        named = set(selection.paths)
        for name, file in _named(selection):
            if name in chosen:
                raise PrefixStoreError(
                    f"{label(chosen[name][0])} and {label(file)} would both be called {name!r}. "
                    "Rename one of them."
                )
            chosen[name] = (file, selection)
            check_count(len(chosen))
            total += _size(file, pipes and file in named)
            if total > MAX_TOTAL_BYTES:
                raise PrefixStoreError(
                    f"The prompt files come to over the limit of {format_size(MAX_TOTAL_BYTES)} "
                    f"for one command, at {file}. Check that they are the files you meant."
                )
    read = Read([], {})
    for name, (file, selection) in chosen.items():
        body, doubt = _body(file, selection.raw)
        read.prompts.append(make_prompt(name, body, label(file), **selection.flags))
        if doubt:
            read.doubts[name] = doubt
    return read


def check_count(number: int) -> None:
    if number > MAX_PROMPTS:
        raise PrefixStoreError(
            f"The prompts are over the limit of {MAX_PROMPTS:,}. Use several stores."
        )


def _named(selection: Selection) -> list[tuple[str, str]]:
    files = [file for path in selection.paths for file in expand(path)]
    if selection.name is None and STDIN in files:
        raise UsageError("A prompt from standard input needs a name. Add --name NAME.")
    if selection.name is None:
        return [(normal_name(Path(file).stem), file) for file in files]
    if len(files) != 1:
        raise UsageError(f"One name cannot serve {len(files)} files. Leave it out, or give one.")
    return [(normal_name(selection.name), files[0])]


def _size(file: str, may_be_pipe: bool) -> int:
    try:
        status = os.fstat(0) if file == STDIN else Path(file).stat()
    except (OSError, ValueError):  # reading it says why
        return 0
    if not (stat.S_ISREG(status.st_mode) or may_be_pipe):
        raise PrefixStoreError(
            f"{file} is a pipe, socket or device, and reading it might never end. Put an ordinary "
            "file in its place, or remove it."
        )
    return min(status.st_size, MAX_FILE_BYTES)


def expand(path: str) -> list[str]:
    if path == STDIN or not os.path.isdir(path):  # noqa: PTH112  (never raises)
        return [path]
    try:
        files = [
            str(file)
            for file in sorted(Path(path).iterdir())
            if file.suffix.lower() in FOLDER_SUFFIXES
            and not file.name.startswith((".", "~$"))
            and not file.is_dir()
        ]
    except OSError as error:
        raise PrefixStoreError(f"Cannot list {path}: {error.strerror}. Check its mode.") from None
    if not files:
        raise PrefixStoreError(
            f"The folder {path} holds no prompts. Their names end in {', '.join(FOLDER_SUFFIXES)}."
        )
    return files


def _body(file: str, raw: bool) -> tuple[Any, str | None]:
    """And any doubt that a file of plain text is that."""
    text = read_text(file)
    suffix = Path(file.lower().removesuffix(".gz")).suffix
    if suffix in _PARSERS and not raw:
        return _parsed(file, text, _PARSERS[suffix]), None
    if suffix in (".json", ".jsonl", ".ndjson") or (
        file == STDIN and not raw and _is_request(text)
    ):
        return parse_json(text, label(file)), None
    is_template_format = suffix in (".prompt", ".prompty")
    if is_template_format and (FRONT_MATTER.match(text) or _ROLE_MARK.search(text)):
        raise PrefixStoreError(
            f"{file} has front matter or role marks, which its library turns into messages before "
            "anything is sent. Register the system text alone in a .txt file, placeholders and "
            "all, or one request as it is sent in a .json file."
        )
    body = {"prompt": text} if raw else {"messages": [{"role": "system", "content": text}]}
    return body, doubt_about(file, text, raw)


def _parsed(file: str, text: str, parse: Callable[[str], Any]) -> Any:
    try:
        value = json.loads(json.dumps(parse(text), default=str))  # TOML has dates
        if not (has_request_fields(unwrapped(value)[1]) or objects_in(value)):
            raise ValueError('it has neither a list of messages, nor "messages" or "prompt"')
    except (ValueError, RecursionError) as error:
        raise PrefixStoreError(
            f"{file} cannot be read as a request: {str(error)[:200]}. Correct it, or if it is "
            "itself the text that clients send, end its name with .txt."
        ) from None
    return value


def _is_request(text: str) -> bool:
    """Standard input has no suffix to go by."""
    keys = (
        *("messages", "prompt", "prompt_token_ids", "role", "system", "instructions", "input"),
        *("token_ids", "texts", "inputs", "questions", *QUERY_FIELDS),
    )
    return text.lstrip().startswith(("{", "[")) and any(f'"{key}"' in text for key in keys)
