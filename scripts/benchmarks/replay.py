"""Replay a trace through vLLM's real scheduler, with no model, and count the tokens computed.

    .lanes/latest/python scripts/benchmarks/replay.py TRACE --block 576 --block 2112

A trace is JSON Lines of {"conversation", "prompt", "reply", "salt"}, in token ids, or - for
standard input. Requests of one conversation are sent one after another.
Only "prompt" is required. In it, a run of one id of 2**30 or more stands for an image.
The arm `registered` registers the text that all requests start with.
"""

import argparse
import json
import logging
import math
import statistics
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import cache
from typing import TYPE_CHECKING

from traces import Conversations, Turn, images_in, least_possible, read_trace

from prefixstore.client.diagnose.savings import Savings, savings
from prefixstore.common.display import parse_size
from prefixstore.common.errors import PrefixStoreError
from prefixstore.prompts.starts import common_length

if TYPE_CHECKING:
    from modelless import ModellessEngine, Setup

ARMS = ("stock", "stock+unit", "registered", "learn", "learn+unit", "advised")
AT_ONCE, PAGES = 16, 3300
# What one request needs besides its whole blocks: recurrent states, a last block and the null one.
SPARE_PAGES = 14
_HEADER = (
    "block  arm            computed  x least     passes  seconds  preempted  steps (median, most)"
)


@dataclass(frozen=True)
class Result:
    computed: int
    passes: int
    seconds: float
    """Modelled."""
    median_steps: float
    most_steps: int
    """That a request took, from its arrival to its first token."""
    preemptions: int
    status: Savings | None


def play(engine: "ModellessEngine", conversations: Conversations, at_once: int = AT_ONCE) -> Result:
    """Each client sends its next request when the last has ended. The engine is then closed."""
    left = iter(conversations)

    def client() -> Iterator[Turn]:
        for turns in left:
            yield from turns

    def send_next(turns: Iterator[Turn]) -> None:
        if (each := next(turns, None)) is not None:
            engine.add(each.prompt.tolist(), each.reply, each.salt, lambda: send_next(turns))

    with closing(engine):
        for _ in range(at_once):
            send_next(client())
        engine.run()
        status = None if engine.parts is None else savings([engine.parts.telemetry.amounts()])
        steps = statistics.median(engine.steps_taken), max(engine.steps_taken)
        work = engine.computed, engine.passes, engine.modelled_seconds
        return Result(*work, *steps, engine.preemptions, status)


def with_flags(setup: "Setup", flags: Sequence[str]) -> "Setup":
    """As `prefixstore serve` would take the flags that `status` advises."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--learn", action="store_true")
    parser.add_argument("--prefix-match-unit", dest="unit", type=int)
    parser.add_argument("--no-enable-prefix-caching", dest="caching", action="store_false")
    parser.add_argument("--block-size", dest="block", type=int)
    for budget in ("--learn-budget", "--host-budget"):
        parser.add_argument(budget, type=lambda text: parse_size(text, "The budget"))
    # The unit brings its companion flag with it.
    given, _ = parser.parse_known_args(flags, argparse.Namespace(**asdict(setup)))
    return replace(setup, **vars(given))


def measure(
    conversations: Conversations, stock: "Setup", arms: Sequence[str], at_once: int
) -> Iterator[tuple[str, list[str], Result]]:
    """Each arm, with the flags that it was advised."""
    from modelless import ModellessEngine

    @cache
    def result(setup: "Setup") -> Result:
        engine = ModellessEngine(setup)
        if setup.connector and not setup.learn:
            prompts = [each.prompt[:-1] for turns in conversations for each in turns]
            start = min(prompts)[: common_length(min(prompts), max(prompts))]
            if images := images_in(start):
                start = start[: images[0].offset]
            if start:
                engine.register("prompt", start, common=True)
        return play(engine, conversations, at_once)

    learning = replace(stock, connector=True, learn=True)
    for arm in arms:
        setup, flags = stock if arm.startswith("stock") else learning, []
        if arm == "registered":
            setup = replace(setup, learn=False)
        if arm.endswith("+unit"):
            setup = replace(setup, unit=math.gcd(setup.block, 64))
        if arm == "advised" and (status := result(learning).status) is not None:
            flags = [flag for advice in status.advice for flag in advice.flags]
        yield arm, flags, result(with_flags(setup, flags))


def run(options: argparse.Namespace) -> None:
    try:
        from modelless import MAX_TOKENS, Setup
    except ImportError:
        raise PrefixStoreError(
            "The replay needs vLLM 0.35 or later. Run `scripts/setup latest`, then this with "
            ".lanes/latest/python."
        ) from None
    logging.disable(logging.WARNING)
    conversations = read_trace(options.trace, MAX_TOKENS)
    least, requests = least_possible(conversations), sum(map(len, conversations))
    longest = max(len(each.prompt) + len(each.reply) for turns in conversations for each in turns)
    rows = []
    if not options.json:
        print(f"{requests:,} requests, for which an endless cache computes {least:,} tokens.")
        print(_HEADER)
    for block in options.block or [576]:
        if options.pages < (needed := longest // block + SPARE_PAGES):
            raise PrefixStoreError(f"The longest request does not fit. Give --pages {needed}.")
        stock = Setup(block, is_async=options.async_scheduling, pages=options.pages)
        stock = replace(stock, tokenizer=options.tokenizer)
        if options.no_device_tier:
            stock = replace(stock, device_budget=0)
        for arm, flags, found in measure(
            conversations, stock, options.arm or ARMS, options.at_once
        ):
            multiple = found.computed / least
            rows.append({"block": block, "arm": arm, "flags": flags, "multiple": multiple})
            rows[-1] |= asdict(found)
            if not options.json:
                figures = f"{found.computed:>11,}  {multiple:>7.3f}  {found.passes:>9,}"
                figures += f"  {found.seconds:>7.2f}  {found.preemptions:>9,}"
                figures += f"  {found.median_steps:>5.0f} {found.most_steps:>5}"
                print(f"{block:>5}  {arm:<10}  {figures}  {' '.join(flags)}".rstrip(), flush=True)
    if options.json:
        print(json.dumps({"requests": requests, "least": least, "results": rows}, indent=2))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("trace")
    parser.add_argument("--block", type=int, action="append", help="Default: 576.")
    parser.add_argument("--arm", choices=ARMS, action="append", help="Default: all.")
    parser.add_argument("--at-once", type=int, default=AT_ONCE, help="Conversations. Default: 16.")
    parser.add_argument("--pages", type=int, default=PAGES, help="Of the cache. Default: 3300.")
    parser.add_argument("--async-scheduling", action="store_true")
    parser.add_argument("--no-device-tier", action="store_true", help="As the connector alone.")
    parser.add_argument(
        "--tokenizer", metavar="MODEL", help="The trace's, so that users' turns can be found."
    )
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if any(block % 16 or not 128 <= block <= 8192 for block in options.block or ()):
        parser.error("--block must be a multiple of 16, from 128 to 8192.")
    if options.at_once < 1:
        parser.error("--at-once must be 1 or more.")
    try:
        run(options)
    except (PrefixStoreError, OSError, UnicodeError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
