"""The engine's counters: their totals, and their increases since vLLM last took them."""

from prefixstore.engine.series import COUNTERS, MAX_PROMPT_LABELS, OTHER_PROMPTS, ZEROS, Amounts


class Counters:
    def __init__(self) -> None:
        self._totals: Amounts = {name: {} for name in COUNTERS}
        self._increases: Amounts = {}
        for name, labels in ZEROS.items():
            for label in labels:
                self.start_at_zero(name, label)

    def add(self, name: str, label: str, amount: int) -> None:
        if amount:
            totals, increases = self._totals[name], self._increases.setdefault(name, {})
            totals[label] = totals.get(label, 0) + amount
            increases[label] = increases.get(label, 0) + amount

    def start_at_zero(self, name: str, label: str) -> None:
        """So that Prometheus's rate() sees the first increase."""
        self._increases.setdefault(name, {}).setdefault(label, 0)

    def prompt_label(self, name: str, prompt: str) -> str:
        """The label under which this counter counts a prompt."""
        in_use = self._totals[name]
        return prompt if prompt in in_use or len(in_use) < MAX_PROMPT_LABELS else OTHER_PROMPTS

    def totals(self) -> Amounts:
        """Any thread may ask."""
        return {name: ZEROS.get(name, {}) | each.copy() for name, each in self._totals.items()}

    def take_increases(self) -> Amounts:
        increases, self._increases = self._increases, {}
        return increases
