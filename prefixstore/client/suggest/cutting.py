"""From a request, and how many of its tokens others share, to the prompt that covers those.

Nothing is assumed of the template. Each question about it is answered by rendering a request.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from prefixstore.common.errors import PrefixStoreError
from prefixstore.prompts.boundary import PROBES, UNUSUAL, Render, with_input
from prefixstore.prompts.passages import (
    BILLING_LINE,
    Passage,
    is_text_part,
    passages,
    replaced,
    turns_field,
    up_to,
)
from prefixstore.prompts.prompt import MARKER, fixed_fields
from prefixstore.prompts.routes import TEXT_FIELDS, Body, objects_in
from prefixstore.prompts.starts import common_length, shared_start

_PAUSE = re.compile(r"[\n\uff1a\u3002\uff01\uff1f]|[:.!?](?= )")
_LONG_LINE, _LONG_WORD = 200, 16
# Requests that go on after a common system text may have other tokens for its last word.
_LAST_WORD_CHARACTERS, _LAST_WORD_TOKENS = 8, 4
# Logs add ids and times to messages, and clients add cache marks. No template sees either.
_SEEN_KEYS = (
    *("role", "content", "name", "tool_calls", "tool_call_id", "reasoning", "reasoning_content"),
    *("type", "text"),
)


class Cut(NamedTuple):
    body: Body
    length: int
    """The tokens that the request would hit."""


def cut_prompt(
    request: Body,
    tokens: list[int],
    shared: int,
    only_system: bool,
    is_system_common: bool,
    render: Render,
) -> Cut | None:
    """The request has these `tokens`. None if the template refuses some variation of it."""
    cutter = _Cutter(tokens, shared, is_system_common, render)
    with suppress(PrefixStoreError):
        best = cutter.measured(cutter.with_markers(_tidied(request), only_system))
        while simpler := cutter.simplified(best):
            best = simpler
        return best
    return None


class _Cutter(NamedTuple):
    tokens: list[int]
    shared: int
    is_system_common: bool
    """Whether enough other requests have this one's whole system text."""
    render: Render

    def with_markers(self, request: Body, only_system: bool) -> Body:
        """With the marker in place of all text that lies past the shared tokens."""
        body, last_fixed = request, -1
        for passage in passages(request):
            may_be_fixed = passage.role == "system" or not only_system
            text = self._fixed_text(request, passage) if may_be_fixed else MARKER
            body = replaced(body, passage.path, text)
            is_fixed = bool(text.removesuffix(MARKER))
            if is_fixed and passage.path[0] == turns_field(body):
                last_fixed = int(passage.path[1])
        if turns := objects_in(body.get(turns_field(body))):
            # A later turn may matter by its role, but none of its words may stay.
            later = [
                {"role": t["role"], "content": MARKER}
                for t in turns[last_fixed + 1 :]
                if "role" in t
            ]
            body = body | {turns_field(body): turns[: last_fixed + 1] + later}
        return body

    def measured(self, body: Body) -> Cut:
        """By the whole prompt if others share that. Or else by its stop, after the last text."""
        whole = self._prefix(body)
        if len(whole) <= self.shared and whole == self.tokens[: len(whole)]:
            return Cut(body, len(whole))
        if fixed := [each for each in passages(body) if MARKER not in each.text]:
            last = fixed[-1]
            stop = self._prefix(replaced(body, last.path, last.text.rstrip() + MARKER))
            if len(stop) <= self.shared + _LAST_WORD_TOKENS and stop == self.tokens[: len(stop)]:
                return Cut(body, len(stop))
        return Cut(body, 0)

    def _prefix(self, body: Body) -> list[int]:
        return shared_start([self.render(with_input(body, probe)) for probe in PROBES])

    def simplified(self, cut: Cut) -> Cut | None:
        """The best of its simpler forms, unless that loses a token."""
        forms = []
        for body in (each for each in _simpler_forms(cut.body) if each != cut.body):
            with suppress(PrefixStoreError):
                forms.append(self.measured(body))
        best = max(forms, key=lambda each: each.length, default=None)
        return best if best and best.length >= cut.length else None

    def _fixed_text(self, request: Body, passage: Passage) -> str:
        def is_unshared(length: int) -> bool:
            """Whether a change after so many characters comes after the shared tokens."""
            changed = replaced(request, passage.path, passage.text[:length] + UNUSUAL)
            return common_length(self.render(changed), self.tokens) > self.shared

        text = passage.text
        if not text or not is_unshared(len(text)):
            return text
        if is_unshared(0):
            return MARKER
        length = bisect_left(range(len(text)), True, key=is_unshared) - 1
        is_nearly_whole = len(text[length:].strip()) < _LAST_WORD_CHARACTERS
        if passage.role == "system" and is_nearly_whole and self.is_system_common:
            return text
        return _settled(text[:length]) + MARKER


def _settled(text: str) -> str:
    """Cut a shared start back to where a person would say that the fixed text ends."""
    end = max((each.end() for each in _PAUSE.finditer(text)), default=0)
    if len(text) - end > _LONG_LINE:
        end = text.rfind(" ") if " " in text[-_LONG_LINE:] else len(text) - _LONG_WORD
    return text[:end]


def _tidied(request: Body) -> Body:
    body = fixed_fields(request, "A request")
    for passage in reversed(passages(body)):
        if passage.role == "system" and BILLING_LINE.match(passage.text):
            body = replaced(body, passage.path, BILLING_LINE.sub("", passage.text))
    return {k: _without_marks(v) if k in TEXT_FIELDS else v for k, v in body.items()}


def _without_marks(content: object) -> object:
    """Of turns, or of the parts of one. Empty parts go too."""
    if not isinstance(content, list):
        return content
    kept = []
    for each in content:
        if isinstance(each, dict) and ("role" in each or "text" in each):
            each = {
                k: _without_marks(v) if k == "content" else v
                for k, v in each.items()
                if k in _SEEN_KEYS
            }
        if not (isinstance(each, dict) and each.get("text") == ""):
            kept.append(each)
    return kept


def _simpler_forms(body: Body) -> Iterator[Body]:
    """Each says less than the body, so that simplifying comes to an end."""
    found, name = passages(body), turns_field(body)
    system = "".join(each.text for each in found if each.role == "system")
    plain = {"messages": [{"role": "system", "content": system}]}
    if body == plain:
        return
    if system and MARKER not in system.removesuffix(MARKER):
        yield plain
    yield from _with_fewer_details(body)
    if (marked := next((each for each in found if MARKER in each.text), None)) is None:
        return
    if marked.role == "prompt" and marked.text.endswith(MARKER) and marked.text != MARKER:
        yield replaced(body, marked.path, marked.text.removesuffix(MARKER))
    if marked.path[0] != name:
        return
    if (without_later := up_to(body, marked.path)) != body:
        yield without_later
    before = found[found.index(marked) - 1]
    is_in_same_turn = before.path[:2] == marked.path[:2] and before.path < marked.path
    if marked.text == MARKER and is_in_same_turn:
        yield up_to(replaced(body, before.path, before.text + MARKER), before.path)
    *earlier, last = body[name]
    if last == {"role": "user", "content": MARKER} and (earlier or body.get("tools")):
        yield body | {name: earlier}


def _with_fewer_details(body: Body) -> Iterator[Body]:
    """Without one option or field, or with its texts blanked. It may be one request's own."""
    options = {key: value for key, value in body.items() if key not in TEXT_FIELDS}
    texts = {key: value for key, value in body.items() if key in TEXT_FIELDS}
    if "tools" in options:  # a choice of tool is refused without them
        yield {key: value for key, value in body.items() if key not in ("tools", "tool_choice")}
    yield from (texts | fewer for fewer in _with_one_less(options))
    turns = objects_in(body.get(name := turns_field(body)))
    for key in sorted({key for turn in turns for key in turn} - {"role", "content", "type"}):
        without = [{k: v for k, v in turn.items() if k != key} for turn in turns]
        last = max(number for number, turn in enumerate(turns) if key in turn)
        yield body | {name: without}
        yield replaced(body, (name, last), without[last])
    for number, turn in enumerate(turns):
        if not all(map(is_text_part, parts := objects_in(turn.get("content")))):
            yield replaced(body, (name, number, "content"), [*filter(is_text_part, parts)])


def _with_one_less(values: Body) -> Iterator[Body]:
    for key, value in values.items():
        yield {k: v for k, v in values.items() if k != key}
        if (blank := _blanked(value)) != value:
            yield values | {key: blank}
        if isinstance(value, dict):
            yield from (values | {key: fewer} for fewer in _with_one_less(value))


def _blanked(value: object) -> object:
    if isinstance(value, dict):
        return {key: _blanked(each) for key, each in value.items()}
    if isinstance(value, list):
        return [*map(_blanked, value[:1])]
    return MARKER if isinstance(value, str) else value
