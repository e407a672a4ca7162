"""The CPU time of vLLM's scheduler thread for one request, with no model.

    .lanes/latest/python scripts/benchmarks/scheduler_time.py [--profile]

Each figure is a multiple of the time with a connector that does nothing, and then of the time with
no connector. The arms take turns. Each request has 24 new tokens.
"""

import gc
import logging
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import idle_connector
from modelless import ModellessEngine, Setup
from workloads import TOKENIZER, random_tokens, user_header

REQUESTS, NEW_TOKENS, WARM_UP, REPEATS = 256, 24, 3, 31
STOCK = Setup()
PLAIN = replace(STOCK, connector=True)
LEARNING = replace(PLAIN, learn=True, tokenizer=TOKENIZER)
HOOKS = (
    *("get_num_new_matched_tokens", "update_state_after_alloc"),
    *("build_connector_meta", "request_finished_all_groups"),
)


class Case(NamedTuple):
    setup: Setup
    shared: int = 0
    """The tokens that all requests start with. They are registered, unless the engine learns."""
    own: int = 0
    """Those that each has besides its new ones."""
    reply: int = 1


CASES = {
    "registered hit, 455": Case(PLAIN, shared=455),
    "learned hit, 455": Case(LEARNING, shared=455),
    "unmatched, 24": Case(LEARNING),
    "unmatched, 479": Case(LEARNING, own=455),
    "learned hit, 455, and a reply of 32": Case(LEARNING, shared=455, reply=32),
}


class Arms:
    """One case's engines: ours, one with a connector that does nothing, and stock."""

    def __init__(self, stack: ExitStack, case: Case, caching: bool) -> None:
        header = user_header() if case.shared else []  # a system prompt is learned to its end
        self._case, self._prefix = case, random_tokens(case.shared - len(header)) + header
        stock = replace(STOCK, caching=caching)
        self.ours = ModellessEngine(replace(case.setup, caching=caching))
        idle = ModellessEngine(stock, idle_connector.SETTINGS)
        idle.scheduler.connector.offer = case.shared
        if not case.setup.learn:
            self.ours.register("prompt", self._prefix)
        engines = (self.ours, idle, ModellessEngine(stock))
        self.engines = [stack.enter_context(closing(each)) for each in engines]

    def time(self, engine: ModellessEngine, at_once: int) -> float:
        """For one request."""
        requests = REQUESTS // self._case.reply
        rests = [random_tokens(self._case.own + NEW_TOKENS) for _ in range(requests)]
        before = engine.seconds
        for number, rest in enumerate(rests, 1):
            engine.add(self._prefix + rest, [0] * self._case.reply)
            if number % at_once == 0 or number == requests:
                engine.run()
        return (engine.seconds - before) / requests


def compare(caching: bool, at_once: int) -> None:
    print(f"Prefix caching {'on' if caching else 'off'}, {at_once} at once")
    for name, case in CASES.items():
        with ExitStack() as stack:
            arms = Arms(stack, case, caching)
            gc.freeze()  # as vLLM does after start-up
            rounds = [
                [arms.time(engine, at_once) for engine in arms.engines]
                for _ in range(WARM_UP + REPEATS)
            ][WARM_UP:]
        low, middle, high = statistics.quantiles(ours / idle for ours, idle, _ in rounds)
        of_stock = statistics.median(ours / stock for ours, _, stock in rounds)
        extra = 1e6 * statistics.median(ours - idle for ours, idle, _ in rounds)
        print(
            f"  {name}: {middle:.2f} (quartiles {low:.2f}-{high:.2f}), or {extra:.0f} us more; "
            f"{of_stock:.2f} of stock"
        )


def by_hook(name: str) -> None:
    """The microseconds that a request spends inside each of the connector's methods."""
    spent: defaultdict[str, float] = defaultdict(float)

    def timed(hook: Callable[..., Any], *args: Any) -> Any:
        began = time.thread_time()
        result = hook(*args)
        spent[hook.__name__] += time.thread_time() - began
        return result

    with ExitStack() as stack:
        arms = Arms(stack, CASES[name], caching=True)
        gc.freeze()
        arms.time(arms.ours, REQUESTS)
        connector = arms.ours.scheduler.connector
        for hook in HOOKS:
            setattr(connector, hook, partial(timed, getattr(connector, hook)))
        whole = statistics.mean(arms.time(arms.ours, REQUESTS) for _ in range(REPEATS))
    parts = (f"{hook} {1e6 * seconds / REPEATS / REQUESTS:.0f}" for hook, seconds in spent.items())
    print(f"{name}: {1e6 * whole:.0f} us, of which {', '.join(parts)}")


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    if "--profile" in sys.argv:
        for name in ("registered hit, 455", "learned hit, 455", "unmatched, 479"):
            by_hook(name)
    else:
        compare(caching=True, at_once=REQUESTS)
        compare(caching=False, at_once=REQUESTS)
        compare(caching=True, at_once=1)
