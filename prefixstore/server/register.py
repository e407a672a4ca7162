"""`register` and `apply`: putting prompts in the store, loading the model only if needed."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from prefixstore import arguments
from prefixstore.build.builder import Builder
from prefixstore.progress import Progress
from prefixstore.prompts.manifest import Manifest
from prefixstore.prompts.prompt import Prompt
from prefixstore.server.models import inputs_digest
from prefixstore.server.target import Target, own_builder, running_server
from prefixstore.store.records import Binding, Settings
from prefixstore.store.store import Store
from prefixstore.store.summary import Registered, summarise
from prefixstore.store.transaction import Transaction
from prefixstore.versions import installed_vllm


@dataclass(frozen=True)
class Changes:
    """How a store differs from a manifest, as lists of prompt names."""

    add: list[str]
    change: list[str]
    build: list[str]
    """Unchanged, but with no state on the engine of the last build."""
    extra: list[str]
    """In the store and not in the manifest."""
    settings: bool
    """Whether the model, vLLM arguments or budgets differ."""


def register(
    store: Store, prompts: Sequence[Prompt], wanted: Settings, target: Target, progress: Progress
) -> list[Registered]:
    remembered = store.settings()
    kept = arguments.without_secrets(wanted)
    same = (kept.model, kept.vllm_args) == (remembered.model, remembered.vllm_args)
    if (server := running_server(store, target, same or not remembered.model)) is not None:
        store.folder.require()
        return Builder(store, server, progress).register(prompts, kept)

    version = installed_vllm()
    if remembered.inputs and remembered.inputs == inputs_digest(kept, version):
        with store.read() as txn:
            nothing_to_build = all(_is_built(txn, prompt, deep=True) for prompt in prompts)
        if nothing_to_build:
            with store.write() as txn:
                for prompt in prompts:
                    txn.put_prompt(prompt)
                txn.put_settings(kept)
                return [Registered(info, False) for info in summarise(txn, list(prompts))]
    with own_builder(store, wanted, progress) as builder:
        return builder.register(prompts, kept, inputs_digest(kept, version))


def manifest_settings(manifest: Manifest, path: str, remembered: Settings) -> Settings:
    base = Path(path).absolute().parent
    return replace(
        remembered,
        model=arguments.located(manifest.model, base),
        vllm_args=arguments.anchored(manifest.vllm_args, base),
        device_budget=manifest.device_budget,
        host_budget=manifest.host_budget,
    )


def compare(store: Store, prompts: Sequence[Prompt], wanted: Settings) -> Changes:
    with store.read() as txn:
        stored = {prompt.name: prompt for prompt in txn.prompts()}
        same = [prompt for prompt in prompts if stored.get(prompt.name) == prompt]
        return Changes(
            add=[p.name for p in prompts if p.name not in stored],
            change=[p.name for p in prompts if stored.get(p.name, p) != p],
            build=[p.name for p in same if not _is_built(txn, p, deep=False)],
            extra=sorted(stored.keys() - {prompt.name for prompt in prompts}),
            settings=arguments.without_secrets(wanted) != txn.settings(),
        )


def _is_built(txn: Transaction, prompt: Prompt, deep: bool) -> bool:
    settings = txn.settings()

    def current(binding: Binding) -> bool:
        engine = f"{settings.fingerprint}/{settings.renderer}"
        # `deep` is for skipping a build, and a dated prefix may have changed overnight.
        fresh = not (deep and binding.dated)
        return fresh and (binding.engine, binding.source) == (engine, prompt.source)

    return any(
        current(binding) and all(txn.is_whole(each, deep) for each in binding.states)
        for binding in txn.bindings(prompt.name)
    )
