"""The scheduler's worst step, when many questions on one document are queued at once.

.lanes/latest/python scripts/benchmarks/long_queue.py
"""

import gc
import logging
from contextlib import closing

from modelless import ModellessEngine, Setup
from workloads import random_tokens

DOCUMENT = random_tokens(30_000)


def worst_step_seconds(setup: Setup, questions: int) -> float:
    """Of CPU time. Python's collector is off, or its pauses would be all that shows."""
    worst = 0.0
    with closing(ModellessEngine(setup)) as engine:
        gc.disable()
        for _ in range(questions):
            engine.add(DOCUMENT + random_tokens(30))
        while not engine.is_idle:
            before = engine.seconds
            engine.step()
            worst = max(worst, engine.seconds - before)
    gc.enable()
    return worst


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    for questions in (1000, 10_000):
        stock = worst_step_seconds(Setup(), questions)
        ours = worst_step_seconds(Setup(connector=True, learn=True), questions)
        print(f"{questions:,} questions: {ours * 1e3:.0f} ms, {ours / stock:.1f} times stock's")
