"""Finding a prompt's prefix: render it with several inputs and keep the tokens they all share.

That takes in the template's tokens after the fixed text and stays clear of token merges.
"""

import datetime
import json
from collections.abc import Callable, Sequence
from typing import Any

from prefixstore.errors import PrefixStoreError
from prefixstore.prompts.prompt import MARKER, Body, Prompt

Render = Callable[[Body], list[int]]

# One input for each kind of first character that a tokenizer may merge with the text before it.
PROBES = ("a", "The", " x", "\nx", "7", ".", '"x', "中")

_DATE_FORMATS = ("%Y-%m-%d", "%d %b %Y", "%d %B %Y", "%B %d, %Y", "%b %d, %Y", "%Y/%m/%d")


def find_prefixes(prompt: Prompt, render: Render) -> list[list[int]]:
    """The distinct prefixes of a prompt's spellings. The first is that of the text as written."""
    body = prompt.request()
    if "prompt_token_ids" in body:
        return [body["prompt_token_ids"]]
    prefixes: list[list[int]] = []
    seen: list[list[int]] = []
    for spelling in _spellings(body):
        first = render(with_input(spelling, PROBES[0]))
        if first in seen:
            continue
        seen.append(first)
        others = (render(with_input(spelling, probe)) for probe in PROBES[1:])
        prefix = first[: min(common_length(first, other) for other in others)]
        if prefix and prefix not in prefixes:
            prefixes.append(prefix)
    if not prefixes:
        raise PrefixStoreError(
            f"The prompt {prompt.name!r} has no fixed tokens. Put the fixed text before {MARKER}."
        )
    return prefixes


def common_length(a: Sequence[Any], b: Sequence[Any]) -> int:
    differences = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differences, min(len(a), len(b)))


def with_input(body: Body, text: str) -> Body:
    """The request that a client would send to ask about `text`."""
    if "prompt" in body:
        return body | {"prompt": _fill(body["prompt"], text) or body["prompt"] + text}
    marked = _is_marked(body)
    messages = [_edit(m, lambda content: _fill(content, text) or content) for m in body["messages"]]
    if not marked or messages[-1]["role"] != "user":
        messages.append({"role": "user", "content": text})
    return body | {"messages": messages}


def ends_with_fixed_user_turn(body: Body) -> bool:
    """True of a saved example request whose last question was not replaced by the marker."""
    messages = body.get("messages")
    return bool(messages and messages[-1]["role"] == "user" and not _is_marked(body))


def holds_date(rendered: str, prompt: Prompt) -> bool:
    """Whether the template, not the prompt, wrote today's date. The server's day may differ."""
    days = (datetime.date.today() + datetime.timedelta(days=shift) for shift in (-1, 0, 1))
    dates = (day.strftime(form) for day in days for form in _DATE_FORMATS)
    return any(date in rendered and date not in prompt.body for date in dates)


def _is_marked(body: Body) -> bool:
    return any(MARKER in json.dumps(message.get("content")) for message in body["messages"])


def _fill(content: str, text: str) -> str | None:
    return content.replace(MARKER, text) if MARKER in content else None


def _edit(message: Body, change: Callable[[str], str]) -> Body:
    content = message.get("content")
    if isinstance(content, str):
        return message | {"content": change(content)}
    if isinstance(content, list):
        return message | {"content": [part | {"text": change(part["text"])} for part in content]}
    return message


def _spellings(body: Body) -> list[Body]:
    """The ways a client may send one file: with LF for CRLF, without the final newline, and as
    content parts."""
    changes: list[Callable[[str], str]] = [
        lambda text: text,
        lambda text: text.rstrip("\r\n"),
        lambda text: text.removesuffix("\n").removesuffix("\r"),
    ]
    if "prompt" in body:
        texts = (body["prompt"], _lf(body["prompt"]))
        found = [body | {"prompt": change(text)} for text in texts for change in changes]
    else:
        written = body["messages"]
        found = [
            body | {"messages": [_edit(message, change) for message in messages]}
            for messages in (written, [_edit(message, _lf) for message in written])
            for change in changes
        ]
        found += [body | {"messages": [*map(_other_form, each["messages"])]} for each in found]
    return [each for i, each in enumerate(found) if each not in found[:i]]


def _lf(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _other_form(message: Body) -> Body:
    content = message.get("content")
    if message["role"] not in ("system", "developer"):
        return message
    if isinstance(content, str):
        return message | {"content": [{"type": "text", "text": content}]}
    if content and len(content) == 1:
        return message | {"content": content[0]["text"]}
    return message
