"""What in a prompt or a chat template will make requests miss, found by rendering some."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import takewhile

from prefixstore.common.errors import RefusedError
from prefixstore.prompts.boundary import (
    PROBES,
    Render,
    ends_with_fixed_user_turn,
    has_cache_mark,
    with_input,
)
from prefixstore.prompts.passages import BILLING_LINE, passages, replaced, turns_field
from prefixstore.prompts.prompt import MARKER
from prefixstore.prompts.routes import Body, Route, route_of
from prefixstore.prompts.starts import common_length
from prefixstore.prompts.stops import LARGE_GAIN, MIN_GAIN, Stops

_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_USUAL_ROLES = {"system", "user", "assistant", "tool", "prompt", "query", "document"}
_QUOTED_CHARACTERS = 40


def warnings_for(
    body: Body, wholes: Sequence[list[int]], stops: Stops, render: Render
) -> Iterator[str]:
    """`wholes` are the prefixes of the prompt's spellings, the one as written first."""
    written = render(with_input(body, PROBES[0]))
    states = [*wholes, *(each.tokens for each in stops.found)]
    yield from misplaced_texts(body, render)
    # Only a client writes cache marks, so such a request shows the effort that it sends.
    if not has_cache_mark(body) and (efforts := _efforts_that_miss(body, states, render)):
        yield (
            "The chat template writes the reasoning effort ahead of the text, so requests with the "
            f"effort {', '.join(efforts)} will miss. Register a .json request for each effort that "
            "clients send, or serve with --learn."
        )
    marked = [(len(wholes[0]), MARKER)] if MARKER in str(body) else []
    length, placeholder = min([*marked, *stops.placeholders], default=(len(written), ""))
    if len(written) - length > max(length, LARGE_GAIN):
        yield (
            f"{placeholder} comes after only {length:,} of its {len(written):,} tokens. Where that "
            "is filled in, nothing after it is saved. Move it to the end of the text."
        )
    if written == wholes[0]:
        yield (
            "The input does not change its tokens, so a request has no new one and cannot hit. "
            f"Check where {MARKER} is, and that the chat template renders that."
        )
    if (
        stops.system_end >= MIN_GAIN
        and _shared_with_later_turn(body, written, render) < stops.system_end
    ):
        yield (
            "The chat template moves the system text on later turns, so only a conversation's "
            "first turn can hit. To hit on all, use a template that keeps it at the start."
        )
    if odd := sorted({each.role for each in passages(body)} - _USUAL_ROLES):
        yield f"It has a turn with the role {odd[0][:40]!r}. Check that clients spell it so."
    if ends_with_fixed_user_turn(body):
        yield (
            "Its last user message counts as fixed text. If that is the part that varies, "
            f"replace it with {MARKER}."
        )


def misplaced_texts(body: Body, render: Render) -> Iterator[str]:
    """A warning for the first fixed text that is no part of the prefix."""
    written = render(with_input(body, PROBES[0]))
    with_another_input = render(with_input(body, PROBES[4]))
    input_at = common_length(written, with_another_input)
    for passage in takewhile(lambda each: MARKER not in each.text, passages(body)):
        text = " ".join(passage.text.split())[:_QUOTED_CHARACTERS]
        is_untemplated = passage.role == "prompt"
        if is_untemplated or not text or BILLING_LINE.fullmatch(passage.text):
            continue
        lengthened = replaced(body, passage.path, f"{passage.text} 7")
        changed = render(with_input(lengthened, PROBES[0]))
        if common_length(written, changed) > input_at:
            does = (
                "leaves this text out" if changed == written else "writes this text after the input"
            )
            yield (
                f"The template {does}, so none of it is saved: {text!r}. Only a request's start "
                "can be saved, so use a template that writes it first."
            )
            return


def _efforts_that_miss(body: Body, states: Sequence[list[int]], render: Render) -> list[str]:
    """Those with which a request gets under half of the prompt. The whole one is `states[0]`."""
    route, missing = route_of(body), []
    for effort in _EFFORTS:
        options: dict[Route, Body] = {
            Route.CHAT: {"reasoning_effort": effort},
            Route.RESPONSES: {"reasoning": {"effort": effort}},
            Route.MESSAGES: {"output_config": {"effort": effort}},
        }
        if route not in options:
            break
        with suppress(RefusedError):  # no client can send that one
            tokens = render(with_input(body | options[route], PROBES[0]))
            hit = max((len(each) for each in states if tokens[: len(each)] == each), default=0)
            if 2 * hit < len(states[0]):
                missing.append(effort)
    return missing


def _shared_with_later_turn(body: Body, first_turn: list[int], render: Render) -> int:
    request, name = with_input(body, PROBES[0]), turns_field(body)
    more = [{"role": "assistant", "content": "b"}, {"role": "user", "content": "c"}]
    if name in request:
        with suppress(RefusedError):
            return common_length(first_turn, render(request | {name: request[name] + more}))
    return len(first_turn)
