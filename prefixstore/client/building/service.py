"""Every build goes through here: the commands', the Python API's, and the keeper's."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Protocol

from msgspec.structs import replace

from prefixstore.client.building.batches import Batches
from prefixstore.client.building.planning import BuildError, BuildPlanner, Plan
from prefixstore.client.frontends.frontend import Frontend
from prefixstore.client.frontends.live_engine import LiveEngine
from prefixstore.common.display import count
from prefixstore.common.errors import PrefixStoreError
from prefixstore.common.progress import SILENT, Progress
from prefixstore.prompts.prompt import Prompt
from prefixstore.prompts.served import served_by
from prefixstore.protocol import suspects
from prefixstore.store.bindings import Engine, current_binding, lacks_stops
from prefixstore.store.garbage import SMALL_KEYS, collect_if_due, forget_secrets
from prefixstore.store.records import Binding, Settings
from prefixstore.store.repair import repair_if_in_the_way
from prefixstore.store.store import Store
from prefixstore.store.summary import Registered, summarise
from prefixstore.store.transaction import Transaction


class EngineSource(Protocol):
    def inputs(self) -> str:
        """A digest of all that the engine is started from, or nothing if that is unknown."""

    def connect(self) -> AbstractContextManager[LiveEngine[Frontend]]:
        """Called only if there may be something to build."""


@dataclass(frozen=True)
class OnRunningEngine:
    """An engine that is already running on the store."""

    engine: LiveEngine[Frontend]

    def inputs(self) -> str:
        return ""

    @contextmanager
    def connect(self) -> Iterator[LiveEngine[Frontend]]:
        yield self.engine


def prepare(store: Store, prompts: Sequence[Prompt]) -> Settings:
    """Make sure that these prompts can be stored, and return what the store remembers."""
    store.folder.require_writable()
    repair_if_in_the_way(store, [prompt.name for prompt in prompts])
    return store.settings()


def register(
    store: Store,
    prompts: Sequence[Prompt],
    settings: Settings,
    source: EngineSource | None,
    force: bool = False,
    remove: Sequence[str] = (),
    progress: Progress = SILENT,
) -> list[Registered]:
    """Add or replace prompts, and then `remove` others. Running servers have seen it on return.

    All are rendered and checked before any is committed. With no `source`, only their text is
    stored, and servers build their own states.
    """
    forget_secrets(store)
    if source is None or (not force and _need_no_engine(store, prompts, source.inputs())):
        with store.write() as txn:
            for prompt in prompts:
                txn.put_prompt(prompt)
            txn.put_settings(settings)
        served = {prompt.name: served_by(prompt) for prompt in prompts}
        infos = summarise(store, list(served))
        results = [Registered(info, False, serves=served[info.name]) for info in infos]
    else:
        with source.connect() as engine:
            results = _build(store, prompts, settings, source, engine, force, progress)
    if remove:
        store.remove(remove)
    store.await_servers()
    if any(each.built for each in results):
        collect_if_due(store)
    return results


def unserved(store: Store, planner: BuildPlanner, names: Sequence[str]) -> list[Prompt]:
    """Those of these stored prompts that the engine has something to build for."""
    is_served = _is_served(store, planner)
    return [p for p, binding in bound(store, names, planner.engine) if not is_served(p, binding)]


def rebuild(
    store: Store, planner: BuildPlanner, names: Sequence[str], progress: Progress
) -> list[BuildError]:
    """Build what these stored prompts lack. One failure stops no other."""
    return _build_each(store, planner, unserved(store, planner, names), progress, rebuild=True)


def adopt(
    store: Store, planner: BuildPlanner, prompts: Sequence[Prompt], progress: Progress
) -> list[BuildError]:
    """Add or replace prompts, each once its states are ready. Returns why the others were not."""
    is_served = _is_served(store, planner)
    stored = bound(store, [prompt.name for prompt in prompts], planner.engine)
    served = {prompt for prompt, binding in stored if is_served(prompt, binding)}
    return _build_each(store, planner, [p for p in prompts if p not in served], progress)


def remember_engine(store: Store, planner: BuildPlanner, model: str) -> None:
    """After an upgrade, `list` and `gc --old` should take this engine for the current one."""
    with store.write() as txn:
        old = txn.settings()
        new = _built_by(old, planner)
        # A key that the server may rely on is erased only by a command, which can say so.
        if new != old and old.model in ("", model) and old == old.without_secrets():
            txn.put_settings(replace(new, inputs=""))


def _build(
    store: Store,
    prompts: Sequence[Prompt],
    settings: Settings,
    source: EngineSource,
    engine: LiveEngine[Frontend],
    force: bool,
    progress: Progress,
) -> list[Registered]:
    planner = BuildPlanner(engine)
    if not planner.room and settings.host_budget is not None:
        planner.room = max(settings.host_budget, settings.device_budget or 0)
    plans = [planner.plan(each) for each in progress.over("Finding boundaries", prompts)]
    built_by = _built_by(settings, planner)
    inputs = source.inputs() or (settings.inputs if built_by == settings else "")
    results: list[Registered] = []
    progress.update("Building states", 0, len(plans))
    for result in Batches(store, engine, replace(built_by, inputs=inputs), force).build(plans):
        if isinstance(result, PrefixStoreError):
            raise result
        results.append(result)
        progress.update("Building states", len(results), len(plans))
    _add_stops(store, planner, progress)
    return results


def _add_stops(store: Store, planner: BuildPlanner, progress: Progress) -> None:
    """To the other prompts, where looking at them all is quick. `serve` does it in any store."""
    with store.read() as txn:
        names = txn.names() if txn.key_count() <= SMALL_KEYS else []
        bare = [b.name for name in names for b in txn.bindings(name) if not b.stops]
    old = [p for p, b in bound(store, sorted({*bare}), planner.engine) if b and lacks_stops(p, b)]
    if old:
        progress.note(f"Adding stops to {count(len(old), 'earlier prompt')}.")
    for error in _build_each(store, planner, old, SILENT, rebuild=True):
        progress.warn(f"Warning: {error}")


def _build_each(
    store: Store,
    planner: BuildPlanner,
    prompts: Sequence[Prompt],
    progress: Progress,
    rebuild: bool = False,
) -> list[BuildError]:
    errors: list[BuildError] = []

    def plans() -> Iterator[Plan]:
        for prompt in prompts:
            try:
                yield planner.plan(prompt)
            except BuildError as error:
                errors.append(error)

    for result in Batches(store, planner.live, rebuild=rebuild).build(plans()):
        if isinstance(result, BuildError):
            errors.append(result)
            continue
        name, tokens = result.prompt.name, count(result.prompt.tokens, "token")
        progress.note(f"built {name!r}, {tokens}.")
        for warning in result.warnings:
            progress.warn(f"{name!r}: {warning}")
    return errors


def _built_by(settings: Settings, planner: BuildPlanner) -> Settings:
    return replace(settings, fingerprint=planner.engine.fingerprint, renderer=planner.renderer)


def bound(
    store: Store, names: Sequence[str], engine: Engine
) -> Iterator[tuple[Prompt, Binding | None]]:
    def read(txn: Transaction, batch: Sequence[str]) -> list[tuple[Prompt, Binding | None]]:
        return [(prompt, current_binding(txn, prompt, engine)) for prompt in txn.prompts(batch)]

    return (each for batch in store.in_batches(names, read) for each in batch)


def _is_served(store: Store, planner: BuildPlanner) -> Callable[[Prompt, Binding | None], bool]:
    doubted = suspects.reported(store.folder)

    def is_served(prompt: Prompt, binding: Binding | None) -> bool:
        if binding is None or lacks_stops(prompt, binding):
            return False
        with store.read() as txn:
            if planner.lacks_grid_states(txn, binding):
                return False
        try:
            adapter = planner.adapter_digest(prompt.adapter)
        except PrefixStoreError:  # its build fails likewise, and says why
            return False
        damaged = map(store.damaged_chunks, doubted.intersection(binding.states))
        return binding.adapter == adapter and not any(damaged)

    return is_served


def _need_no_engine(store: Store, prompts: Sequence[Prompt], inputs: str) -> bool:
    remembered = store.settings()
    if not inputs or inputs != remembered.inputs:
        return False
    engine = Engine.of_last_build(remembered)

    def read(txn: Transaction, batch: Sequence[Prompt]) -> list[Binding | None]:
        found = ((prompt, current_binding(txn, prompt, engine)) for prompt in batch)
        return [b if b and not lacks_stops(prompt, b) else None for prompt, b in found]

    # A dated prefix may have changed overnight.
    return all(
        binding is not None
        and not binding.dated
        and not any(map(store.damaged_chunks, binding.states))
        for batch in store.in_batches(prompts, read)
        for binding in batch
    )
