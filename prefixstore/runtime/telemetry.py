"""Counting what becomes of requests, for the metrics."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from prefixstore.control.caching import Caching
from prefixstore.control.device_tier import NoDeviceTier
from prefixstore.control.messages import Histogram
from prefixstore.control.tickets import is_our_salt
from prefixstore.learning.avoidable import AvoidableTokens
from prefixstore.learning.learned import NAME
from prefixstore.learning.learner import Learner
from prefixstore.runtime.catalog import Catalog, Entry
from prefixstore.runtime.counter_history import CounterHistory, increases
from prefixstore.runtime.eligibility import Miss
from prefixstore.runtime.optional import PARTS, OptionalPart, optional
from prefixstore.runtime.prefills import Prefills
from prefixstore.runtime.request import Request
from prefixstore.runtime.residency import Residency
from prefixstore.runtime.series import (
    BUCKETS,
    COUNTERS,
    HISTOGRAMS,
    MAX_PROMPT_LABELS,
    OTHER_PROMPTS,
    ZEROS,
    Amounts,
    prompt_label,
)
from prefixstore.runtime.trust import REASONS, Trust
from prefixstore.transfer.orders import TIERS, Report

News = dict[str, Any]
"""Counters' increases, gauges that have changed, and for a histogram a list of seconds."""

# A keeper reports between its builds. One that has not for this long has stalled, or gone.
_KEEPER_SECONDS = 120
# In steps that only decode, the other figures are looked at this often.
_QUIET_SECONDS = 0.1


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
        prefills: Prefills,
        why_no_device_tier: NoDeviceTier | None,
        clock: Callable[[], float],
    ) -> None:
        self._clock, self._history = clock, CounterHistory(clock)
        self._keeper_heard_at: float | None = None
        self._catalog, self._residency, self._learner = catalog, residency, learner
        self._trust, self._avoidable, self._prefills = trust, avoidable, prefills
        self._parts = [part for part in (learner, advice, avoidable, self) if part is not None]
        self._settings = {name: int(value) for name, value in caching._asdict().items()}
        self._settings["host_budget"] = residency.capacity["host"]
        self._settings["device_budget"] = residency.capacity["device"]
        self._no_device_tier = {why_no_device_tier.value: 1} if why_no_device_tier else {}
        self._counts = {name: Counter(ZEROS.get(name, {})) for name in COUNTERS}
        self._seeded_version = -1
        self._zeros = dict.fromkeys([OTHER_PROMPTS, NAME] if learner else [OTHER_PROMPTS], 0)
        self.has_news, self._look_at = True, 0.0
        self._new_seconds: dict[str, list[float]] = defaultdict(list)
        self._reported: Amounts = {}
        self.histograms = {name: Histogram([0] * (len(BUCKETS) + 1)) for name in HISTOGRAMS}

    @property
    def gauges_lag(self) -> bool:
        """vLLM takes news only after a step, so on an idle engine they wait."""
        now = self.amounts()
        return any(now.get(name) != self._reported.get(name) for name in ("prompts", "disabled"))

    def parts_off(self) -> list[str]:
        """Those that an error has switched off."""
        off = [each.part for each in self._parts if each.is_off]
        return [*off, "headroom"] if self._prefills.lacks_headroom else off

    def hear_keeper(self) -> None:
        self._keeper_heard_at = self._clock()

    @optional
    def begin_step(self) -> None:
        self._history.note_if_due(self.amounts)

    @optional
    def count(self, clients: list[Request]) -> None:
        """Those in their first step."""
        self.has_news = True
        counts, outcomes = self._counts, defaultdict(list)
        for request in clients:
            outcomes[request.verdict].append(request)
        for verdict, alike in outcomes.items():
            cached = sum(each.cached for each in alike)
            supplied = sum(each.supplied for each in alike)
            computed = sum(each.prompt_length for each in alike) - cached
            counts["prompt_tokens"]["vllm"] += cached - supplied
            counts["prompt_tokens"]["prefixstore"] += supplied
            counts["prompt_tokens"]["computed"] += computed
            counts["vllm_only_tokens"][""] += sum(e.cached for e in alike if not e.supplied)
            if isinstance(verdict, Miss):
                counts["misses"][verdict.value] += len(alike)
            elif isinstance(verdict, Entry):  # also if another cache held its whole prefix
                label = prompt_label(verdict.name, counts["hits"])
                counts["hits"][label] += len(alike)
                counts["tokens_saved"][label] += supplied
                counts["split_hits"][label] += sum(each.is_split for each in alike)

    @optional
    def count_own(self, request: Request, is_check: bool) -> None:
        tokens = request.prompt_length - request.cached
        self._counts["own_tokens"][""] += tokens
        self._counts["check_tokens"][""] += tokens if is_check else 0

    @optional
    def count_crossings(self, tokens: float) -> None:
        self._counts["crossing_tokens"][""] += round(tokens)

    @optional
    def timings(self, report: Report) -> None:
        self.has_news = True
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
        disabled = dict.fromkeys((*REASONS, *PARTS), 0) | dict.fromkeys(self.parts_off(), 1)
        wants_to_learn = self._residency.capacity["learned"] > 0
        disabled["scheduler"] = int(wants_to_learn and self._learner is None)
        if self._trust.doubt:
            disabled[self._trust.doubt] = 1
        return amounts | {"disabled": disabled}

    def take_news(self) -> News:
        """What has changed since the last call. vLLM asks after every step."""
        if not self.has_news and self._clock() < self._look_at:
            return {}
        self.has_news, self._look_at = False, self._clock() + _QUIET_SECONDS
        news: News = dict(self._new_seconds)
        self._new_seconds.clear()
        amounts = self.amounts()
        for name, after in amounts.items():
            before = self._reported.get(name, {})
            if after != before:
                news[name] = increases(before, after) if name in COUNTERS else after
        self._reported = amounts
        return news

    @optional
    def _amounts(self) -> Amounts:
        residency, census = self._residency, self._catalog.census
        if self._seeded_version != self._catalog.version:
            self._seed_labels()
        amounts = {name: dict(counts) for name, counts in self._counts.items()}
        for name in ("hits", "tokens_saved", "split_hits"):
            amounts[name] = self._zeros | amounts[name]
        amounts["avoidable_tokens"] = self._avoidable.by_remedy.copy()
        amounts["salted_tokens"] = dict(self._avoidable.salted)
        amounts["evictions"] = {tier: residency.evictions[tier] for tier in TIERS}
        amounts["setting"] = self._settings.copy()
        amounts["no_device_tier"] = self._no_device_tier
        amounts["bytes"] = {tier: residency.slabs[tier].used for tier in TIERS}
        amounts["bytes"]["disk"] = census.bytes
        amounts["prompts"] = {"ready": census.ready, "stale": census.stale}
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
        """Each prompt's counters start at zero too."""
        self._seeded_version = self._catalog.version
        names = self._catalog.names(MAX_PROMPT_LABELS)
        zeros = self._zeros | {name: 0 for name in names if not is_our_salt(name)}
        if len(zeros) <= MAX_PROMPT_LABELS + 2:
            self._zeros = zeros
