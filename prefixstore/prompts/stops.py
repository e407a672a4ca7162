"""Shorter prefixes, for requests that leave a prompt before its end.

A recurrent state cannot step back, so without these such a request would get nothing.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from prefixstore.common.errors import RefusedError
from prefixstore.prompts.boundary import (
    PROBES,
    Render,
    is_captured,
    with_input,
    with_lf,
)
from prefixstore.prompts.other_formats import FRONT_MATTER
from prefixstore.prompts.passages import (
    Passage,
    edited,
    is_cache_marked,
    passages,
    replaced,
)
from prefixstore.prompts.placeholders import first_placeholders
from prefixstore.prompts.prompt import MARKER
from prefixstore.prompts.routes import Body, Route, objects_in, route_of
from prefixstore.prompts.starts import shared_start

# A stop is worth its memory only if it gives some request this many more tokens.
MIN_GAIN = 8
# Or this many, if it has none of the prompt's text, or only adds what a thinking switch changes.
LARGE_GAIN = 32
_MAX_SYSTEM_STOPS = 3
_WITH_THINKING = ", with thinking"
_MAX_STATES_OF_AN_AGENT = 6
_FOLLOWERS = ("a", " x", "\n\nx", ")")
# A tokenizer splits text between words first, so only the last word can merge with what follows.
_LAST_WORD = re.compile(r"(?:\w{1,12}|[^\w\s]{1,12})\Z")


class Found(NamedTuple):
    tokens: list[int]
    kind: str
    """What a request may do here, as `show` says it."""


class _Cut(NamedTuple):
    kind: str
    passage: Passage
    text: str
    """What is fixed of the passage."""
    placeholder: str = ""


@dataclass
class Stops:
    found: list[Found] = field(default_factory=list)
    placeholders: list[tuple[int, str]] = field(default_factory=list)
    """Each with the number of tokens ahead of it."""
    system_end: int = 0
    """The token at which the first system text ends."""


def find_stops(body: Body, wholes: Sequence[list[int]], render: Render) -> Stops:
    """`wholes` are the prefixes of the prompt's spellings, the one as written first."""
    stops = Stops()

    def consider(found: Found, requests: list[list[int]], gain: int) -> None:
        held = [*wholes, *(each.tokens for each in stops.found)]
        hits = (max((len(p) for p in held if r[: len(p)] == p), default=0) for r in requests)
        if len(found.tokens) >= min(hits) + gain:
            stops.found.append(found)

    for switch, variant in _variants(body, wholes[0], render):
        candidates = []
        for cut in _cuts(variant):
            with suppress(RefusedError):
                tokens, requests = _measure(variant, cut, render)
                if requests[0] == requests[1]:  # the server strips this text
                    continue
                has_text = len(cut.text.split()) > 1 or len(cut.text) > 2 * MIN_GAIN
                gain = MIN_GAIN if has_text else LARGE_GAIN
                candidates.append((Found(tokens, cut.kind + switch), requests, gain))
                if variant is body and cut.placeholder:
                    stops.placeholders.append((len(tokens), cut.placeholder))
                elif variant is body and cut.passage.role == "system":
                    stops.system_end = stops.system_end or len(tokens)
        if switch:
            with suppress(RefusedError):
                requests = [render(with_input(variant, probe)) for probe in PROBES]
                candidates.append(
                    (
                        Found(shared_start(requests), "the whole prompt" + switch),
                        requests,
                        LARGE_GAIN,
                    )
                )
        for candidate in sorted(candidates, key=lambda each: len(each[0].tokens)):
            consider(*candidate)

    if is_captured(body) or body.get("tools"):
        room = max(_MAX_STATES_OF_AN_AGENT - len(wholes), 1)
        stops.found = sorted(stops.found, key=_usefulness)[:room]
    return stops


def _usefulness(stop: Found) -> tuple[bool, bool, int]:
    """The least is kept first: thinking as it was sent, then system text, then the longest."""
    return _WITH_THINKING in stop.kind, "system text" not in stop.kind, -len(stop.tokens)


def _variants(body: Body, whole: list[int], render: Render) -> Iterator[tuple[str, Body]]:
    """The ways of sending a prompt that differ before its end, each with a word on its thinking."""
    texts = [body]
    if not is_captured(body):
        for change in (with_lf, lambda text: FRONT_MATTER.sub("", text).lstrip("\r\n")):
            texts += [new for each in texts if (new := edited(each, change)) not in texts]
    yield from (("", each) for each in texts)
    seen = [whole]
    for switch, options in _thinking_switches(body):
        with suppress(RefusedError):
            tokens = render(with_input(body | options, PROBES[0]))
            if not any(tokens[: len(each)] == each for each in seen):
                seen.append(tokens[: len(whole)])
                yield from ((switch, each | options) for each in texts)


def _thinking_switches(body: Body) -> Iterator[tuple[str, Body]]:
    route, given = route_of(body), body.get("chat_template_kwargs") or {}
    no_effort: dict[Route, Body] = {
        Route.CHAT: {"reasoning_effort": "none"},
        Route.RESPONSES: {"reasoning": {"effort": "none"}},
        Route.MESSAGES: {"thinking": {"type": "disabled"}},
    }
    if route in no_effort:
        for word, on in (("off", False), ("on", True)):
            options = {"chat_template_kwargs": given | {"enable_thinking": on, "thinking": on}}
            yield f"{_WITH_THINKING} {word}", options
        yield f"{_WITH_THINKING} off", no_effort[route]


def _cuts(body: Body) -> Iterator[_Cut]:
    fixed: list[Passage] = []
    for passage in passages(body):
        fixed.append(passage._replace(text=passage.text.partition(MARKER)[0]))
        if MARKER in passage.text:
            break
    systems = [each for each in fixed if each.role == "system"][:_MAX_SYSTEM_STOPS]
    tools_cached = any(map(is_cache_marked, objects_in(body.get("tools"))))
    syntaxes = set()
    for number, passage in enumerate(fixed, 1):
        if passage.role == "query" or (number == 1 and tools_cached):
            yield _Cut(
                "before the query" if passage.role == "query" else "after the tools", passage, ""
            )
        for found in first_placeholders(passage.text):
            if found.syntax not in syntaxes and (
                found.shown or number == len(fixed) or passage in systems
            ):
                syntaxes.update([found.syntax] if found.shown else [])
                kind = f"before {found.shown}" if found.shown else "the text with {{ sent as {"
                yield _Cut(kind, passage, found.before, found.shown)
        is_last = number == len(fixed) and passage.role != "assistant"
        if passage.text.strip() and (passage in systems or passage.cached or is_last):
            what = "system text" if passage.role == "system" else "fixed text"
            yield _Cut(f"the end of the {what}", passage, passage.text)


def _measure(body: Body, cut: _Cut, render: Render) -> tuple[list[int], list[list[int]]]:
    """The tokens that hold whatever follows the cut, and some requests in which something does."""

    def request(text: str, probe: str = PROBES[0]) -> list[int]:
        return render(with_input(replaced(body, cut.passage.path, text), probe))

    text = cut.text.rstrip()
    shorter = text[:-12] + _LAST_WORD.sub("", text[-12:])
    requests = [request(text + follower) for follower in _FOLLOWERS]
    # With another input too, in case the template writes the input ahead of this text.
    return shared_start([*requests, request(shorter.rstrip() + " 7", PROBES[1])]), requests
