"""Reading a log into a sample of its inputs, each with the tokens that the server makes of it."""

import json
import random
from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

from prefixstore.common.display import count
from prefixstore.common.errors import RefusedError
from prefixstore.common.progress import Progress
from prefixstore.prompts.boundary import UNUSUAL, Render
from prefixstore.prompts.logs import Log
from prefixstore.prompts.passages import text_before_media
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
    tokens: bytes = b""


class Sample(NamedTuple):
    inputs: list[Input]
    weight: float
    """How many of the log's inputs each stands for."""


def take_sample(
    log: Log, render: Render, adapters: Collection[str], common: bool, progress: Progress
) -> Sample:
    left_out: Counter[str] = Counter()
    drawn, total = _draw(_inputs(log, adapters, common, left_out))
    log.warn_of_skipped(progress)
    inputs, refusals = [], []
    for each in progress.over("Rendering requests", drawn):
        try:
            tokens = token_ids(each.body) or render(each.body)
            # The last token is never part of a state.
            inputs.append(each._replace(tokens=pack_tokens(tokens[:-1])))
        except RefusedError as error:
            refusals.append(error)
    if refusals and not inputs:
        raise refusals[0]
    if refusals:
        progress.warn(f"Left out {count(len(refusals), 'input')}. Of the first: {refusals[0]}")
    for obstacle, number in left_out.items():
        progress.warn(f"Left out {count(number, 'input')} that could not hit, with {obstacle}.")
    _warn_of_tool_order(inputs, progress)
    return Sample(inputs, total / max(len(drawn), 1))


def _inputs(
    log: Log, adapters: Collection[str], common: bool, left_out: Counter[str]
) -> Iterator[Input]:
    for number, body in enumerate(log):
        adapter = str(body["model"]) if str(body.get("model")) in adapters else ""
        # One query with many documents is no sign that the query will come again.
        for each in {e.get("query", n): e for n, e in enumerate(each_input(body))}.values():
            if each.get("cache_salt") and not common:
                left_out["a cache_salt (add --common if all tenants may share their prompts)"] += 1
            elif wants_prompt_logprobs(each) or "prompt_embeds" in each:
                left_out["prompt log-probabilities or embeddings"] += 1
            else:  # media is not fetched, and differs from one request to the next
                stand_in = UNUSUAL + f"{number:09d}"[::-1]
                yield Input(text_before_media(each, stand_in) or each, adapter)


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
