"""Counting what becomes of requests, for the metrics."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

from prefixstore.control.caching import Caching
from prefixstore.control.messages import Histogram
from prefixstore.control.tickets import SALT_PREFIX
from prefixstore.learning.avoidable import AvoidableTokens
from prefixstore.learning.learned import NAME
from prefixstore.learning.learner import Learner
from prefixstore.runtime.catalog import Catalog
from prefixstore.runtime.counter_history import CounterHistory, increases
from prefixstore.runtime.eligibility import Miss
from prefixstore.runtime.optional import PARTS, OptionalPart, optional
from prefixstore.runtime.residency import Residency
from prefixstore.runtime.series import (
    BUCKETS,
    COUNTERS,
    HISTOGRAMS,
    MAX_PROMPT_LABELS,
    OTHER_PROMPTS,
    SOURCES,
    Amounts,
)
from prefixstore.runtime.trust import REASONS, Trust
from prefixstore.transfer.orders import TIERS, Report
from prefixstore.transfer.plan import Admitted

News = dict[str, Any]
"""Counters' increases, gauges that have changed, and for a histogram a list of seconds."""

# A keeper reports between its builds. One that has not for this long has stalled, or gone.
_KEEPER_SECONDS = 120


class Telemetry(OptionalPart):
    part = "metrics"

    def __init__(
        self,
        catalog: Catalog,
        residency: Residency,
        learner: Learner | None,
        trust: Trust,
        advice: OptionalPart,
        avoidable: AvoidableTokens,
        caching: Caching,
        clock: Callable[[], float],
    ) -> None:
        self._clock, self._history = clock, CounterHistory(clock)
        self._keeper_heard_at: float | None = None
        self._catalog, self._residency, self._learner = catalog, residency, learner
        self._trust, self._avoidable = trust, avoidable
        self._parts = [part for part in (learner, advice, avoidable, self) if part is not None]
        self._settings = {name: int(value) for name, value in caching._asdict().items()}
        self._settings["host_budget"] = residency.capacity["host"]
        self._prompt_tokens = dict.fromkeys(SOURCES, 0)
        self._own_tokens = self._check_tokens = self._vllm_only_tokens = 0
        self._seeded_version = -1
        self._zeros = dict.fromkeys([OTHER_PROMPTS, NAME] if learner else [OTHER_PROMPTS], 0)
        self._hits: dict[str, int] = defaultdict(int)
        self._tokens_saved: dict[str, int] = defaultdict(int)
        self._split_hits: dict[str, int] = defaultdict(int)
        self._misses = {reason.value: 0 for reason in Miss}
        self._new_seconds: dict[str, list[float]] = defaultdict(list)
        self._reported: Amounts = {}
        self.histograms = {name: Histogram([0] * (len(BUCKETS) + 1)) for name in HISTOGRAMS}

    @property
    def gauges_lag(self) -> bool:
        """vLLM takes news only after a step, so on an idle engine they wait."""
        now = self.amounts()
        return any(now.get(name) != self._reported.get(name) for name in ("prompts", "disabled"))

    def hear_keeper(self) -> None:
        self._keeper_heard_at = self._clock()

    @optional
    def begin_step(self) -> None:
        self._history.note_if_due(self.amounts)

    @optional
    def hit(self, name: str, tokens: int, is_split: bool) -> None:
        if name not in self._hits and len(self._hits) >= MAX_PROMPT_LABELS:
            name = OTHER_PROMPTS
        self._hits[name] += 1
        self._tokens_saved[name] += tokens
        if is_split:
            self._split_hits[name] += 1

    @optional
    def miss(self, reason: Miss) -> None:
        self._misses[reason] += 1

    @optional
    def prefills(self, clients: Collection[Admitted], hits: list[tuple[int, int]]) -> None:
        """One step's. For each hit, what vLLM had of its prefix, and its length."""
        cached = sum(each.computed for each in clients)
        supplied = sum(length - local for local, length in hits)
        self._prompt_tokens["vllm"] += cached - supplied
        self._prompt_tokens["prefixstore"] += supplied
        self._prompt_tokens["computed"] += sum(each.prompt for each in clients) - cached
        self._vllm_only_tokens += cached - sum(length for _, length in hits)

    @optional
    def own_prefill(self, admitted: Admitted, is_check: bool) -> None:
        tokens = 0 if admitted.is_resumed else admitted.prompt - admitted.computed
        self._own_tokens += tokens
        self._check_tokens += tokens if is_check else 0

    @optional
    def timings(self, report: Report) -> None:
        loads = [each.disk_seconds for each in report.loaded if each.disk_seconds is not None]
        for name, seconds in (("inject_seconds", report.inject_seconds), ("load_seconds", loads)):
            for each in seconds:
                self._new_seconds[name].append(each)
                self.histograms[name].counts[bisect_left(BUCKETS, each)] += 1
                self.histograms[name].total += each

    def amounts(self, minutes: int = 0) -> Amounts:
        """In the last minutes, or with 0 since the engine started. Any thread may ask."""
        amounts = self._amounts() or {}
        if minutes:
            amounts = self._history.in_last(minutes, amounts)
        disabled = dict.fromkeys((*REASONS, *PARTS), 0)
        disabled |= {each.part: 1 for each in self._parts if each.is_off}
        wants_to_learn = self._residency.capacity["learned"] > 0
        disabled["scheduler"] = int(wants_to_learn and self._learner is None)
        if self._trust.doubt:
            disabled[self._trust.doubt] = 1
        return amounts | {"disabled": disabled}

    def take_news(self) -> News:
        """What has changed since the last call. vLLM asks after each step."""
        news: News = dict(self._new_seconds)
        self._new_seconds.clear()
        amounts = self.amounts()
        for name, now in amounts.items():
            before = self._reported.get(name, {})
            if now != before:
                news[name] = increases(before, now) if name in COUNTERS else now
        self._reported = amounts
        return news

    @optional
    def _amounts(self) -> Amounts:
        residency, census = self._residency, self._catalog.census
        if self._seeded_version != self._catalog.version:
            self._seed_labels()
        amounts: Amounts = {
            "hits": self._zeros | self._hits,
            "tokens_saved": self._zeros | self._tokens_saved,
            "split_hits": self._zeros | self._split_hits,
            "prompt_tokens": self._prompt_tokens.copy(),
            "own_tokens": {"": self._own_tokens},
            "check_tokens": {"": self._check_tokens},
            "vllm_only_tokens": {"": self._vllm_only_tokens},
            "avoidable_tokens": self._avoidable.by_remedy.copy(),
            "salted_tokens": dict(self._avoidable.salted),
            "setting": self._settings.copy(),
            "misses": self._misses.copy(),
            "evictions": {tier: residency.evictions[tier] for tier in TIERS},
            "bytes": {tier: residency.slabs[tier].used for tier in TIERS},
            "prompts": {"ready": census.ready, "stale": census.stale},
        }
        amounts["bytes"]["disk"] = census.bytes
        if (heard_at := self._keeper_heard_at) is not None:
            amounts["setting"]["has_keeper"] = 1
            amounts["setting"]["keeper_is_silent"] = int(self._clock() > heard_at + _KEEPER_SECONDS)
        if (learner := self._learner) is not None:
            counts = learner.lessons.counts
            amounts["setting"]["learn_budget"] = residency.capacity["learned"]
            amounts["setting"]["larger_learn_budget"] = learner.states.larger_budget
            amounts["bytes"]["learned"] = residency.slabs["learned"].used
            amounts["prompts"]["learned"] = len(learner.states.by_id)
            amounts["evictions"]["learned"] = residency.evictions["learned"]
            amounts["learn_builds"] = {"built": counts["built"], "failed": counts["failed"]}
            amounts["learn_build_tokens"] = {"learned": counts["build_tokens"]}
        return amounts

    def _seed_labels(self) -> None:
        """A counter starts at zero, so that rate() sees its first increase."""
        self._seeded_version = self._catalog.version
        names = self._catalog.names(MAX_PROMPT_LABELS)
        zeros = self._zeros | {name: 0 for name in names if not name.startswith(SALT_PREFIX)}
        if len(zeros) <= MAX_PROMPT_LABELS + 2:
            self._zeros = zeros
