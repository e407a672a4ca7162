"""The connector's statistics, and their Prometheus form on vLLM's own /metrics."""

from dataclasses import dataclass, field
from typing import Any

from prefixstore.compat.interfaces import PromMetricsBase, StatsBase
from prefixstore.runtime.eligibility import Miss
from prefixstore.transfer.orders import TIERS

# Prompts beyond this many share one label, so that a large store cannot swamp Prometheus.
MAX_PROMPT_LABELS = 100
OTHER_PROMPTS = "(other)"

# name: (label, help)
COUNTERS = {
    "hits": ("prompt", "Requests that started with a usable stored prefix."),
    "tokens_saved": ("prompt", "Prompt tokens supplied by the store, beyond vLLM's own cache."),
    "misses": ("reason", "Requests that used no stored state."),
    "evictions": ("tier", "States dropped from a tier to make room."),
    "split_hits": ("prompt", "Hits whose new tokens cross a block's end, and so take two passes."),
    "learn_builds": ("outcome", "Builds of learned prefixes."),
    "learn_build_tokens": ("tier", "Prompt tokens that those builds computed."),
}
GAUGES = {
    "disabled": ("reason", "1 while an untested vLLM gives no hits for this reason."),
    "bytes": ("tier", "Bytes of this engine's states in a tier, on each worker."),
    "prompts": (
        "status",
        "Registered prompts with (ready) and without (stale) a state, and learned ones.",
    ),
}
HISTOGRAMS = {
    "load_seconds": "Time for a worker to read and verify one state from disk.",
    "inject_seconds": "Host time to run one step's copies. On CUDA, the time to launch them.",
}
_BUCKETS = [digit * 10.0**power for power in range(-5, 1) for digit in (1, 3)]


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
            for name in COUNTERS
            if name in self.data
        }

    def reset(self) -> None:
        self.data.clear()

    def is_empty(self) -> bool:
        return not self.data


class PromMetrics(PromMetricsBase):
    def __init__(
        self,
        vllm_config: Any,
        metric_types: dict[Any, Any],
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> None:
        super().__init__(vllm_config, metric_types, labelnames, per_engine_labelvalues)
        self._prompts: set[str] = set()
        self._metrics: dict[str, Any] = {}
        for name, (label, text) in (COUNTERS | GAUGES).items():
            kind = self._counter_cls if name in COUNTERS else self._gauge_cls
            extra = {} if name in COUNTERS else {"multiprocess_mode": "mostrecent"}
            self._metrics[name] = kind(
                name=f"vllm:prefixstore_{name}",
                documentation=text,
                labelnames=[*labelnames, label],
                **extra,
            )
        for name, text in HISTOGRAMS.items():
            self._metrics[name] = self._histogram_cls(
                name=f"vllm:prefixstore_{name}",
                documentation=text,
                labelnames=labelnames,
                buckets=_BUCKETS,
            )
        zeros = {
            "misses": {reason.value: 0 for reason in Miss},
            "evictions": dict.fromkeys(TIERS, 0),
            "learn_builds": {"built": 0, "failed": 0},
            "learn_build_tokens": {"learned": 0},
        }
        for engine in per_engine_labelvalues:  # so that rate() sees each first increase
            self.observe(zeros, engine)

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
                for label, amount in values.items():
                    shown = self._bounded(label) if COUNTERS[name][0] == "prompt" else label
                    metric.labels(*engine, shown).inc(amount)

    def _bounded(self, prompt: str) -> str:
        if len(self._prompts) < MAX_PROMPT_LABELS:
            self._prompts.add(prompt)
        return prompt if prompt in self._prompts else OTHER_PROMPTS
