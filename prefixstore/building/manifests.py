"""How a store differs from a manifest."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from prefixstore.prompts.prompt import Prompt
from prefixstore.store.bindings import Engine, current_binding
from prefixstore.store.records import Settings
from prefixstore.store.store import Store
from prefixstore.store.transaction import Transaction


@dataclass(frozen=True)
class Differences:
    settings: bool
    """Whether the model, vLLM arguments or budgets differ."""
    extra: list[str]
    """In the store and not in the manifest."""
    add: list[str] = field(default_factory=list)
    change: list[str] = field(default_factory=list)
    build: list[str] = field(default_factory=list)
    """Unchanged, but with no state on the engine of the last build."""


def compare(store: Store, wanted: Sequence[Prompt], settings: Settings) -> Differences:
    remembered = store.settings()
    extra = sorted(set(store.names()) - {prompt.name for prompt in wanted})
    found = Differences(settings.without_secrets() != remembered, extra)

    def sort(txn: Transaction, prompts: Sequence[Prompt]) -> None:
        for prompt in prompts:
            if (stored := txn.prompt(prompt.name)) != prompt:
                (found.add if stored is None else found.change).append(prompt.name)
            elif current_binding(txn, prompt, Engine.of_last_build(remembered)) is None:
                found.build.append(prompt.name)

    list(store.in_batches(wanted, sort))
    return found
