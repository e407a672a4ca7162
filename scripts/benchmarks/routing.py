"""What a router's choice of replica costs, in prompt tokens computed, with no model.

    .lanes/latest/python scripts/benchmarks/routing.py [--requests N]

Each request is one of 200 system prompts, drawn evenly, and a new question. Every prompt is shorter
than a block. The least possible is to compute each prompt once in the fleet, and every question.
"""

import argparse
import logging
import random
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import NamedTuple

from modelless import ModellessEngine, Setup
from workloads import TOKENIZER, random_tokens, user_header

PROMPTS, REPLICAS = 200, 4
PROMPT_TOKENS, QUESTION_TOKENS = (300, 500), (10, 40)
REQUESTS_A_SECOND = 100


class Request(NamedTuple):
    number: int
    prompt: int
    question: list[int]


class Fleet(NamedTuple):
    setup: Setup
    is_registered: bool = False


LEARNING = Setup(connector=True, learn=True, tokenizer=TOKENIZER)
FLEETS = {
    "vLLM alone": Fleet(Setup()),
    "--learn": Fleet(LEARNING),
    "--learn, room for all": Fleet(replace(LEARNING, device_budget=16 * 2**30)),
    "registered": Fleet(Setup(connector=True), is_registered=True),
}
Router = Callable[[Request], int]
ROUTERS: dict[str, Router] = {
    "in turn": lambda request: request.number % REPLICAS,
    "by prompt": lambda request: request.prompt % REPLICAS,
}


def tokens_computed(
    fleet: Fleet, route: Router, prompts: Sequence[list[int]], requests: Sequence[Request]
) -> int:
    """With registered prompts, this includes a build of every prompt on every replica."""
    with ExitStack() as stack:
        engines = [
            stack.enter_context(closing(ModellessEngine(fleet.setup))) for _ in range(REPLICAS)
        ]
        if fleet.is_registered:
            for engine in engines:
                _build_all(engine, prompts)
        start = max(engine.now for engine in engines)
        for request in requests:
            engine = engines[route(request)]
            engine.run_until(start + request.number / REQUESTS_A_SECOND)
            engine.add(prompts[request.prompt] + request.question)
        for engine in engines:
            engine.run()
        return sum(engine.computed for engine in engines)


def _build_all(engine: ModellessEngine, prompts: Sequence[list[int]]) -> None:
    for number, prompt in enumerate(prompts):
        engine.build(prompt)
        engine.run()
        engine.register(str(number), prompt, is_loaded=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--requests", type=int, default=10_000, help="Default: 10,000.")
    count = parser.parse_args().requests
    logging.disable(logging.WARNING)
    rng = random.Random(1)
    prompts = [random_tokens(rng.randint(*PROMPT_TOKENS)) + user_header() for _ in range(PROMPTS)]
    requests = [
        Request(number, rng.randrange(PROMPTS), random_tokens(rng.randint(*QUESTION_TOKENS)))
        for number in range(count)
    ]
    least = sum(len(prompts[number]) for number in {each.prompt for each in requests})
    least += sum(len(each.question) for each in requests)
    print(f"The least possible is {least:,} tokens. As a multiple of that:")
    for name, fleet in FLEETS.items():
        for routing, route in ROUTERS.items():
            computed = tokens_computed(fleet, route, prompts, requests)
            print(f"{name:<24}{routing:<10}{computed / least:6.2f}", flush=True)


if __name__ == "__main__":
    main()
