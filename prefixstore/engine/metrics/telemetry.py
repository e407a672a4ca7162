"""Counting what becomes of requests, and handing the figures to vLLM and to `status`."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from prefixstore.engine.admission import Admission
from prefixstore.engine.counters import Counters
from prefixstore.engine.eligibility import Miss
from prefixstore.engine.metrics.counter_history import CounterHistory
from prefixstore.engine.metrics.gauges import Gauges
from prefixstore.engine.optional import PARTS, OptionalPart, optional
from prefixstore.engine.series import (
    BUCKETS,
    HISTOGRAMS,
    MAX_PROMPT_LABELS,
    OTHER_PROMPTS,
    Amounts,
)
from prefixstore.engine.states.catalog import LEARNED, Catalog, Entry
from prefixstore.engine.trust import REASONS, Trust
from prefixstore.protocol.messages import Histogram
from prefixstore.protocol.orders import Orders, Report
from prefixstore.protocol.tickets import EngineFacts, is_our_salt

News = dict[str, Any]
"""Counters' increases, gauges that have changed, and for a histogram a list of seconds."""

# Unless a state has come or gone, the gauges are looked at this often.
_GAUGE_SECONDS = 0.1
_BY_PROMPT = ("hits", "tokens_saved", "split_hits", "left_early")


class Telemetry(OptionalPart):
    part = "metrics"

    def __init__(
        self,
        counters: Counters,
        gauges: Gauges,
        catalog: Catalog,
        trust: Trust,
        optional_parts: Sequence[OptionalPart],
        engine: EngineFacts,
        tokens_per_byte: float,
        can_keep_blocks: bool,
        clock: Callable[[], float],
    ) -> None:
        self._counters, self._gauges, self._catalog, self._trust = counters, gauges, catalog, trust
        self._parts, self._can_keep_blocks = [*optional_parts, self], can_keep_blocks
        self._caching, self._groups = engine.caching, engine.fingerprint.groups
        self._tokens_per_byte = tokens_per_byte
        self._clock, self._history = clock, CounterHistory(clock)
        learns = any(each.part == "learning" for each in optional_parts)
        self._labels_at_zero = {OTHER_PROMPTS, LEARNED} if learns else {OTHER_PROMPTS}
        self._new_seconds: dict[str, list[float]] = defaultdict(list)
        self._reported_gauges: Amounts = {}
        self._reported_version: Hashable = None
        self._look_at = 0.0
        self._labelled_version = -1
        self.histograms = {name: Histogram([0] * (len(BUCKETS) + 1)) for name in HISTOGRAMS}

    @property
    def gauges_lag(self) -> bool:
        """vLLM takes news only after a step, so on an idle engine they wait."""
        now, reported = self._read_gauges(), self._reported_gauges
        return any(now.get(name) != reported.get(name) for name in ("prompts", "disabled"))

    def parts_off(self) -> list[str]:
        """Those that an error has switched off."""
        off = [each.part for each in self._parts if each.is_off]
        return off if self._can_keep_blocks else [*off, "headroom"]

    def hear_keeper(self) -> None:
        self._gauges.hear_keeper()
        self._look_at = 0.0

    @optional
    def begin_step(self) -> None:
        self._history.note_if_due(self._counters.totals)

    @optional
    def count(self, clients: Sequence[Admission]) -> None:
        """Those in their first step."""
        add, by_decision = self._counters.add, defaultdict(list)
        for admission in clients:
            by_decision[admission.decision].append(admission)
        for decision, alike in by_decision.items():
            prompt = cached = ours = vllm_only = splits = served_by_vllm = costly = 0
            for each in alike:
                prompt += each.view.prompt_length
                cached += each.cached_tokens
                costly += each.cached_tokens < 0.75 * each.view.prompt_length
                if each.external_tokens:
                    ours += each.external_tokens
                    splits += self._caching.splits_hit(each.cached_tokens, each.view.length)
                elif each.cached_tokens:
                    vllm_only += each.cached_tokens
                    served_by_vllm += each.is_served_by_vllm
            add("prompt_tokens", "vllm", cached - ours)
            add("prompt_tokens", "prefixstore", ours)
            add("prompt_tokens", "computed", prompt - cached)
            add("costly_requests", "", costly)
            add("vllm_only_tokens", "", vllm_only)
            if isinstance(decision, Miss):
                add("vllm_hits", "", served_by_vllm)
                add("misses", decision.value, len(alike) - served_by_vllm)
            elif isinstance(decision, Entry):  # also if another cache held its whole prefix
                label = self._counters.prompt_label("hits", decision.name)
                add("hits", label, len(alike))
                add("tokens_saved", label, ours)
                add("split_hits", label, splits)

    @optional
    def count_internal(self, admission: Admission, is_check: bool) -> None:
        tokens = admission.view.prompt_length - admission.cached_tokens
        self._counters.add("own_tokens", "", tokens)
        self._counters.add("check_tokens", "", tokens if is_check else 0)

    @optional
    def count_copies(self, orders: Orders) -> None:
        size = sum(self._groups[c.group].page_bytes for c in orders.inject if c.tier != "device")
        size += sum(source.size for source, _ in orders.promote)
        self._counters.add("crossing_tokens", "", round(size * self._tokens_per_byte))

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
        totals = self._counters.totals()
        if minutes:
            totals = self._history.in_last(minutes, totals)
        at_zero = dict.fromkeys(self._labels_with_new_prompts(), 0)
        for name in _BY_PROMPT:
            totals[name] = at_zero | totals[name]
        return totals | self._read_gauges()

    def take_news(self) -> News:
        """What has changed since the last call. vLLM asks after every step."""
        gauges: Amounts = {}
        version = self._gauges.version(), self._trust.doubt, len(self.parts_off())
        if version != self._reported_version or self._clock() >= self._look_at:
            self._reported_version, self._look_at = version, self._clock() + _GAUGE_SECONDS
            self._start_new_prompts_at_zero()
            before, self._reported_gauges = self._reported_gauges, self._read_gauges()
            gauges = {k: now for k, now in self._reported_gauges.items() if now != before.get(k)}
        news: News = self._counters.take_increases() | gauges
        if self._new_seconds:
            news |= self._new_seconds
            self._new_seconds.clear()
        return news

    def _read_gauges(self) -> Amounts:
        gauges = self._read_other_gauges() or {}
        disabled = dict.fromkeys((*REASONS, *PARTS), 0) | dict.fromkeys(self.parts_off(), 1)
        disabled["scheduler"] = int(self._gauges.cannot_learn)
        if self._trust.doubt:
            disabled[self._trust.doubt] = 1
        return gauges | {"disabled": disabled}

    @optional
    def _read_other_gauges(self) -> Amounts:
        return self._gauges.read()

    @optional
    def _start_new_prompts_at_zero(self) -> None:
        if self._labelled_version == self._catalog.version:
            return
        self._labelled_version = self._catalog.version
        self._labels_at_zero = self._labels_with_new_prompts()
        for name in _BY_PROMPT:
            for label in self._labels_at_zero:
                self._counters.start_at_zero(name, label)

    def _labels_with_new_prompts(self) -> set[str]:
        names = {name for name in self._catalog.names(MAX_PROMPT_LABELS) if not is_our_salt(name)}
        labels = self._labels_at_zero | names
        return labels if len(labels) <= MAX_PROMPT_LABELS + 2 else self._labels_at_zero
