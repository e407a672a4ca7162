"""Making a store hold a set of prompts: `apply`, from a command, the API or an admin route."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from prefixstore.client.building import service
from prefixstore.common.progress import SILENT, Progress
from prefixstore.prompts.manifest import Manifest, no_prompts_listed
from prefixstore.prompts.prompt import Prompt
from prefixstore.store.bindings import Engine, current_binding
from prefixstore.store.records import Settings
from prefixstore.store.store import Store
from prefixstore.store.summary import Registered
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


@dataclass(frozen=True)
class Changed:
    differences: Differences
    prompts: Sequence[Registered]


def apply(
    store: Store,
    prompts: Sequence[Prompt],
    source: Callable[[Settings], service.EngineSource | None],
    manifest: Manifest | None = None,
    *,
    prune: bool = False,
    dry_run: bool = False,
    force: bool = False,
    progress: Progress = SILENT,
) -> Changed:
    """`source` gives the engine for the new settings, which are the `manifest`'s if it has any."""
    settings = store.settings() if dry_run else service.prepare(store, prompts)
    if manifest is not None:
        settings = settings.following(manifest)
    found = _compare(store, prompts, settings)
    remove = found.extra if prune else []
    if remove and manifest is not None and not manifest.lists_prompts:
        raise no_prompts_listed(manifest.path)
    if dry_run:
        return Changed(found, [])
    engine = source(settings)
    return Changed(
        found, service.register(store, prompts, settings, engine, force, remove, progress)
    )


def _compare(store: Store, wanted: Sequence[Prompt], settings: Settings) -> Differences:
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
