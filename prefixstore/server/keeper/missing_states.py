"""Building the states that one engine lacks for its store's prompts."""

import time
from collections import deque

from prefixstore.client.building import in_memory, service
from prefixstore.client.building.planning import BuildError, BuildPlanner
from prefixstore.client.frontends.frontend import Frontend
from prefixstore.client.frontends.live_engine import LiveEngine
from prefixstore.protocol import messages
from prefixstore.server.keeper.retries import Backoff, Complaints
from prefixstore.server.keeper.turns import PROMPTS_IN_A_TURN, turn_to_build
from prefixstore.store.repair import repair_if_in_the_way
from prefixstore.store.store import Store

# While nothing changes, prompts that failed are looked at again this often.
_REVIEW_SECONDS = 1.0
_RENDERER_SECONDS = 60.0


class MissingStates:
    def __init__(self, store: Store, engine: LiveEngine[Frontend], model: str) -> None:
        self._store, self._engine, self._model = store, engine, model
        self._renderer = ""
        self._queue: deque[str] = deque()
        self._seen_version: int | None = None
        self._review_at = 0.0
        self._attempts = Backoff()
        """Builds that succeed count too, so two servers cannot undo each other's without pause."""
        self._failed: set[str] = set()
        """The engine may not list them as unbuilt, if it has an incomplete state for them."""
        self._faults = Complaints(store.progress)
        self.has_work = True
        """False once each prompt has been built, or logged as failed."""

    def begin(self) -> None:
        """Look at every prompt once, for what the engine's own catalog does not show: missing
        stops, damage, and adapters that have changed."""
        store, planner = self._store, self._planner()
        if store.folder.writable():
            repair_if_in_the_way(store)
            self._queue = deque(p.name for p in service.unserved(store, planner, store.names()))
            service.remember_engine(store, planner, self._model)
        else:
            store.progress.note("the store is read-only, so builds stay in memory.")

    def build_some(self) -> bool:
        """False if there was nothing to build."""
        if not self._queue:
            self._queue = deque(self._due())
        names = [self._queue.popleft() for _ in range(min(len(self._queue), PROMPTS_IN_A_TURN))]
        self.has_work = bool(names)
        if not names:
            return False
        self._seen_version = None
        try:
            keys = self._keys(names)
            failed = {error.name: error for error in self._build(names)}
        except Exception:  # the fault is the store's or the server's, and no prompt's
            self._queue.extend(names)
            raise
        for key in keys:
            self._attempts.attempted(key)
        self._failed = self._failed.difference(names).union(failed)
        for name in names:
            if name in failed:
                self._faults.say(name, str(failed[name]))
            else:
                self._faults.clear(name)
        return True

    def _build(self, names: list[str]) -> list[BuildError]:
        store, planner = self._store, self._planner()
        if not store.folder.writable():
            return in_memory.build_prompts(store, planner, names, store.progress)
        with turn_to_build(store):
            return service.rebuild(store, planner, names, store.progress)

    def _due(self) -> list[str]:
        version = self._engine.status().catalog_version
        if version == self._seen_version and time.monotonic() < self._review_at:
            return []
        started = time.monotonic()
        unbuilt = self._failed.union(self._engine.ask(messages.ListUnbuilt(), list[str]))
        keys = self._keys(sorted(unbuilt))
        stored = {name for name, _ in keys}
        self._failed &= stored
        self._faults.keep_only(stored)
        due = [name for name, source in keys if self._attempts.is_due((name, source))]
        # However many prompts keep failing, looking at them takes a small share of the time.
        took = time.monotonic() - started
        self._seen_version, self._review_at = version, started + max(_REVIEW_SECONDS, 20 * took)
        return due

    def _keys(self, names: list[str]) -> list[tuple[str, str]]:
        """With each prompt's source, so that an edited one is tried at once."""
        batches = self._store.in_batches(names, lambda txn, some: [*map(txn.intact_prompt, some)])
        return [(p.name, p.source) for batch in batches for p in batch if p is not None]

    def _planner(self) -> BuildPlanner:
        """The engine is told of its renderer, which changes daily if the template has the date."""
        planner = BuildPlanner(self._engine)
        if planner.renderer != self._renderer:
            self._engine.ask(messages.SetRenderer(planner.renderer))
            deadline = time.monotonic() + _RENDERER_SECONDS
            while (
                self._engine.status().renderer != planner.renderer and time.monotonic() < deadline
            ):
                time.sleep(0.01)
            self._renderer = planner.renderer
        return planner
