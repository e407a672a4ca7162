"""Finding a prompt's prefix: render it with several inputs and keep the tokens they all share.

That takes in the template's tokens after the fixed text and stays clear of token merges.
"""

import datetime
import json
from collections.abc import Callable

from prefixstore.common.errors import PrefixStoreError
from prefixstore.prompts.passages import edited, is_text_part, passages, replaced, turns_field
from prefixstore.prompts.prompt import MARKER, Prompt
from prefixstore.prompts.routes import Body, Route, route_of
from prefixstore.prompts.starts import shared_start

Render = Callable[[Body], list[int]]

# One input for each kind of first character that a tokenizer may merge with the text before it.
PROBES = ("a", "The", " x", "\nx", "7", ".", '"x', "中")
# A character that merges with nothing.
UNUSUAL = "\ue000"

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
        prefix = shared_start([first, *(render(with_input(spelling, p)) for p in PROBES[1:])])
        if prefix and prefix not in prefixes:
            prefixes.append(prefix)
    if not prefixes:
        raise PrefixStoreError(
            f"The prompt {prompt.name!r} has no fixed tokens. Put the fixed text before {MARKER}."
        )
    return prefixes


def with_input(body: Body, text: str) -> Body:
    """The request that a client would send to ask about `text`."""
    marked, filled = _is_marked(body), edited(body, lambda each: each.replace(MARKER, text))
    route = route_of(body)
    for name in ("documents", "tools", "chat_template_kwargs"):
        if MARKER in (written := json.dumps(filled.get(name))):
            filled = filled | {name: json.loads(written.replace(MARKER, json.dumps(text)[1:-1]))}
    if route is Route.SCORE:
        return {"documents": [text]} | filled
    if route in (Route.COMPLETION, Route.INPUT):
        (only,) = passages(body)
        return filled if marked else dict(replaced(body, only.path, only.text + text))
    turns = filled[name := turns_field(body)]
    roles = [turn.get("role") for turn in turns if turn.get("role") != "system"]
    is_marked_in_a_turn = any(
        MARKER in each.text and each.role != "system" for each in passages(body)
    )
    if is_marked_in_a_turn or (marked and roles[-1:] == ["user"]):
        return filled
    return filled | {name: [*turns, {"role": "user", "content": text}]}


def ends_with_fixed_user_turn(body: Body) -> bool:
    """True of a saved example request whose last question was not replaced by the marker."""
    turns = body.get(turns_field(body))
    return bool(turns and turns[-1].get("role") == "user" and not _is_marked(body))


def holds_date(rendered: str, prompt: Prompt) -> bool:
    """Whether the template, not the prompt, wrote today's date. The server's day may differ."""
    days = (datetime.date.today() + datetime.timedelta(days=shift) for shift in (-1, 0, 1))
    dates = (day.strftime(form) for day in days for form in _DATE_FORMATS)
    return any(date in rendered and date not in prompt.body for date in dates)


def is_captured(body: Body) -> bool:
    """Cache marks or several system texts show an agent's own request, and not a typed text."""
    return has_cache_mark(body) or sum(each.role == "system" for each in passages(body)) > 1


def has_cache_mark(body: Body) -> bool:
    return any(passage.cached for passage in passages(body))


def _is_marked(body: Body) -> bool:
    return any(MARKER in passage.text for passage in passages(body))


def _spellings(body: Body) -> list[Body]:
    """The ways a client may send one file: with LF for CRLF, without the final newline, and as
    content parts."""
    if is_captured(body):
        return [body]
    changes: list[Callable[[str], str]] = [
        lambda text: text,
        lambda text: text.rstrip("\r\n"),
        lambda text: text.removesuffix("\n").removesuffix("\r"),
    ]
    found = [edited(text, change) for text in (body, edited(body, with_lf)) for change in changes]
    if route_of(body) is Route.CHAT:
        found += [body | {"messages": [*map(_other_form, each["messages"])]} for each in found]
    return [each for i, each in enumerate(found) if each not in found[:i]]


def with_lf(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _other_form(message: Body) -> Body:
    content = message.get("content")
    if message["role"] not in ("system", "developer"):
        return message
    if isinstance(content, str):
        return message | {"content": [{"type": "text", "text": content}]}
    if content and len(content) == 1 and is_text_part(content[0]):
        return message | {"content": content[0]["text"]}
    return message
