"""Each request against the same request on stock vLLM, with no model.

    .lanes/latest/python scripts/benchmarks/fairness.py [RUNS]

The traffic is the hardest that we know: requests that share one text to many depths, so that nearly
each could teach, wait for another, or need a state that another leaves in vLLM's cache.
"""

import logging
import random
import sys
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

from modelless import Cost, ModellessEngine, Setup

BLOCK = Setup.block
PLAIN = Setup(connector=True)
LEARNING = replace(PLAIN, learn=True)


class Case(NamedTuple):
    setup: Setup
    registered: int = 0
    """So many of the text's first tokens."""
    in_bursts: bool = False
    """Whether the engine is idle when requests come. Otherwise some come in most steps."""
    longest_reply: int = 30


CASES = {
    "`--learn`, in bursts": Case(LEARNING, in_bursts=True),
    "`--learn`": Case(LEARNING),
    "Registered, 100 tokens": Case(PLAIN, 100),
    "Both": Case(LEARNING, 100),
    "Registered, 1,100 tokens": Case(PLAIN, 1100),
    "`--learn`, unit": Case(replace(LEARNING, unit=64)),
    "`--learn`, random priorities": Case(replace(LEARNING, policy="priority")),
    "`--learn`, 8 slots, long replies": Case(replace(LEARNING, slots=8), longest_reply=300),
    "`--learn`, 32 slots, long replies": Case(replace(LEARNING, slots=32), longest_reply=300),
}


class Comparison(NamedTuple):
    requests: int
    computed_more: int
    over_3_steps_later: int
    most_steps_later: int
    worst_run: float
    """The highest ratio of one run's modelled time to stock's."""


def play(case: Case, seed: int) -> tuple[dict[str, Cost], float]:
    """Each request's cost, and the modelled time of them all."""
    rng = random.Random(seed)

    def tokens(length: int) -> list[int]:
        return rng.choices(range(100, 30_000), k=length)

    text = tokens(BLOCK * rng.choice([2, 3, 6, 20]))
    with closing(ModellessEngine(case.setup)) as engine:
        if case.registered and case.setup.connector:
            engine.register("prompt", text[: case.registered], is_loaded=True)
        for _ in range(5 if case.in_bursts else 40):
            for _ in range(rng.choice([1, 2, 6, 12] if case.in_bursts else [0, 0, 1, 1, 2, 6])):
                shared = rng.randrange(30, len(text)) if rng.random() < 0.8 else len(text)
                prompt = text[:shared] + tokens(rng.choice([10, 40, 100, BLOCK + 100]))
                engine.add(
                    prompt, [0] * rng.choice([1, 1, case.longest_reply]), priority=rng.randrange(3)
                )
            if case.in_bursts:
                engine.run()
            else:
                engine.step()
        engine.run()
    return engine.costs, engine.modelled_seconds


def compare(case: Case, seeds: Iterable[int]) -> Comparison:
    on_stock = case._replace(setup=replace(case.setup, connector=False, learn=False))
    more_tokens, more_steps, ratios = [], [], []
    for seed in seeds:
        (ours, our_time), (stock, stock_time) = play(case, seed), play(on_stock, seed)
        more_tokens += [ours[name].computed - stock[name].computed for name in stock]
        more_steps += [ours[name].steps - stock[name].steps for name in stock]
        ratios.append(our_time / stock_time)
    return Comparison(
        len(more_tokens),
        sum(each > 0 for each in more_tokens),
        sum(each > 3 for each in more_steps),
        max(more_steps),
        max(ratios),
    )


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    for name, case in CASES.items():
        print(f"{name}: {compare(case, range(int(sys.argv[1]) if sys.argv[1:] else 100))}")
