"""The pieces of text in a request body of any route: finding them, and changing them."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from prefixstore.prompts.routes import Body

Path = tuple[str | int, ...]

CACHE_MARKS = ("cache_control", "prompt_cache_breakpoint")
# vLLM strips this line, which differs in every request, from the start of a system text.
BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header.*\n?")
_TEXT_TYPES = ("text", "input_text", "output_text")
_STRUCTURE_TYPES = (
    *("tool_use", "tool_result", "tool_reference", "thinking", "redacted_thinking", "refusal"),
    *("message", "function_call", "function_call_output", "reasoning", "reasoning_text"),
    *("custom_tool_call", "custom_tool_call_output"),
)
# vLLM may take a part with such a key for media whatever its type, and then fetches it.
_MEDIA_KEY = re.compile("image|audio|video|file|source|uuid|embeds")
_LEADING_TEXTS = {
    "instruction": "system",
    "instructions": "system",
    "system": "system",
    "prompt": "prompt",
    "query": "query",
}


class Passage(NamedTuple):
    path: Path
    role: str
    text: str
    cached: bool = False
    """Whether the client marked it as the end of what is fixed."""


def passages(body: Body) -> list[Passage]:
    """In the order in which they are read."""
    found: list[Passage] = []
    for name, role in _LEADING_TEXTS.items():
        found += _texts((name,), role, body.get(name))
    if isinstance(body.get("input"), str):
        found.append(Passage(("input",), "prompt", body["input"]))
    if "query" in body:
        found += _texts(("documents",), "document", body.get("documents"))
    for number, turn in enumerate(body.get(name := turns_field(body)) or ()):
        if isinstance(turn, dict) and "role" in turn:
            role = "system" if turn["role"] == "developer" else turn["role"]
            texts = list(_texts((name, number, "content"), role, turn.get("content")))
            if texts and is_cache_marked(turn):
                texts[-1] = texts[-1]._replace(cached=True)
            found += texts
    return found


def turns_field(body: Body) -> str:
    return "input" if isinstance(body.get("input"), list) else "messages"


def replaced(value: Any, path: Path, new: Any) -> Any:
    """A copy that has `new` at `path`."""
    if not path:
        return new
    copy = value.copy()
    copy[path[0]] = replaced(value[path[0]], path[1:], new)
    return copy


def edited(body: Body, change: Callable[[str], str]) -> Body:
    for passage in passages(body):
        if (text := change(passage.text)) != passage.text:
            body = replaced(body, passage.path, text)
    return body


def up_to(body: Body, path: Path) -> Body:
    """Without the turns and parts that come after `path`."""
    value: Any = body
    for depth, step in enumerate(path):
        if isinstance(step, int):
            body = replaced(body, path[:depth], value := value[: step + 1])
        value = value[step]
    return body if path[0] == turns_field(body) else body | {turns_field(body): []}


def is_cache_marked(value: Any) -> bool:
    return isinstance(value, dict) and any(value.get(mark) for mark in CACHE_MARKS)


def is_text_part(part: Any) -> bool:
    return (
        isinstance(part, dict)
        and part.get("type") in _TEXT_TYPES
        and isinstance(part.get("text"), str)
        and not any(map(_MEDIA_KEY.search, part))
    )


def first_media(body: Body) -> Path | None:
    """Where the first part lies that is neither text nor a tool's call or result."""
    for name in ("system", turns_field(body)):
        if isinstance(body.get(name), list) and (path := _media_in(body[name], (name,))):
            return path
    return None


def text_before_media(body: Body, stand_in: str) -> Body | None:
    """The request up to its first media, which `stand_in` replaces. None if it has no media."""
    if (path := first_media(body)) is None:
        return None
    part = {"type": "input_text" if path[0] == "input" else "text", "text": stand_in}
    is_turn = len(path) == 2 and path[0] != "system"
    return up_to(
        replaced(body, path, {"role": "user", "content": [part]} if is_turn else part), path
    )


def _media_in(items: list[Any], path: Path) -> Path | None:
    for number, item in enumerate(items):
        if isinstance(item, list) and (found := _media_in(item, (*path, number))):
            return found
        if isinstance(item, dict) and not is_text_part(item):
            is_in_a_turn = "content" in path or "output" in path
            is_turn = not is_in_a_turn and "role" in item
            if not is_turn and (
                item.get("type") not in _STRUCTURE_TYPES or any(map(_MEDIA_KEY.search, item))
            ):
                return (*path, number)
            for name in ("content", "output"):
                inner = item.get(name)
                if isinstance(inner, list) and (found := _media_in(inner, (*path, number, name))):
                    return found
    return None


def _texts(path: Path, role: str, content: Any) -> Iterator[Passage]:
    if isinstance(content, str):
        yield Passage(path, role, content)
    for number, part in enumerate(content if isinstance(content, list) else ()):
        if isinstance(part, str):
            yield Passage((*path, number), role, part)
        elif is_text_part(part):
            yield Passage((*path, number, "text"), role, part["text"], is_cache_marked(part))
