"""Telling the operator about requests: counts for Prometheus, and a warning if most miss."""

from collections import Counter, deque
from typing import Any

from prefixstore.log import log
from prefixstore.runtime.catalog import Catalog
from prefixstore.runtime.eligibility import ADVICE, Miss
from prefixstore.runtime.learner import Learner
from prefixstore.runtime.residency import Residency
from prefixstore.runtime.trust import REASONS, Trust
from prefixstore.transfer.orders import TIERS, Report

# Warn once when this many requests in a row miss, or when a fifth of this many nearly match.
WINDOW = 50
_LEARNER_COUNTS = {
    "built": ("learn_builds", "built"),
    "failed": ("learn_builds", "failed"),
    "build_tokens": ("learn_build_tokens", "learned"),
    "evictions": ("evictions", "learned"),
}
_LEARN = " `prefixstore serve --learn` finds the prefixes that requests share by itself."

Figures = dict[str, Any]
"""For a counter or a gauge, an amount for each label. For a histogram, a list of seconds."""


class Telemetry:
    def __init__(
        self, catalog: Catalog, residency: Residency, learner: Learner | None, trust: Trust
    ) -> None:
        self._trust = trust
        self._hits = self._split_hits = 0
        self._catalog, self._residency, self._learner = catalog, residency, learner
        self._figures: Figures = {}
        self._gauges: Figures = {}
        self._recent: deque[Miss] = deque(maxlen=WINDOW)
        self._near: deque[bool] = deque(maxlen=WINDOW)
        self._warned_at_version: int | None = None

    def hit(self, name: str, tokens: int, is_split: bool = False) -> None:
        self._add("hits", name, 1)
        self._add("tokens_saved", name, tokens)
        self._recent.clear()
        self._near.append(False)
        if is_split:
            self._add("split_hits", name, 1)
        if self._hits >= 0:
            self._count_split(is_split)

    def miss(self, reason: Miss) -> None:
        self._add("misses", reason.value, 1)
        if self._warned_at_version == self._catalog.version or reason in (
            Miss.OPTED_OUT,
            Miss.UNTESTED_VLLM,
        ):
            return
        self._recent.append(reason)
        self._near.append(reason is Miss.NEAR_MISS)
        if reason is Miss.NEAR_MISS and sum(self._near) >= WINDOW // 5:
            self._warn("requests keep diverging just short of a prefix's end", reason)
        elif len(self._recent) == WINDOW:
            commonest = Counter(self._recent).most_common(1)[0][0]
            self._warn(f"none of the last {WINDOW} requests hit", commonest)

    def timings(self, report: Report) -> None:
        loads = [each.disk_seconds for each in report.loaded if each.disk_seconds is not None]
        for name, seconds in (("inject_seconds", report.inject_seconds), ("load_seconds", loads)):
            if seconds:
                self._figures.setdefault(name, []).extend(seconds)

    def take_figures(self) -> Figures:
        """What is new since the last call."""
        residency, census = self._residency, self._catalog.census
        while residency.evictions:
            self._add("evictions", *residency.evictions.popitem())
        gauges = {
            "bytes": {"disk": census.bytes}
            | {str(tier): residency.slabs[tier].used for tier in TIERS},
            "prompts": {"ready": census.ready, "stale": census.stale},
        }
        if self._trust.doubt or "disabled" in self._gauges:
            gauges["disabled"] = {each: int(each == self._trust.doubt) for each in REASONS}
        if (learner := self._learner) is not None:
            gauges["bytes"]["learned"] = learner.slab.used
            gauges["prompts"]["learned"] = len(learner.states)
            while learner.counts:
                name, amount = learner.counts.popitem()
                self._add(*_LEARNER_COUNTS[name], amount)
        if gauges != self._gauges:
            self._gauges = gauges
            self._figures |= gauges
        figures, self._figures = self._figures, {}
        return figures

    def _count_split(self, is_split: bool) -> None:
        self._hits, self._split_hits = self._hits + 1, self._split_hits + is_split
        if self._hits == 4 * WINDOW:
            if self._split_hits < WINDOW:
                self._hits = self._split_hits = 0
                return
            log.warning(
                "prefixstore: %d of the last %d hits crossed a block's end, and so took two "
                "forward passes. --no-enable-prefix-caching makes that one, and needs no rebuild. "
                "The price: vLLM then reuses nothing itself, such as earlier turns, and each hit "
                "copies its whole prefix.",
                *(self._split_hits, self._hits),
            )
            self._hits = -1

    def _add(self, counter: str, label: str, amount: int) -> None:
        counts = self._figures.setdefault(counter, {})
        counts[label] = counts.get(label, 0) + amount

    def _warn(self, what: str, reason: Miss) -> None:
        self._warned_at_version = self._catalog.version
        self._recent.clear()
        self._near.clear()
        log.warning(
            "prefixstore: %s (%s). %s `prefixstore explain` shows why for any one request.%s",
            what,
            reason.value,
            ADVICE[reason],
            _LEARN * (self._learner is None),
        )
