"""Our metrics in Prometheus's form, where vLLM does not carry them from the engine."""

import itertools
import time
from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from prefixstore.engine.series import BUCKETS, COUNTERS, HISTOGRAMS, PREFIX, SERIES
from prefixstore.protocol.messages import FollowFigures, Identity, Metrics

_ENGINE_LABELS = ["model_name", "engine"]


class FollowMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        def gauge(name: str, text: str) -> Gauge:
            name = f"{PREFIX}follow_{name}"
            return Gauge(name, text, registry=registry, multiprocess_mode="mostrecent")

        self._version = gauge("version", "The version of the source that is in use.")
        self._age = gauge("age_seconds", "Time since that version was published.")
        self._up = gauge("up", "1 if the store held all of the source at the last look.")
        self._failures = Counter(
            f"{PREFIX}follow_failures", "Looks that ended in a failure.", registry=registry
        )
        self._counted = 0

    def show(self, figures: FollowFigures) -> None:
        self._version.set(figures.version)
        self._up.set(figures.is_up)
        self._failures.inc(max(0, figures.failures - self._counted))
        self._counted = figures.failures
        if figures.created:
            self._age.set(max(0, time.time() - figures.created))


class EngineMetrics(Collector):
    """With the names and labels that they have on the Python front end's /metrics."""

    def __init__(self, engines: Sequence[tuple[Identity, Metrics]]) -> None:
        self._engines = [
            ([identity.served_name, str(identity.ranks.overall if identity.ranks else 0)], metrics)
            for identity, metrics in engines
        ]

    def collect(self) -> Iterator[Metric]:
        for name, series in SERIES.items():
            kind = CounterMetricFamily if name in COUNTERS else GaugeMetricFamily
            names = [*_ENGINE_LABELS, *series.labels(series.label)]
            family = kind(PREFIX + name, series.help, labels=names)
            for engine, metrics in self._engines:
                for label, amount in metrics.amounts.get(name, {}).items():
                    family.add_metric([*engine, *series.labels(label)], amount)
            yield family
        bounds = [*map(str, BUCKETS), "+Inf"]
        for name, text in HISTOGRAMS.items():
            histogram = HistogramMetricFamily(PREFIX + name, text, labels=_ENGINE_LABELS)
            for engine, metrics in self._engines:
                figures = metrics.histograms[name]
                buckets = list(zip(bounds, itertools.accumulate(figures.counts), strict=True))
                histogram.add_metric(engine, buckets, figures.total)
            yield histogram
