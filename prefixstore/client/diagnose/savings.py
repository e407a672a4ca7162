"""What running engines save, and what to change. All of it comes from their metrics."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from prefixstore.common.display import count
from prefixstore.common.errors import UsageError
from prefixstore.engine.chunking import CANNOT_PAUSE
from prefixstore.engine.eligibility import ADVICE, Miss
from prefixstore.engine.metrics.avoidable import ADVISED_UNIT
from prefixstore.engine.metrics.counter_history import MOST_MINUTES
from prefixstore.engine.optional import PARTS
from prefixstore.engine.series import PREFIX, SERIES, Amounts
from prefixstore.engine.trust import REASONS
from prefixstore.protocol.channel import Address
from prefixstore.protocol.device_tier import EXPLANATIONS, NoDeviceTier
from prefixstore.protocol.messages import GetMetrics, Metrics

# A change is advised if it would save this share of the tokens computed, and this many.
_LEAST_SHARE, _LEAST_TOKENS = 0.02, 500
# Prefix caching off is advised if this share of the requests, and this many, take two passes.
_LEAST_SPLIT_SHARE, _LEAST_SPLITS = 0.25, 20
# Copies from the host are a problem if they take as long as this share of the tokens computed, and
# as long as this many.
_LEAST_COPY_SHARE, _LEAST_COPY_TOKENS = 0.1, 2000
_NAMES_SHOWN = 5
# Learning is said to have stalled only after this many tokens that it might have saved.
_LEAST_STALLED = 2000
# A reason for misses is shown if it has this share of the requests. So is the commonest.
_LEAST_MISS_SHARE = 0.02
_UNMATCHED_THOUGH_LEARNING = (
    "The request starts with nothing registered or learned. The first two with each start always "
    "miss. If the rest do too, put the fixed text first, and what varies last."
)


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
class Missed:
    reason: str
    requests: int
    remedy: str


@dataclass(frozen=True)
class Savings:
    engines: int
    requests: int
    hits: int
    prompt_tokens: int
    saved_by_vllm: int
    saved_by_prefixstore: int
    """Less `built`."""
    computed: int
    """With `built`."""
    built: int
    """Tokens of our own requests, other than checks."""
    avoidable: int | None
    advice: Sequence[Advice]
    disabled: Sequence[str]
    """As the metric of that name has them."""
    misses: Sequence[Missed]
    """The main reasons, the commonest first."""
    problems: Sequence[str]
    """What is off, has stalled, or slows the hits."""
    device_tier_bytes: int
    """For each worker. Of several engines, the least."""
    no_device_tier: str | None
    """Why that is 0, if it is."""


def ask_engines(engines: Sequence[Address], minutes: int) -> list[Amounts]:
    if not 0 <= minutes <= MOST_MINUTES:
        raise UsageError(f"An engine remembers {MOST_MINUTES} minutes. Give at most that many.")
    return [each.ask(GetMetrics(minutes), Metrics).amounts for each in engines]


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
    built = total("own_tokens") - total("check_tokens")
    requests = total("hits") + total("misses")
    misses = Counter({reason: total("misses", reason) for reason in Miss})
    reasons = (EXPLANATIONS[each] for each in NoDeviceTier if total("no_device_tier", each))
    return Savings(
        engines=len(engines),
        requests=requests,
        hits=total("hits"),
        prompt_tokens=total("prompt_tokens"),
        saved_by_vllm=total("prompt_tokens", "vllm"),
        saved_by_prefixstore=total("prompt_tokens", "prefixstore") - built,
        computed=total("prompt_tokens", "computed") + built,
        built=built,
        avoidable=total("avoidable_tokens", "any") if learns else None,
        advice=_merged([advice for each in figures for advice in each.advice()]),
        disabled=[each for each in (*REASONS, *PARTS, "scheduler") if total("disabled", each)],
        misses=_main_reasons(+misses, requests, learns),
        problems=list(dict.fromkeys(problem for each in figures for problem in each.problems())),
        device_tier_bytes=min((each.of("setting", "device_budget") for each in figures), default=0),
        no_device_tier=next(reasons, None),
    )


def _main_reasons(misses: Counter[Miss], requests: int, learns: bool) -> list[Missed]:
    found: list[Missed] = []
    for reason, number in misses.most_common():
        if not found or number >= _LEAST_MISS_SHARE * requests:
            is_unlearned = learns and reason is Miss.NO_MATCH
            remedy = _UNMATCHED_THOUGH_LEARNING if is_unlearned else ADVICE[reason]
            found.append(Missed(reason.value, number, remedy))
    return found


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

    def problems(self) -> Iterator[str]:
        if off := [each for each in (*REASONS, *PARTS) if self.of("disabled", each)]:
            yield f"Part of prefixstore is off ({', '.join(off)}). The server's log says why."
        yield from self._about_learning()
        yield from self._about_building()
        yield from self._about_host_copies()

    def _about_host_copies(self) -> Iterator[str]:
        copying, computed = self.of("crossing_tokens"), self.of("prompt_tokens", "computed")
        if copying >= max(_LEAST_COPY_TOKENS, _LEAST_COPY_SHARE * computed):
            yield (
                "Hits spend much of their time copying states from host memory, which can cost "
                "more than a short prefix saves. Give the states a device tier, or a larger one "
                "with --device-budget."
            )

    def _about_learning(self) -> Iterator[str]:
        unmatched = sum(
            self.of("misses", each) for each in (Miss.NO_MATCH, Miss.NEAR_MISS, Miss.NO_STATES)
        )
        repeated, computed = (
            self.of("avoidable_tokens", "any"),
            self.of("prompt_tokens", "computed"),
        )
        if self.of("disabled", "scheduler"):
            yield CANNOT_PAUSE
        elif not self.of("setting", "learn_budget"):
            if unmatched > self.of("hits"):
                yield "Learning is off, so only registered prompts can hit. --learn turns it on."
        elif not self.of("prompts", "learned") and repeated >= max(_LEAST_STALLED, computed / 2):
            yield (
                "Learning has stalled: most tokens were sent before, and yet it holds no prefix. "
                "Either none fits in --learn-budget, none is long enough to repay a copy from "
                "host memory (set --device-budget), or these requests cannot pause. Registering "
                "the prompt works in each case."
            )

    def _about_building(self) -> Iterator[str]:
        stale = self.of("prompts", "stale")
        lacking = f"{count(stale, 'registered prompt')} cannot hit, for lack of a current state."
        if self.of("setting", "keeper_is_silent"):
            yield (
                "Building has stalled: nothing has looked for new prompts in two minutes. See the "
                "server's log, and that any `prefixstore attach` is running."
            )
        if stale and self.of("setting", "has_keeper"):
            yield f"{lacking} The log says whether its build is under way, or why it failed."
        elif stale:
            yield f"{lacking} Building is off: run `prefixstore attach` beside the server."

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
