"""The flags that would have saved more, from the counts of `engine/metrics/avoidable.py`."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from prefixstore.client.diagnose.figures import Figures
from prefixstore.engine.metrics.avoidable import ADVISED_UNIT

# A change is advised if it would save this share of the tokens computed, and this many.
_LEAST_SHARE, _LEAST_TOKENS = 0.02, 500
# A pass is worth saving if this share of the requests, and this many, take two.
_LEAST_SPLIT_SHARE, _LEAST_SPLITS = 0.25, 20
_NAMES_SHOWN = 5


@dataclass(frozen=True)
class Advice:
    flags: Sequence[str]
    why: str
    tokens: int = 0
    """About how many fewer the traffic so far would have computed."""
    passes: int = 0
    """And how many fewer forward passes its requests would have taken."""
    command: str = "serve"
    """The one that takes the flags."""


def better_flags(engines: Sequence[Figures]) -> list[Advice]:
    """Engines that give the same advice give it once, and the largest gain comes first."""
    alike: dict[tuple[str, ...], Advice] = {}
    for each in (advice for figures in engines for advice in _advice(figures)):
        before = alike.get(tuple(each.flags), Advice([], ""))
        alike[tuple(each.flags)] = replace(
            each, tokens=before.tokens + each.tokens, passes=before.passes + each.passes
        )
    return sorted(alike.values(), key=lambda each: -each.tokens)


def _advice(figures: Figures) -> list[Advice]:
    least = max(_LEAST_TOKENS, _LEAST_SHARE * figures.of("prompt_tokens", "computed"))
    worthwhile = [each for each in _ways_to_save_tokens(figures) if each.tokens >= least]
    has_unit = any("--prefix-match-unit" in each.flags for each in worthwhile)
    return worthwhile if has_unit else [*worthwhile, *_ways_to_save_a_pass(figures)]


def _ways_to_save_tokens(figures: Figures) -> Iterator[Advice]:
    yield Advice(
        ["--learn"],
        "Requests share prefixes that no registered prompt covers.",
        figures.of("avoidable_tokens", "learn"),
    )
    if figures.of("setting", "could_take_unit") and not figures.of("setting", "unit"):
        yield _unit(figures)
    yield Advice(
        ["--learn-budget", _size(figures.of("setting", "larger_learn_budget"))],
        "More prefixes recur than the learned states have room for. Each worker needs that "
        "much host memory.",
        figures.of("avoidable_tokens", "learn_budget"),
    )
    if (stored := figures.of("bytes", "disk")) > figures.of("setting", "host_budget"):
        yield Advice(
            ["--host-budget", _size(stored * 11 // 10)],
            "Registered states were not in memory when requests needed them. This holds them "
            "all, if the machine has that much for each worker.",
            figures.of("avoidable_tokens", "host_budget"),
        )
    if not figures.of("setting", "has_other_connector"):
        yield Advice(
            [
                "--kv-offloading-size",
                str(math.ceil(2 * figures.of("setting", "cache_bytes") / 2**30)),
            ],
            "vLLM has evicted blocks that later requests needed. Its offloading keeps them in that "
            "many GiB of host memory, which is twice its own cache. The gain may be well above "
            "this estimate, or below it if they come back very late.",
            figures.of("avoidable_tokens", "offloading"),
        )
    salted = Counter(figures.by_label("salted_tokens"))
    names = ", ".join(repr(name) for name, _ in salted.most_common(_NAMES_SHOWN))
    yield Advice(
        ["--common"],
        f"Requests with a cache_salt start with {names}. Add it only to a prompt that every "
        "tenant may share.",
        salted.total(),
        command="register",
    )


def _unit_flags(figures: Figures) -> list[str]:
    flags = ["--prefix-match-unit", str(math.gcd(figures.of("setting", "block"), ADVISED_UNIT))]
    if figures.of("setting", "can_checkpoint_branches"):
        flags.append("--enable-mamba-shared-prefix-checkpoint")
    return flags


def _unit(figures: Figures) -> Advice:
    flags = _unit_flags(figures)
    why = (
        "Each turn of a conversation computes the last turn's final block again. With this flag "
        "vLLM keeps that too."
    )
    if not figures.of("setting", "checkpoint_alignment"):
        why += " On this vLLM, that costs many requests one more pass."
    if not figures.of("setting", "learn_budget"):
        flags.append("--learn")
        why += " Without --learn, it makes questions about documents cost more."
    return Advice(flags, why, figures.of("avoidable_tokens", "unit"))


def _ways_to_save_a_pass(figures: Figures) -> Iterator[Advice]:
    block, splits, hits = (
        figures.of("setting", "block"),
        figures.of("split_hits"),
        figures.of("hits"),
    )
    requests = figures.requests
    are_many = splits >= max(_LEAST_SPLITS, _LEAST_SPLIT_SHARE * requests)
    # Each hit would copy its whole prefix, and a pass counts for little in a long prefill.
    are_short = (
        figures.of("prompt_tokens", "vllm") <= 2 * block * hits
        and figures.of("prompt_tokens", "computed") <= block * requests
    )
    would_lose = figures.of("vllm_only_tokens")
    is_needless = would_lose <= _LEAST_SHARE * figures.of("prompt_tokens", "computed")
    if not (are_many and are_short and is_needless) or figures.of("setting", "unit"):
        return
    why = "Short hits cross the end of a block, where vLLM starts another forward pass."
    if figures.of("setting", "could_take_unit") and figures.of("setting", "checkpoint_alignment"):
        yield Advice(_unit_flags(figures), f"{why} With this flag it runs on.", passes=splits)
    else:
        yield Advice(
            ["--no-enable-prefix-caching", "--block-size", str(block)],
            f"{why} Its own cache adds next to nothing here, but leave it on if a router follows "
            "this server's KV events. The block size keeps the stored states valid.",
            passes=splits,
        )


def _size(size: int) -> str:
    """As a budget flag takes it, rounded up."""
    mebibytes = -(-size // 2**20)
    return f"{mebibytes // 1024}GiB" if mebibytes % 1024 == 0 else f"{mebibytes}MiB"
