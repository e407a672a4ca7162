"""Each request against the same request on stock vLLM, with no model.

    .lanes/latest/python scripts/benchmarks/fairness.py [RUNS]

The traffic is the hardest that we know: requests that share one text to many depths, so that nearly
each could teach, wait for another, or need a state that another leaves in vLLM's cache.
"""

import logging
import random
import statistics
import sys
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

from modelless import Cost, ModellessEngine, Setup

BLOCK = Setup.block
TICK_SECONDS = 0.02
PLAIN = Setup(connector=True)
LEARNING = replace(PLAIN, learn=True)


class Case(NamedTuple):
    setup: Setup
    registered: int = 0
    """So many of the text's first tokens."""
    in_bursts: bool = False
    """Whether the engine is idle when requests come. Otherwise some come at most ticks."""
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
    "`--learn`, a full cache of 60 pages": Case(replace(LEARNING, pages=60)),
}


class FirstTokens(NamedTuple):
    """Modelled milliseconds."""

    mean: float
    p99: float


class Comparison(NamedTuple):
    requests: int
    stock: FirstTokens
    ours: FirstTokens
    most_ms_later: float
    most_steps_later: int
    computed_more: int


def play(case: Case, seed: int) -> list[Cost]:
    """Each request's, in the order of their arrival."""
    rng = random.Random(seed)

    def tokens(length: int) -> list[int]:
        return rng.choices(range(100, 30_000), k=length)

    text = tokens(BLOCK * rng.choice([2, 3, 6, 20]))
    with closing(ModellessEngine(case.setup)) as engine:
        if case.registered and case.setup.connector:
            engine.register("prompt", text[: case.registered], is_loaded=True)
        for tick in range(5 if case.in_bursts else 40):
            due = engine.now if case.in_bursts else tick * TICK_SECONDS
            engine.run_until(due)
            for _ in range(rng.choice([1, 2, 6, 12] if case.in_bursts else [0, 0, 1, 1, 2, 6])):
                shared = rng.randrange(30, len(text)) if rng.random() < 0.8 else len(text)
                prompt = text[:shared] + tokens(rng.choice([10, 40, 100, BLOCK + 100]))
                reply = [0] * rng.choice([1, 1, case.longest_reply])
                request = engine.add(prompt, reply, priority=rng.randrange(3))
                engine.live[request.request_id].arrived = due  # which may be during a step
            if case.in_bursts:
                engine.run()
        engine.run()
    return list(engine.costs.values())


def compare(case: Case, seeds: Sequence[int]) -> Comparison:
    on_stock = case._replace(setup=replace(case.setup, connector=False, learn=False))
    stock, ours = ([cost for seed in seeds for cost in play(c, seed)] for c in (on_stock, case))
    pairs = list(zip(ours, stock, strict=True))
    return Comparison(
        requests=len(pairs),
        stock=_first_tokens(stock),
        ours=_first_tokens(ours),
        most_ms_later=1000 * max(a.seconds - b.seconds for a, b in pairs),
        most_steps_later=max(a.steps - b.steps for a, b in pairs),
        computed_more=sum(a.computed > b.computed for a, b in pairs),
    )


def _first_tokens(costs: list[Cost]) -> FirstTokens:
    times = [1000 * each.seconds for each in costs]
    return FirstTokens(statistics.mean(times), statistics.quantiles(times, n=100)[-1])


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    for name, case in CASES.items():
        found = compare(case, range(int(sys.argv[1]) if sys.argv[1:] else 100))
        figures = (
            *(found.requests, found.stock.mean, found.ours.mean, found.stock.p99, found.ours.p99),
            *(found.most_ms_later, found.most_steps_later, found.computed_more),
        )
        print("|", " | ".join([name, *(f"{each:,.0f}" for each in figures)]), "|", flush=True)
