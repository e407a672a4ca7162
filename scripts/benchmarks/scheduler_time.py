"""The CPU time of vLLM's scheduler thread for one request, with no model.

    .lanes/latest/python scripts/benchmarks/scheduler_time.py [--profile]

Each figure is a multiple of the time for a request with no prompt and no connector. The arms take
turns, in bursts of 256 requests of 24 new tokens.
"""

import gc
import logging
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import idle_connector
from modelless import ModellessEngine, Setup
from workloads import random_tokens

BURST, NEW_TOKENS, WARM_UP, REPEATS = 256, 24, 3, 31
BASELINE = "no prompt, no connector"
HOOKS = (
    *("get_num_new_matched_tokens", "update_state_after_alloc"),
    *("build_connector_meta", "request_finished_all_groups"),
)


def burst(engine: ModellessEngine, prefix: list[int] | None) -> float:
    """With no `prefix`, each request has one of its own."""
    starts = (random_tokens(455) if prefix is None else prefix for _ in range(BURST))
    prompts = [start + random_tokens(NEW_TOKENS) for start in starts]
    before = engine.seconds
    for prompt in prompts:
        engine.add(prompt)
    engine.run()
    return (engine.seconds - before) / BURST


def arms(stack: ExitStack, caching: bool) -> dict[str, tuple[ModellessEngine, list[int] | None]]:
    def engine(connector: bool = False, learn: bool = False) -> ModellessEngine:
        setup = Setup(connector=connector, learn=learn, caching=caching)
        return stack.enter_context(closing(ModellessEngine(setup)))

    def idle(offer: int) -> ModellessEngine:
        found = ModellessEngine(Setup(caching=caching), idle_connector.SETTINGS)
        found.scheduler.connector.offer = offer
        return stack.enter_context(closing(found))

    short, crossing = random_tokens(455), random_tokens(565)
    registered = engine(connector=True)
    registered.register("prompt", short)
    return {
        BASELINE: (engine(), []),
        "unmatched, a connector that does nothing": (idle(0), []),
        "unmatched, --learn": (engine(connector=True, learn=True), []),
        "unmatched, 479 tokens, a connector that does nothing": (idle(0), None),
        "unmatched, 479 tokens, --learn": (engine(connector=True, learn=True), None),
        "stock, 455": (engine(), short),
        "hit, 455, a connector that does nothing": (idle(len(short)), short),
        "registered hit, 455": (registered, short),
        "learned hit, 455": (engine(connector=True, learn=True), short),
        "learned hit, 565": (engine(connector=True, learn=True), crossing),
    }


def compare(caching: bool) -> None:
    with ExitStack() as stack:
        cases = arms(stack, caching)
        gc.freeze()  # as vLLM does after start-up
        rounds = [
            {name: burst(*case) for name, case in cases.items()} for _ in range(WARM_UP + REPEATS)
        ][WARM_UP:]
    baseline = statistics.median(each[BASELINE] for each in rounds)
    print(f"Prefix caching {'on' if caching else 'off'}: {1e6 * baseline:.0f} us with {BASELINE}")
    for name in list(cases)[1:]:
        low, middle, high = statistics.quantiles(each[name] / each[BASELINE] for each in rounds)
        print(f"  {name}: {middle:.2f} (quartiles {low:.2f}-{high:.2f})")


def by_hook(name: str) -> None:
    """The microseconds that a request spends inside each of the connector's methods."""
    spent: defaultdict[str, float] = defaultdict(float)

    def timed(hook: Callable[..., Any], *args: Any) -> Any:
        began = time.thread_time()
        result = hook(*args)
        spent[hook.__name__] += time.thread_time() - began
        return result

    with ExitStack() as stack:
        engine, prefix = arms(stack, caching=True)[name]
        gc.freeze()
        burst(engine, prefix)
        for hook in HOOKS:
            connector = engine.scheduler.connector
            setattr(connector, hook, partial(timed, getattr(connector, hook)))
        whole = statistics.mean(burst(engine, prefix) for _ in range(REPEATS))
    parts = (f"{hook} {1e6 * seconds / REPEATS / BURST:.0f}" for hook, seconds in spent.items())
    print(f"{name}: {1e6 * whole:.0f} us, of which {', '.join(parts)}")


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    if "--profile" in sys.argv:
        for arm in ("registered hit, 455", "learned hit, 455", "unmatched, 479 tokens, --learn"):
            by_hook(arm)
    else:
        compare(caching=True)
        compare(caching=False)
