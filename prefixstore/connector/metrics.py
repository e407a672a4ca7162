"""The connector's statistics, and their Prometheus form on vLLM's own /metrics."""

import atexit
import sys
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from prefixstore.common.log import log
from prefixstore.compat.interfaces import PromMetricsBase, StatsBase
from prefixstore.engine.optional import OptionalPart, optional
from prefixstore.engine.series import BUCKETS, COUNTERS, GAUGES, HISTOGRAMS, PREFIX, SERIES, ZEROS

_LOGGED = ("hits", "tokens_saved", "misses", "evictions", "split_hits", "learn_builds")


@dataclass
class Stats(StatsBase):
    data: dict[str, Any] = field(default_factory=dict)

    def aggregate(self, other: "Stats") -> "Stats":
        """A new object: the same data also goes to Prometheus. Timings go only there."""
        total: dict[str, Any] = {}
        for name, values in (*self.data.items(), *other.data.items()):
            if name in COUNTERS:
                counts = total.setdefault(name, {})
                counts |= {label: counts.get(label, 0) + n for label, n in values.items()}
            elif name in GAUGES:
                total[name] = values
        return Stats(total)

    def reduce(self) -> dict[str, int | float]:
        return {
            f"prefixstore {name}": sum(self.data[name].values())
            for name in _LOGGED
            if name in self.data
        }

    def reset(self) -> None:
        self.data.clear()

    def is_empty(self) -> bool:
        return not self.data


class PromMetrics(PromMetricsBase, OptionalPart):
    """An error in `observe` would end the API server's loop over the engine's outputs."""

    part = "metrics"

    def __init__(
        self,
        vllm_config: Any,
        metric_types: dict[Any, Any],
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> None:
        super().__init__(vllm_config, metric_types, labelnames, per_engine_labelvalues)
        self._metrics: dict[str, Any] = {}
        self._total: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for name, series in SERIES.items():
            kind = self._counter_cls if name in COUNTERS else self._gauge_cls
            extra = {} if name in COUNTERS else {"multiprocess_mode": "mostrecent"}
            self._metrics[name] = kind(
                name=PREFIX + name,
                documentation=series.help,
                labelnames=[*labelnames, *series.labels(series.label)],
                **extra,
            )
        for name, text in HISTOGRAMS.items():
            self._metrics[name] = self._histogram_cls(
                name=PREFIX + name,
                documentation=text,
                labelnames=labelnames,
                buckets=BUCKETS,
            )
        for engine in per_engine_labelvalues:
            self.observe(ZEROS, engine)
        # run-batch kills its engine's process, so the closing line has to come from this one.
        if "run-batch" in sys.argv:
            atexit.register(self._log_total)

    def _log_total(self) -> None:
        total = self._total
        if tokens := total["prompt_tokens"].total():
            saved, hits = total["prompt_tokens"]["prefixstore"], total["hits"].total()
            requests = hits + total["vllm_hits"].total() + total["misses"].total()
            log.info(
                f"prefixstore: saved {saved:,} of {tokens:,} prompt tokens ({saved / tokens:.0%}), "
                f"in {hits:,} of {requests:,} requests."
            )

    def switch_off(self, error: Exception) -> None:
        super().switch_off(error)
        with suppress(Exception):
            for engine in self.per_engine_labelvalues.values():
                self._metrics["disabled"].labels(*engine, self.part).set(1)

    @optional
    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        engine = self.per_engine_labelvalues[engine_idx]
        for name, values in transfer_stats_data.items():
            metric = self._metrics[name]
            if name in HISTOGRAMS:
                for seconds in values:
                    metric.labels(*engine).observe(seconds)
            elif name in GAUGES:
                for label, amount in values.items():
                    metric.labels(*engine, label).set(amount)
            else:
                self._total[name].update(values)
                for label, amount in values.items():
                    metric.labels(*engine, *SERIES[name].labels(label)).inc(amount)
