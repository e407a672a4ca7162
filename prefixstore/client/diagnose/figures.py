"""One engine's metrics, from its socket or from a Prometheus page."""

from collections import defaultdict
from collections.abc import Sequence

from prefixstore.common.errors import UsageError
from prefixstore.engine.metrics.counter_history import MOST_MINUTES
from prefixstore.engine.series import PREFIX, SERIES, Amounts
from prefixstore.protocol.channel import Address
from prefixstore.protocol.messages import GetMetrics, Metrics


class Figures:
    def __init__(self, amounts: Amounts) -> None:
        self._amounts = amounts

    def by_label(self, name: str) -> dict[str, int]:
        return self._amounts.get(name, {})

    def of(self, name: str, label: str | None = None) -> int:
        """With no label, the sum of all."""
        by_label = self.by_label(name)
        return sum(by_label.values()) if label is None else by_label.get(label, 0)

    @property
    def requests(self) -> int:
        return self.of("hits") + self.of("vllm_hits") + self.of("misses")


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
