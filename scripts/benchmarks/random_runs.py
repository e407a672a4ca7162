"""Random settings and traffic under the oracle, which checks every step.

    .lanes/latest/python scripts/benchmarks/random_runs.py [--first SEED] [--requests N]

A seed decides a whole run, so --first with --requests 1 repeats one. A run that hangs or raises is
repeated on stock vLLM, and is no fault of ours if that does the same.
"""

import argparse
import itertools
import logging
import math
import random
import sys
import traceback
from collections import Counter
from contextlib import closing
from dataclasses import replace
from typing import Any
from unittest import mock

from modelless import PAGE_BYTES, Setup
from oracle import Oracle, StuckError
from traces import FIRST_IMAGE, with_placeholders
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.request import RequestStatus
from workloads import TOKENIZER, user_header

REQUESTS_IN_A_RUN = 200
_LONGEST_QUERY, _LONGEST_REPLY = 200, 300
_LARGEST_IMAGE = 150
# Stock vLLM can strand a stream's further input: under a drafter, under batch invariance, or when
# open streams hold all of its cache. The client gives such a stream up after so many steps.
_STREAM_PATIENCE_STEPS = 1000
# Faults lie just before and after the end of a block.
_NEAR_A_BLOCK = (-17, -16, -2, -1, 0, 1, 2, 3, 8, 16, 17, 32)
_RARE_SAMPLING: tuple[dict[str, Any], ...] = (
    {"prompt_logprobs": 1},
    {"skip_reading_prefix_cache": True},
    {"seed": 1},
)


def random_setup(rng: random.Random, blocks_in_text: int) -> Setup:
    block = rng.choice([64, 128, 128, 192, 256])
    recurrent_groups = rng.choice([0, 1, 2, 3, 3, 3])
    window = rng.choice([100, 200, 300]) if not recurrent_groups or rng.random() < 0.1 else 0
    caching, checkpoints_in_pass = rng.random() < 0.9, rng.random() < 0.7
    unit = rng.choice([None, None, 16, 32, 64])
    if not (caching and recurrent_groups) or window or unit == block:
        unit = None
    step_tokens = rng.choice([24, 70, block, block + 1, 2 * block + 7, 700, 700, *[8192] * 5])
    longest = blocks_in_text * block + _LONGEST_QUERY + _LONGEST_REPLY + 150
    pages_of_longest = longest // block * (2 if window else 1) + 3 + 4 * recurrent_groups
    state = (recurrent_groups + 2) * PAGE_BYTES
    setup = Setup(
        block=block,
        connector=True,
        learn=rng.random() < 0.9,
        unit=unit,
        caching=caching,
        is_async=rng.random() < 0.5,
        pages=int(pages_of_longest * rng.choice([1, 1.3, 2, 4, 30])),
        learn_budget=state * rng.choice([1, 3, 50]),
        host_budget=state * rng.choice([2, 8, 50]),
        device_budget=state * rng.choice([0, 1, 3, 30]),
        # On a fast bus even these short states repay a place in host memory.
        bus_bytes_a_second=1e13 if rng.random() < 0.8 else Setup.bus_bytes_a_second,
        load_steps=rng.choice([0, 0, 3]),
        slots=min(step_tokens, rng.choice([1, 2, 4, 16, 256])),
        step_tokens=step_tokens,
        threshold=rng.choice([0, 0, 0, 40, block, 300]),
        policy=rng.choice(["fcfs", "priority"]),
        reserves_whole_prompt=rng.random() < 0.85,
        reorder_window=8 if rng.random() < 0.25 else 0,
        keeps_every_checkpoint=rng.random() < 0.2,
        lookahead=rng.choice([0, 0, 0, 1]),
        recurrent_groups=recurrent_groups,
        checkpoints_in_pass=checkpoints_in_pass,
        window=window,
        encoder_tokens=rng.choice([_LARGEST_IMAGE, 2 * _LARGEST_IMAGE, Setup.encoder_tokens]),
        tokenizer=TOKENIZER,
    )
    # vLLM refuses this for a hybrid with prefix caching, and for chunks smaller than an image.
    has_large_chunks = step_tokens >= 700 and setup.threshold in (0, 300)
    if has_large_chunks and not (caching and recurrent_groups) and rng.random() < 0.5:
        return replace(setup, splits_images=False)
    # With several draft modules, stock vLLM itself hangs under smaller chunks, a small encoder or
    # the match unit.
    if rng.random() < 0.15:
        roomy = replace(setup, step_tokens=8192, threshold=0, encoder_tokens=Setup.encoder_tokens)
        setup = replace(roomy, lookahead=3, unit=None)
    if rng.random() < 0.15 and _allows_batch_invariance(setup):
        return replace(setup, chunk_alignment=64)
    return setup


def _allows_batch_invariance(setup: Setup) -> bool:
    has_room = setup.step_tokens >= 64 + setup.slots and not 0 < setup.threshold <= 64
    is_aligned = setup.checkpoints_in_pass and setup.unit in (None, 64)
    return bool(setup.recurrent_groups) and has_room and is_aligned


class Traffic:
    """Requests that share a few texts to many depths, and what an operator does meanwhile."""

    def __init__(self, rng: random.Random, engine: Oracle, text_length: int) -> None:
        self._rng, self._engine, self._length = rng, engine, text_length
        self._has_images = rng.random() < 0.4
        self._texts = [self._text(text_length)]
        for _ in range(3):
            start = self._start_of_a_text()
            self._texts.append(start + self._text(text_length - len(start)))
        if self._has_images:
            self._texts += [self._with_another_image(each) for each in self._texts[:2]]
            self._texts.append(with_placeholders(self._texts[0]))  # sent as text
        self._prompts = [self._prompt() for _ in range(rng.choice([2, 5, 12]))]
        self._salts = [None, None, "a", "b"] if rng.random() < 0.5 else [None]
        self._most_at_once = rng.choice([2, 6, 30])
        self._long_replies = rng.choice([5, 20, 70, _LONGEST_REPLY])
        self._streams, self._has_operator = rng.random() < 0.25, rng.random() < 0.6
        self._earlier: list[list[int]] = []
        self._registered: set[int] = set()
        self._fed_in_step: dict[str, int] = {}
        self.sent = 0
        for _ in range(rng.choice([0, 1, 2])):
            self._register_or_remove()

    def before_step(self) -> None:
        engine, rng = self._engine, self._rng
        if self.sent < REQUESTS_IN_A_RUN:
            room = self._most_at_once - len(engine.live)
            for _ in range(min(room, rng.choice([0, 0, 1, 1, 2, 8]))):
                self._send()
            if self._has_operator and rng.random() < 0.06:
                self._interfere()
        if engine.scheduler.pause_state != PauseState.UNPAUSED and rng.random() < 0.2:
            engine.scheduler.set_pause_state(PauseState.UNPAUSED)
        if self._streams:
            self._feed_streams()

    def _send(self) -> None:
        rng, kind = self._rng, self._rng.random()
        if kind < 0.65:
            prompt = rng.choice(self._prompts) + self._query()
        elif kind < 0.8 or not self._earlier:
            prompt = self._start_of_a_text() + self._tokens(rng.randrange(1, 50))
        else:  # a repeat, or a conversation's next turn
            prompt = rng.choice(self._earlier) + self._tokens(rng.choice([0, 1, 40]))
        prompt = prompt[: self._length + _LONGEST_QUERY]
        if rng.random() < 0.1:
            prompt += self._tokens(max(0, self._near_a_block(len(prompt)) - len(prompt)) % 100)
        is_long = rng.random() < 0.05
        reply = self._tokens(self._long_replies if is_long else rng.choice([1, 1, 1, 2, 5]))
        self._earlier.append(prompt + reply if rng.random() < 0.5 else prompt)
        options: dict[str, Any] = {"priority": rng.randrange(3), "salt": rng.choice(self._salts)}
        options["is_streamed"] = self._streams and rng.random() < 0.2
        if rng.random() < 0.1:
            options |= rng.choice(_RARE_SAMPLING)
        for _ in range(rng.choice([1, 1, 1, 1, 3])):
            self._engine.add(prompt, reply, **options)
            self.sent += 1

    def _feed_streams(self) -> None:
        for name, live in list(self._engine.live.items()):
            if live.request.status == RequestStatus.WAITING_FOR_STREAMING_REQ:
                is_full = len(live.text) > self._length + _LONGEST_QUERY
                if is_full or self._rng.random() < 0.3:
                    self._engine.abort(name)
                else:
                    more = self._tokens(self._rng.choice([1, 5, 60]))
                    self._engine.send_more(name, more, self._tokens(self._rng.choice([1, 3])))
                    self._fed_in_step[name] = self._engine.steps
            elif (
                self._engine.steps - self._fed_in_step.get(name, math.inf) > _STREAM_PATIENCE_STEPS
            ):
                self._engine.abort(name)
                self._engine.counts["streams given up"] += 1

    def _interfere(self) -> None:
        engine, rng = self._engine, self._rng
        (action,) = rng.choices(["abort", "store", "reset", "pause", "forget"], [6, 2, 1, 1, 2])
        if action == "abort" and engine.live:
            engine.abort(rng.choice(list(engine.live)))
        elif action == "store":
            self._register_or_remove()
        elif action == "reset" and not self._streams:  # vLLM cannot preempt an open stream
            engine.reset_cache(with_connector=rng.random() < 0.5)
        elif action == "pause":
            pause = rng.choice([PauseState.PAUSED_ALL, PauseState.PAUSED_NEW])
            engine.scheduler.set_pause_state(pause)
        elif action == "forget" and engine.parts and (learner := engine.parts.learner):
            for state in list(learner.states.by_id.values())[:1]:
                learner.forget(state)

    def _register_or_remove(self) -> None:
        number, build = self._rng.randrange(len(self._prompts)), self._rng.choice([1, 1, 1, 2])
        prompt, engine = self._prompts[number], self._engine
        self._registered ^= {number}
        if engine.parts is None or not engine.fingerprint.fitted(len(prompt)):
            return
        if number in self._registered:
            engine.register(str(number), prompt, common=number % 2 == 0, build=build)
        else:
            engine.unregister(str(number))

    def _prompt(self) -> list[int]:
        """Half of them are a chat's, and end where a user's turn begins."""
        header, start = user_header() if self._rng.random() < 0.5 else [], self._start_of_a_text()
        return start[: len(start) - len(header)] + header

    def _query(self) -> list[int]:
        block = self._engine.setup.block
        return self._text(self._rng.choice([0, 1, 1, 2, 5, 17, 40, block - 1, block + 30]))

    def _text(self, length: int) -> list[int]:
        if not self._has_images:
            return self._tokens(length)
        rng = self._rng
        text: list[int] = []
        while len(text) < length:
            text += self._tokens(rng.choice([0, 1, 20, 100, 300]))
            text += [self._new_image()] * rng.choice([1, 4, 16, 50, _LARGEST_IMAGE])
        return text[:length]

    def _with_another_image(self, text: list[int]) -> list[int]:
        """Of the same size, so that vLLM has the same tokens for both texts."""
        images = [token for token in text if token >= FIRST_IMAGE]
        old, new = self._rng.choice(images) if images else None, self._new_image()
        return [new if token == old else token for token in text]

    def _new_image(self) -> int:
        return FIRST_IMAGE + self._rng.getrandbits(30)

    def _start_of_a_text(self) -> list[int]:
        anywhere = self._rng.randrange(20, self._length)
        length = self._rng.choice([anywhere, self._near_a_block(anywhere)])
        return self._rng.choice(self._texts)[:length]

    def _near_a_block(self, tokens: int) -> int:
        block = self._engine.setup.block
        return (tokens // block + 1) * block + self._rng.choice(_NEAR_A_BLOCK)

    def _tokens(self, count: int) -> list[int]:
        return self._rng.choices(range(100, 30_000), k=count)


def run(seed: int, on_stock: bool = False) -> Counter[str]:
    """Returns what the oracle has checked, or raises what it has found."""
    rng = random.Random(seed)
    blocks_in_text = rng.choice([3, 6, 12])
    setup = random_setup(rng, blocks_in_text)
    if on_stock:
        setup = replace(setup, connector=False, learn=False)
    record_bytes = rng.choice([48 * 2**20, 2**16])
    with mock.patch("prefixstore.engine.learning.request_history.HISTORY_BYTES", record_bytes):
        engine = Oracle(setup, user_header())
    with closing(engine):
        traffic = Traffic(rng, engine, blocks_in_text * setup.block)
        while traffic.sent < REQUESTS_IN_A_RUN or not engine.is_idle:
            traffic.before_step()
            engine.step()
        engine.check_nothing_is_left()
    return engine.counts + Counter(requests=traffic.sent, preemptions=engine.preemptions)


def run_unless_stock_fails(seed: int) -> Counter[str]:
    """Under some settings stock vLLM itself hangs or raises. The oracle's other findings stand."""
    try:
        return run(seed)
    except (StuckError, AssertionError, IndexError) as ours:
        try:
            run(seed, on_stock=True)
        except type(ours) as theirs:
            if _origin(theirs) == _origin(ours):
                return Counter({"runs that stock fails too": 1})
        raise


def _origin(error: BaseException) -> tuple[str, int | None]:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return frame.filename, frame.lineno


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--first", type=int, default=0, metavar="SEED", help="Default: 0.")
    parser.add_argument("--requests", type=int, default=10_000, help="Default: 10,000.")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    total: Counter[str] = Counter()
    for seed in itertools.count(options.first):
        total["runs"] += 1
        try:
            total += run_unless_stock_fails(seed)
        except Exception as error:
            print(f"Seed {seed}: {type(error).__name__}: {error}", flush=True)
            total["failed runs"] += 1
        if total["requests"] + total["failed runs"] * REQUESTS_IN_A_RUN >= options.requests:
            break
    print(", ".join(f"{number:,} {name}" for name, number in total.items()))
    return 1 if total["failed runs"] else 0


if __name__ == "__main__":
    sys.exit(main())
