"""The CPU time of vLLM's scheduler thread for one request, with no model.

    .lanes/latest/python scripts/benchmarks/scheduler_time.py [--profile]

Each figure is a multiple of the time for a request with no prompt and no connector. The arms take
turns, in bursts of 256 requests of 24 new tokens.
"""

import cProfile
import gc
import logging
import pstats
import statistics
import sys
from contextlib import ExitStack, closing

import idle_connector
from modelless import ModellessEngine, Setup
from workloads import random_tokens

BURST, NEW_TOKENS, WARM_UP, REPEATS = 256, 24, 3, 31
BASELINE = "no prompt, no connector"


def burst(engine: ModellessEngine, prefix: list[int]) -> float:
    prompts = [prefix + random_tokens(NEW_TOKENS) for _ in range(BURST)]
    before = engine.seconds
    for prompt in prompts:
        engine.add(prompt)
    engine.run()
    return (engine.seconds - before) / BURST


def arms(stack: ExitStack, caching: bool) -> dict[str, tuple[ModellessEngine, list[int]]]:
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


def profile(name: str) -> None:
    """Whose code the time is spent in. What a function calls in C counts as its own."""
    with ExitStack() as stack:
        case = arms(stack, caching=True)[name]
        burst(*case)
        with cProfile.Profile(builtins=False) as profiler:
            for _ in range(REPEATS):
                burst(*case)
    print(name)
    pstats.Stats(profiler).sort_stats("tottime").print_stats("/vllm/|/prefixstore/", 30)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    if "--profile" in sys.argv:
        profile("learned hit, 455")
        profile("unmatched, --learn")
    else:
        compare(caching=True)
        compare(caching=False)
