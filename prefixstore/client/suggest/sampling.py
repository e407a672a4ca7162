"""Reading a log into a sample of its inputs, each with the tokens that the server makes of it."""

import json
import random
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import NamedTuple

from prefixstore.common.display import count
from prefixstore.common.errors import RefusedError
from prefixstore.common.progress import Progress
from prefixstore.prompts.boundary import UNUSUAL, Render
from prefixstore.prompts.equivalents import ORIGINAL
from prefixstore.prompts.logs import Log
from prefixstore.prompts.passages import passages, text_before_media, turns_field
from prefixstore.prompts.requests import (
    each_input,
    rendered_fields,
    token_ids,
    wants_prompt_logprobs,
)
from prefixstore.prompts.routes import Body, objects_in
from prefixstore.store.records import pack_tokens

# Each input costs a call to the server, so a larger log is sampled.
MAX_INPUTS, MAX_CHARACTERS = 5000, 64 * 2**20


class Input(NamedTuple):
    body: Body
    adapter: str
    salt: str = ""
    can_hit: bool = True
    may_suggest: bool = True
    """Whether it is evidence for a prompt to register."""
    has_media: bool = False
    is_next_turn: bool = False
    """Whether the log has its conversation's last request."""
    tokens: bytes = b""
    last_turns_tokens: bytes = b""
    """That request's, in a sampled log. Without them, most turns would seem new to vLLM."""


class Sample(NamedTuple):
    traffic: list[Input]
    """In the log's order."""
    inputs: list[Input]
    """Those of them that may suggest a prompt."""
    weight: float
    """How many of the log's inputs each stands for."""


def take_sample(
    log: Log, render: Render, adapters: Collection[str], common: bool, progress: Progress
) -> Sample:
    def tokens_of(body: Body) -> bytes:
        """The last token is never part of a state."""
        return pack_tokens((token_ids(body) or render(body))[:-1])

    left_out: Counter[str] = Counter()
    drawn, total = _draw(_inputs(log, adapters, common, left_out))
    log.warn_of_skipped(progress)
    traffic, refusals = [], []
    for each in progress.over("Rendering requests", drawn):
        if each.is_next_turn and total > len(drawn):
            with suppress(RefusedError):
                each = each._replace(last_turns_tokens=tokens_of(_last_turn(each.body)))
        try:
            traffic.append(each._replace(tokens=tokens_of(each.body)))
        except RefusedError as error:
            refusals.append(error)
    if refusals and not traffic:
        raise refusals[0]
    if refusals:
        progress.warn(f"Left out {count(len(refusals), 'input')}. Of the first: {refusals[0]}")
    for obstacle, number in left_out.items():
        progress.warn(f"No registered prompt can serve {count(number, 'input')} with {obstacle}.")
    inputs = [each for each in traffic if each.may_suggest]
    _warn_of_tool_order(inputs, progress)
    return Sample(traffic, inputs, total / len(drawn) if drawn else 1)


def _inputs(
    log: Log, adapters: Collection[str], common: bool, left_out: Counter[str]
) -> Iterator[Input]:
    seen: set[int] = set()
    for number, body in enumerate(log):
        adapter = str(body["model"]) if str(body.get("model")) in adapters else ""
        queries: set[str] = set()
        for position, each in enumerate(each_input(body)):
            if "prompt_embeds" in each:
                left_out["prompt embeddings"] += 1
                continue
            salt, can_hit = str(each.get("cache_salt") or ""), not wants_prompt_logprobs(each)
            if is_private := bool(salt) and not common:
                left_out["a cache_salt (add --common if all tenants may share their prompts)"] += 1
            elif not can_hit:
                left_out["prompt log-probabilities"] += 1
            # One text with many documents, items or questions is no sign that it will come again.
            is_repeat = "query" in each and str(each["query"]) in queries
            is_repeat |= ORIGINAL in body and position > 0
            queries.add(str(each.get("query")))
            # Media is not fetched, and differs from one request to the next.
            text = text_before_media(each, UNUSUAL + f"{number:09d}"[::-1])
            may_suggest = can_hit and not is_private and not is_repeat
            found = Input(text or each, adapter, salt, can_hit, may_suggest, text is not None)
            yield found._replace(is_next_turn=_note_turn(found.body, seen))


def _note_turn(body: Body, seen: set[int]) -> bool:
    """Adds the request to `seen`, and says if its conversation's last one was there."""
    if not objects_in(body.get(turns_field(body))):
        return False
    last = _last_turn(body)
    is_next_turn = last is not body and _hash_of_texts(last) in seen
    seen.add(_hash_of_texts(body))
    return is_next_turn


def _hash_of_texts(body: Body) -> int:
    return hash(tuple(each.text for each in passages(body)))


def _last_turn(body: Body) -> Body:
    """The request that got this one's last reply, or `body` itself if it holds none."""
    turns = objects_in(body.get(name := turns_field(body)))
    replies = [number for number, turn in enumerate(turns) if turn.get("role") == "assistant"]
    return body | {name: turns[: replies[-1]]} if replies else body


def _draw(inputs: Iterator[Input]) -> tuple[list[Input], int]:
    """The sample, and the count of all. Each has a chance that halves when the sample is full."""
    rng, chance = random.Random(0), 1.0
    drawn: list[tuple[Input, int]] = []
    total = characters = 0
    for each in inputs:
        total += 1
        if rng.random() < chance:
            body = rendered_fields(each.body)
            drawn.append((each._replace(body=body), size := len(json.dumps(body))))
            characters += size
        if len(drawn) > MAX_INPUTS or characters > MAX_CHARACTERS:
            chance /= 2
            drawn = [each for each in drawn if rng.random() < 0.5]
            characters = sum(size for _, size in drawn)
    return [each for each, _ in drawn], total


def _warn_of_tool_order(inputs: list[Input], progress: Progress) -> None:
    orders: dict[frozenset[str], set[str]] = {}
    for each in inputs:
        tools = objects_in(each.body.get("tools"))
        unordered = frozenset(json.dumps(tool, sort_keys=True) for tool in tools)
        orders.setdefault(unordered, set()).add(json.dumps(tools))
    if any(len(each) > 1 for each in orders.values()):
        progress.warn(
            "The order of the tools varies, or that of their keys. Send them in one order, or use "
            "`prefixstore serve --learn`, which serves each order that recurs."
        )
