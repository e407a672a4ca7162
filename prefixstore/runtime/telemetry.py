"""Counting what becomes of requests, for the metrics."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from prefixstore.control.messages import Histogram
from prefixstore.control.tickets import EngineFacts, is_our_salt
from prefixstore.learning.avoidable import AvoidableTokens
from prefixstore.learning.learner import Learner
from prefixstore.runtime.admission import Admission
from prefixstore.runtime.catalog import LEARNED, Catalog, Entry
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
    ZEROS,
    Amounts,
    prompt_label,
)
from prefixstore.runtime.trust import REASONS, Trust
from prefixstore.transfer.orders import TIERS, Orders, Report, Started, why_no_device_tier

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
        engine: EngineFacts,
        workers: Sequence[Started],
        can_keep_blocks: bool,
        clock: Callable[[], float],
    ) -> None:
        self._clock, self._history = clock, CounterHistory(clock)
        self._keeper_heard_at: float | None = None
        self._catalog, self._residency, self._learner = catalog, residency, learner
        self._trust, self._avoidable, self._can_keep_blocks = trust, avoidable, can_keep_blocks
        self._caching = caching = engine.caching
        self._groups, self._tokens_per_byte = engine.fingerprint.groups, workers[0].tokens_per_byte
        self._split_block = caching.block if engine.fingerprint.recurrent else 0
        self._parts = [part for part in (learner, advice, avoidable, self) if part is not None]
        self._settings = {name: int(value) for name, value in caching._asdict().items()}
        self._settings["host_budget"] = residency.capacity["host"]
        self._settings["device_budget"] = residency.capacity["device"]
        reason = why_no_device_tier(workers)
        self._no_device_tier = {reason.value: 1} if reason else {}
        self._counts = {name: Counter(ZEROS.get(name, {})) for name in COUNTERS}
        self._seeded_version = -1
        self._zeros = dict.fromkeys([OTHER_PROMPTS, LEARNED] if learner else [OTHER_PROMPTS], 0)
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
        return off if self._can_keep_blocks else [*off, "headroom"]

    def hear_keeper(self) -> None:
        self._keeper_heard_at = self._clock()

    @optional
    def begin_step(self) -> None:
        self._history.note_if_due(self.amounts)

    @optional
    def count(self, clients: Sequence[Admission]) -> None:
        """Those in their first step."""
        self.has_news = True
        counts, outcomes = self._counts, defaultdict(list)
        for admission in clients:
            outcomes[admission.decision].append(admission)
        for decision, alike in outcomes.items():
            cached = sum(each.cached_tokens for each in alike)
            supplied = sum(each.external_tokens for each in alike)
            computed = sum(each.view.prompt_length for each in alike) - cached
            counts["prompt_tokens"]["vllm"] += cached - supplied
            counts["prompt_tokens"]["prefixstore"] += supplied
            counts["prompt_tokens"]["computed"] += computed
            counts["vllm_only_tokens"][""] += sum(
                e.cached_tokens for e in alike if not e.external_tokens
            )
            if isinstance(decision, Miss):
                counts["misses"][decision.value] += len(alike)
            elif isinstance(decision, Entry):  # also if another cache held its whole prefix
                label = prompt_label(decision.name, counts["hits"])
                counts["hits"][label] += len(alike)
                counts["tokens_saved"][label] += supplied
                counts["split_hits"][label] += sum(map(self._is_split, alike))

    @optional
    def count_internal(self, admission: Admission, is_check: bool) -> None:
        tokens = admission.view.prompt_length - admission.cached_tokens
        self._counts["own_tokens"][""] += tokens
        self._counts["check_tokens"][""] += tokens if is_check else 0

    @optional
    def count_copies(self, orders: Orders) -> None:
        size = sum(self._groups[c.group].page_bytes for c in orders.inject if c.tier != "device")
        size += sum(source.size for source, _ in orders.promote)
        self._counts["crossing_tokens"][""] += round(size * self._tokens_per_byte)

    def note_finish(self) -> None:
        self.has_news = True  # this may be the last step for long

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
            counts = learner.counts
            amounts["setting"]["learn_budget"] = residency.capacity["learned"]
            amounts["setting"]["larger_learn_budget"] = learner.states.larger_budget
            amounts["bytes"]["learned"] = residency.slabs["learned"].used
            amounts["prompts"]["learned"] = len(learner.states.by_id)
            amounts["evictions"]["learned"] = residency.evictions["learned"]
            amounts["learn_builds"] = {"built": counts["built"], "failed": counts["failed"]}
            amounts["learn_build_tokens"] = {"learned": counts["build_tokens"]}
        return amounts

    def _is_split(self, admission: Admission) -> bool:
        """Whether a hit must pause at the end of the block that it starts in."""
        block, start, length = self._split_block, admission.cached_tokens, admission.view.length
        crosses = admission.external_tokens and block and start // block < (length - 1) // block
        return bool(crosses) and not self._caching.is_one_pass(start, length)

    def _seed_labels(self) -> None:
        """Each prompt's counters start at zero too."""
        self._seeded_version = self._catalog.version
        names = self._catalog.names(MAX_PROMPT_LABELS)
        zeros = self._zeros | {name: 0 for name in names if not is_our_salt(name)}
        if len(zeros) <= MAX_PROMPT_LABELS + 2:
            self._zeros = zeros
