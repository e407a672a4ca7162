"""How a store differs from a manifest."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from prefixstore import arguments
from prefixstore.prompts.manifest import Manifest
from prefixstore.prompts.prompt import Prompt
from prefixstore.store.bindings import Engine, current_binding
from prefixstore.store.records import Settings
from prefixstore.store.store import Store
from prefixstore.store.transaction import Transaction


@dataclass(frozen=True)
class Differences:
    wanted: Settings
    settings: bool
    """Whether the model, vLLM arguments or budgets differ."""
    extra: list[str]
    """In the store and not in the manifest."""
    add: list[str] = field(default_factory=list)
    change: list[str] = field(default_factory=list)
    build: list[str] = field(default_factory=list)
    """Unchanged, but with no state on the engine of the last build."""


def compare(store: Store, manifest: Manifest, path: str) -> Differences:
    remembered, base = store.settings(), Path(path).absolute().parent
    wanted = replace(
        remembered,
        model=arguments.located(manifest.model, base),
        vllm_args=arguments.anchored(manifest.vllm_args, base),
        device_budget=manifest.device_budget,
        host_budget=manifest.host_budget,
    )
    extra = sorted(set(store.names()) - {prompt.name for prompt in manifest.prompts})
    found = Differences(wanted, wanted.without_secrets() != remembered, extra)

    def sort(txn: Transaction, prompts: Sequence[Prompt]) -> None:
        for prompt in prompts:
            if (stored := txn.prompt(prompt.name)) != prompt:
                (found.add if stored is None else found.change).append(prompt.name)
            elif current_binding(txn, prompt, Engine.of_last_build(remembered)) is None:
                found.build.append(prompt.name)

    list(store.in_batches(manifest.prompts, sort))
    return found
