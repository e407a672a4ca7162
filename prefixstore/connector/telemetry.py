"""Telling the operator what the connector does: counts for Prometheus, and a few log lines."""

from collections import Counter, deque

from prefixstore.connector.loads import Supply
from prefixstore.connector.log import log
from prefixstore.connector.messages import Report
from prefixstore.connector.metrics import Stats
from prefixstore.display import count, format_size, printable
from prefixstore.runtime.eligibility import ADVICE, Miss
from prefixstore.runtime.residency import TIERS
from prefixstore.store.records import Fingerprint

# Warn once when this many requests in a row miss, or when a fifth of this many nearly match.
WINDOW = 50


class Observer:
    def __init__(self, fingerprint: Fingerprint, supply: Supply) -> None:
        self._fingerprint, self._supply = fingerprint, supply
        self._stats = Stats()
        self._recent: deque[Miss | None] = deque(maxlen=WINDOW)
        self._warned = False
        self._announced: tuple[int, int] | None = None
        self._gauges: dict[str, dict[str, int]] = {}
        self.announce()

    def announce(self) -> None:
        catalog, capacity = self._supply.catalog, self._supply.residency.capacity
        self._warned = False
        self._recent.clear()
        if self._announced == (catalog.ready, len(catalog.stale)):
            return
        self._announced = (catalog.ready, len(catalog.stale))
        line = (
            f"prefixstore: {count(catalog.ready, 'prompt')} ready, {len(catalog.stale)} stale; "
            f"block size {self._fingerprint.block_size}; "
            + ", ".join(f"{tier} budget {format_size(capacity[tier])}" for tier in TIERS)
        )
        if catalog.difference:
            line += f". Stale states were made for an engine that differs in {catalog.difference}"
        if catalog.stale:
            line += ". `prefixstore serve` or `prefixstore register` builds them"
        (log.warning if catalog.stale else log.info)("%s.", printable(line, keep=""))
        pinned = sum(entry.size for entry in catalog.entries.values() if entry.pin)
        if pinned > sum(capacity.values()):
            log.warning(
                "prefixstore: pinned states need %s, more than the budgets. Raise host_budget.",
                format_size(pinned),
            )

    def hit(self, name: str, tokens: int) -> None:
        self._stats.add("hits", name, 1)
        self._stats.add("tokens_saved", name, tokens)
        self._recent.append(None)

    def miss(self, reason: Miss) -> None:
        self._stats.add("misses", reason.value, 1)
        if self._warned or reason is Miss.OPTED_OUT:
            return
        self._recent.append(reason)
        if reason is Miss.NEAR_MISS and self._recent.count(reason) >= WINDOW // 5:
            self._warn("requests keep diverging just short of a prefix's end", reason)
        elif len(self._recent) == WINDOW and None not in self._recent:
            commonest = Counter(filter(None, self._recent)).most_common(1)[0][0]
            self._warn(f"none of the last {WINDOW} requests hit", commonest)

    def timings(self, report: Report) -> None:
        self._stats.time("inject_seconds", report.inject_seconds)
        self._stats.time("load_seconds", [each.seconds for each in report.loaded])

    def take_stats(self) -> Stats | None:
        residency, catalog = self._supply.residency, self._supply.catalog
        while residency.evictions:
            self._stats.add("evictions", *residency.evictions.popitem())
        gauges = {
            "bytes": {"disk": catalog.size} | {str(tier): residency.used[tier] for tier in TIERS},
            "prompts": {"ready": catalog.ready, "stale": len(catalog.stale)},
        }
        if gauges != self._gauges:
            self._gauges = gauges
            self._stats.data |= gauges
        if self._stats.is_empty():
            return None
        stats, self._stats = self._stats, Stats()
        return stats

    def _warn(self, what: str, reason: Miss) -> None:
        self._warned = True
        log.warning(
            "prefixstore: %s (%s). %s `prefixstore explain` shows why for any one request.",
            what,
            reason.value,
            ADVICE[reason],
        )
