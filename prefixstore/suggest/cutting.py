"""From a request, and how many of its tokens others share, to the prompt that covers those.

Nothing is assumed of the template. Each question about it is answered by rendering a request.
"""

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from prefixstore.errors import PrefixStoreError
from prefixstore.prompts.boundary import PROBES, Render, with_input
from prefixstore.prompts.passages import (
    BILLING_LINE,
    Passage,
    passages,
    replaced,
    turns_field,
    up_to,
)
from prefixstore.prompts.prompt import MARKER, fixed_fields
from prefixstore.prompts.routes import TEXT_FIELDS, Body, objects_in
from prefixstore.prompts.starts import common_length, shared_start

# A prompt may run this far past the shared tokens, to end its system text and open the next turn.
_SLACK_TOKENS = 16
_LONG_LINE, _LONG_WORD = 200, 16
_UNUSUAL = "\ue000"
# Logs add ids and times to messages, and clients add cache marks. No template sees either.
_SEEN_KEYS = (
    *("role", "content", "name", "tool_calls", "tool_call_id", "reasoning", "reasoning_content"),
    *("type", "text"),
)


class Cut(NamedTuple):
    body: Body
    prefix: list[int]


def cut_prompt(
    request: Body, tokens: list[int], shared: int, only_system: bool, render: Render
) -> Cut | None:
    """The request has these `tokens`. None if no prompt gives their start, as after truncation."""
    cutter = _Cutter(tokens, shared, render)
    with suppress(PrefixStoreError):  # the template refuses some variation of it
        best = cutter.measured(cutter.with_markers(_tidied(request), only_system))
        while simpler := cutter.simplified(best):
            best = simpler
        return best if best.prefix else None
    return None


class _Cutter(NamedTuple):
    tokens: list[int]
    shared: int
    render: Render

    def with_markers(self, request: Body, only_system: bool) -> Body:
        """With the marker in place of all text that lies past the shared tokens."""
        body, last_fixed = request, -1
        for passage in passages(request):
            may_be_fixed = passage.role == "system" or not only_system
            text = self._fixed_text(request, passage) if may_be_fixed else MARKER
            body = replaced(body, passage.path, text)
            if text != MARKER and passage.path[0] == turns_field(body):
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
        """With no prefix if the request would not hit it, or if it has tokens that few share."""
        prefix = shared_start([self.render(with_input(body, probe)) for probe in PROBES])
        fits = prefix == self.tokens[: len(prefix)] and len(prefix) <= self.shared + _SLACK_TOKENS
        return Cut(body, prefix if fits else [])

    def simplified(self, cut: Cut) -> Cut | None:
        for body in _simpler_forms(cut.body):
            with suppress(PrefixStoreError):
                if len((simpler := self.measured(body)).prefix) >= len(cut.prefix):
                    return simpler
        return None

    def _fixed_text(self, request: Body, passage: Passage) -> str:
        def is_unshared(length: int) -> bool:
            """Whether a change after so many characters comes after the shared tokens."""
            changed = replaced(request, passage.path, passage.text[:length] + _UNUSUAL)
            return common_length(self.render(changed), self.tokens) > self.shared

        text = passage.text
        if not text or not is_unshared(len(text)):
            return text
        if is_unshared(0):
            return MARKER
        length = bisect_left(range(len(text)), True, key=is_unshared) - 1
        if passage.role == "system" and len(text[length:].strip()) < _LONG_WORD // 2:
            return text
        return _settled(text[:length]) + MARKER


def _settled(text: str) -> str:
    """Cut a shared start back to where a person would say that the fixed text ends."""
    end = max(text.rfind("\n"), text.rfind(": ")) + 1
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
    """Each is shorter than the body, so that simplifying comes to an end."""
    found = passages(body)
    system = "".join(each.text for each in found if each.role == "system")
    plain = {"messages": [{"role": "system", "content": system}]}
    if body == plain:
        return
    if system and MARKER not in system[: -len(MARKER)]:
        yield plain
    name = turns_field(body)
    marked = next((each for each in found if MARKER in each.text), None)
    if marked and name in body and (shorter := up_to(body, marked.path)) != body:
        yield shorter
    turns = objects_in(body.get(name))
    if (
        turns
        and turns[-1] == {"role": "user", "content": MARKER}
        and (turns[1:] or body.get("tools"))
    ):
        yield body | {name: turns[:-1]}
    for option in [each for each in body if each not in TEXT_FIELDS]:
        dropped = (option, "tool_choice") if option == "tools" else (option,)
        yield {key: value for key, value in body.items() if key not in dropped}
    if (
        found
        and found[0].role == "prompt"
        and found[0].text.endswith(MARKER)
        and found[0].text != MARKER
    ):
        yield replaced(body, found[0].path, found[0].text.removesuffix(MARKER))
