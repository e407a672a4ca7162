"""What running engines save, and what to change. All of it comes from their metrics."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from prefixstore.control.channel import Address
from prefixstore.control.messages import GetMetrics, Metrics
from prefixstore.learning.avoidable import ADVISED_UNIT
from prefixstore.runtime.optional import PARTS
from prefixstore.runtime.series import PREFIX, SERIES
from prefixstore.runtime.telemetry import Amounts
from prefixstore.runtime.trust import REASONS

# A change is advised if it would save this share of the tokens computed, and this many.
_LEAST_SHARE, _LEAST_TOKENS = 0.02, 500
# Prefix caching off is advised if this share of the requests, and this many, take two passes.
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


@dataclass(frozen=True)
class Savings:
    engines: int
    requests: int
    hits: int
    prompt_tokens: int
    saved_by_vllm: int
    saved_by_prefixstore: int
    computed: int
    """With `built`."""
    built: int
    avoidable: int | None
    advice: Sequence[Advice]
    disabled: Sequence[str]
    """As the metric of that name has them."""


def ask_engines(engines: Sequence[Address]) -> list[Amounts]:
    return [each.ask(GetMetrics(), Metrics).amounts for each in engines]


def parse_metrics(text: str) -> list[Amounts]:
    """Each engine's amounts, from a Prometheus page. Raises `ValueError` if it is not one."""
    from prometheus_client.parser import text_string_to_metric_families

    engines: dict[str, Amounts] = defaultdict(lambda: defaultdict(dict))
    for family in text_string_to_metric_families(text):
        name = family.name.removeprefix(PREFIX)
        if family.name.startswith(PREFIX) and name in SERIES:
            for sample in family.samples:
                if not sample.name.endswith("_created"):
                    label = sample.labels.get(SERIES[name].label, "")
                    engines[sample.labels.get("engine", "")][name][label] = int(sample.value)
    return [each for each in engines.values() if "prompt_tokens" in each]


def savings(engines: Sequence[Amounts]) -> Savings:
    figures = [_Figures(each) for each in engines]

    def total(name: str, label: str | None = None) -> int:
        return sum(each.of(name, label) for each in figures)

    learns = any(each.of("setting", "learn_budget") for each in figures)
    return Savings(
        engines=len(engines),
        requests=total("hits") + total("misses"),
        hits=total("hits"),
        prompt_tokens=total("prompt_tokens"),
        saved_by_vllm=total("prompt_tokens", "vllm"),
        saved_by_prefixstore=total("prompt_tokens", "prefixstore"),
        computed=total("prompt_tokens", "computed") + total("own_tokens"),
        built=total("own_tokens"),
        avoidable=total("avoidable_tokens", "any") if learns else None,
        advice=_merged([advice for each in figures for advice in each.advice()]),
        disabled=[each for each in (*REASONS, *PARTS, "scheduler") if total("disabled", each)],
    )


def _merged(advice: Sequence[Advice]) -> list[Advice]:
    """Engines that give the same advice give it once, and the largest gain comes first."""
    alike: dict[tuple[str, ...], Advice] = {}
    for each in advice:
        before = alike.get(tuple(each.flags), Advice([], ""))
        alike[tuple(each.flags)] = replace(
            each, tokens=before.tokens + each.tokens, passes=before.passes + each.passes
        )
    return sorted(alike.values(), key=lambda each: -each.tokens)


class _Figures:
    """One engine's."""

    def __init__(self, amounts: Amounts) -> None:
        self._amounts = amounts

    def of(self, name: str, label: str | None = None) -> int:
        """With no label, the sum of all."""
        by_label = self._amounts.get(name, {})
        return sum(by_label.values()) if label is None else by_label.get(label, 0)

    def advice(self) -> list[Advice]:
        least = max(_LEAST_TOKENS, _LEAST_SHARE * self.of("prompt_tokens", "computed"))
        worthwhile = [each for each in self._ways_to_save_tokens() if each.tokens >= least]
        needs_caching = any("--prefix-match-unit" in each.flags for each in worthwhile)
        return worthwhile if needs_caching else [*worthwhile, *self._caching_off()]

    def _ways_to_save_tokens(self) -> Iterator[Advice]:
        yield Advice(
            ["--learn"],
            "Requests share prefixes that no registered prompt covers.",
            self.of("avoidable_tokens", "learn"),
        )
        if self.of("setting", "could_take_unit") and not self.of("setting", "unit"):
            yield self._unit()
        yield Advice(
            ["--learn-budget", _size(self.of("setting", "larger_learn_budget"))],
            "More prefixes recur than the learned states have room for. Each worker needs that "
            "much host memory.",
            self.of("avoidable_tokens", "learn_budget"),
        )
        if (stored := self.of("bytes", "disk")) > self.of("setting", "host_budget"):
            yield Advice(
                ["--host-budget", _size(stored * 11 // 10)],
                "Registered states were not in memory when requests needed them. This holds them "
                "all, if the machine has that much for each worker.",
                self.of("avoidable_tokens", "host_budget"),
            )
        salted = Counter(self._amounts.get("salted_tokens", {}))
        names = ", ".join(repr(name) for name, _ in salted.most_common(_NAMES_SHOWN))
        yield Advice(
            ["--common"],
            f"Requests with a cache_salt start with {names}. Add it only to a prompt that every "
            "tenant may share.",
            salted.total(),
            command="register",
        )

    def _unit(self) -> Advice:
        flags = ["--prefix-match-unit", str(math.gcd(self.of("setting", "block"), ADVISED_UNIT))]
        why = (
            "Each turn of a conversation computes the last turn's final block again. With the unit "
            "vLLM keeps that too."
        )
        if not self.of("setting", "checkpoint_alignment"):
            why += " On this vLLM, that costs many requests one more pass."
        if self.of("setting", "can_checkpoint_branches"):
            flags.append("--enable-mamba-shared-prefix-checkpoint")
        if not self.of("setting", "learn_budget"):
            flags.append("--learn")
            why += " Without --learn, it makes questions about documents cost more."
        return Advice(flags, why, self.of("avoidable_tokens", "unit"))

    def _caching_off(self) -> Iterator[Advice]:
        block, splits, hits = self.of("setting", "block"), self.of("split_hits"), self.of("hits")
        requests = hits + self.of("misses")
        are_many = splits >= max(_LEAST_SPLITS, _LEAST_SPLIT_SHARE * requests)
        # Each hit would copy its whole prefix, and a pass counts for little in a long prefill.
        are_short = (
            self.of("prompt_tokens", "vllm") <= 2 * block * hits
            and self.of("prompt_tokens", "computed") <= block * requests
        )
        would_lose = self.of("vllm_only_tokens")
        is_needless = would_lose <= _LEAST_SHARE * self.of("prompt_tokens", "computed")
        if are_many and are_short and is_needless and not self.of("setting", "unit"):
            yield Advice(
                ["--no-enable-prefix-caching", "--block-size", str(block)],
                "Short hits cross the end of a block, where vLLM pauses, and its own cache adds "
                "next to nothing. The block size keeps the stored states valid.",
                passes=splits,
            )


def _size(size: int) -> str:
    """As a budget flag takes it, rounded up."""
    mebibytes = -(-size // 2**20)
    return f"{mebibytes // 1024}GiB" if mebibytes % 1024 == 0 else f"{mebibytes}MiB"
