"""What is measured: a prefix, its requests, and how each arm sends them."""

import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from prefixstore.client.frontends.frontend import Frontend
from prefixstore.prompts.boundary import find_prefixes, with_input
from prefixstore.prompts.passages import passages
from prefixstore.prompts.prompt import MARKER, Prompt

MATCH_UNIT = 16
SWEEP = range(200, 1401, 200)
# arm: the engine it runs on
ARMS = {
    "stock": "stock",
    "primed": "primed",
    "padded": "stock",
    "prefixstore": "prefixstore",
    "learned": "learned",
    "suffix": "stock",
}
# Ordinary tokens in any vocabulary of a useful size.
_TOKEN_RANGE = range(300, 30000)


@dataclass(frozen=True)
class Case:
    name: str
    prefix: list[int]
    suffixes: Iterator[list[int]]
    sweep: bool = False
    is_text: bool = False

    def start(self, arm: str, block_size: int, filler: int) -> list[int]:
        """What goes before each suffix."""
        if arm == "padded" and block_size:
            return [filler] * (-len(self.prefix) % block_size) + self.prefix
        return [] if arm == "suffix" else self.prefix

    def primer(self, filler: int) -> list[int]:
        """vLLM keeps a recurrent state at the last match unit of a prompt, so this request ends
        just past the prefix's last one."""
        return [*self.prefix[: len(self.prefix) // MATCH_UNIT * MATCH_UNIT], filler]


def synthetic(prefix_tokens: int, suffix_tokens: int, sweep: bool = False) -> Case:
    rng = random.Random(prefix_tokens)
    prefix = rng.choices(_TOKEN_RANGE, k=prefix_tokens)
    suffixes = (rng.choices(_TOKEN_RANGE, k=suffix_tokens) for _ in itertools.count())
    return Case(f"{prefix_tokens} + {suffix_tokens} tokens", prefix, suffixes, sweep)


def sweep(block_size: int, suffix_tokens: int) -> list[Case]:
    """Even steps of prompt length, and both sides of each cliff if cliffs are far apart."""
    lengths = {total - suffix_tokens for total in SWEEP}
    if block_size >= SWEEP.step:
        edges = range(block_size, SWEEP.stop - suffix_tokens, block_size)
        lengths |= {edge + side for edge in edges for side in (-1, 1)}
    return [
        synthetic(length, suffix_tokens, sweep=True) for length in sorted(lengths) if length > 0
    ]


def real(prompt: Prompt, queries: Sequence[str], frontend: Frontend, suffix_tokens: int) -> Case:
    """A user's prompt with their queries, or with random ones if they gave none."""
    prefix, body = find_prefixes(prompt, frontend.render)[0], prompt.request()

    fixed = passages(body)[-1].text.partition(MARKER)[0].strip() if passages(body) else ""

    def suffix(query: str) -> list[int]:
        if "prompt_token_ids" in body:
            return frontend.render({"prompt": query, "add_special_tokens": False})
        query = query.removeprefix(fixed)  # from a log of whole requests
        return frontend.render(with_input(body, query))[len(prefix) :]

    order = random.Random(0).sample(queries, len(queries))  # files are often sorted by label
    suffixes = (
        map(suffix, itertools.cycle(order)) if queries else synthetic(0, suffix_tokens).suffixes
    )
    return Case(prompt.name, prefix, suffixes, is_text=bool(queries))
