"""Keeping an engine's catalog up with the store. No step reads the store or waits for this thread.

It is the commands that wait, until this has seen their change.
"""

import threading
from contextlib import suppress
from pathlib import Path
from time import monotonic

from prefixstore.common.display import count, format_size, printable
from prefixstore.common.errors import PrefixStoreError
from prefixstore.common.log import log
from prefixstore.engine.states.catalog import Catalog, Census, nearest_difference
from prefixstore.engine.states.listings import InMemory, Listing, Reader, Stored, Update
from prefixstore.protocol.device_tier import EXPLANATIONS, NoDeviceTier
from prefixstore.protocol.orders import TIERS, Tier
from prefixstore.store.bindings import Standing
from prefixstore.store.changes import Position
from prefixstore.store.records import Fingerprint
from prefixstore.store.store import Store

LOOK_SECONDS = 0.02
RETRY_SECONDS = 5.0
# A bulk registration gets one line in this time, and not one for each commit.
ANNOUNCE_SECONDS = 5.0
# A keeper that has just arrived has this long to build, before stale prompts are warned of.
SILENCE_SECONDS = 600.0
# And one that is expected has this long to arrive.
ARRIVAL_SECONDS = 60.0


class Watcher:
    def __init__(
        self,
        store: Store,
        fingerprint: Fingerprint,
        capacity: dict[Tier, int],
        expects_keeper: bool = False,
        why_no_device_tier: NoDeviceTier | None = None,
    ) -> None:
        self._store, self._fingerprint, self._capacity = store, fingerprint, capacity
        self._why_no_device_tier = why_no_device_tier
        self.catalog = Catalog()
        self._position = Position(store.folder)
        self.renderer: str | None = None
        """The one that the catalog has been read for."""
        self._told_renderer: str | None = None
        self._silent_until = 0.0
        self._in_memory: dict[str, InMemory] = {}
        self._reading = threading.Lock()
        self._reader = self._new_reader(None)
        self._files: object = None
        self._outside_changes = 0
        self._fault, self._retry_at = "", 0.0
        self._announced: object = None
        self._explained: frozenset[str] = frozenset()
        """The other engines whose difference from this one has been logged."""
        self._announce_at = 0.0
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="prefixstore-watch", daemon=True)
        self.look(is_building=expects_keeper)
        if expects_keeper and self.catalog.census.stale:
            self._silent_until = monotonic() + ARRIVAL_SECONDS

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        if self._thread.ident is None:
            self._position.leave()
        else:
            self._thread.join(1)  # longer only behind a stopped writer

    def set_renderer(self, renderer: str) -> None:
        self._silent_until = monotonic() + SILENCE_SECONDS
        self._told_renderer = renderer

    def end_silence(self) -> None:
        self._silent_until = 0.0

    def hold(self, name: str, source: str, renderer: str, states: dict[str, Stored]) -> None:
        """Serve these states too, which are in memory alone, while the prompt has this text."""
        with self._reading:
            if (held := self._in_memory.get(name)) is not None and held.source == source:
                states = held.states | states
            self._in_memory[name] = InMemory(source, renderer, states)
            # First without looking, so that they are let go like any others if it has changed.
            self.catalog.apply(Update({name: Listing(tuple(states), pin=True)}, dict(states)))
            with suppress(PrefixStoreError):
                for update in self._reader.updates([name]):
                    self.catalog.apply(update)

    def look(self, is_building: bool = False) -> None:
        """Catch up, if anything has changed. `is_building` says that a keeper is on its way."""
        files = [_signature(self._store.folder.generation), _signature(self._store.folder.data)]
        try:
            if files != self._files or (self._fault and monotonic() > self._retry_at):
                first, self._files = self._files is None, files
                self._catch_up(walk=first)
                self._fault = ""
            if self._told_renderer != self.renderer and not self._fault:
                self._read_for(self._told_renderer)
            self._announce(is_building)
        except Exception as fault:  # no fault of the store may stop the engine
            self._position.leave()
            if str(fault) != self._fault:
                log.warning(
                    "prefixstore: serving only what is in memory. %s", printable(str(fault))
                )
            self._fault, self._retry_at = str(fault) or "?", monotonic() + RETRY_SECONDS

    def _run(self) -> None:
        while not self._closed.wait(LOOK_SECONDS):
            with self._reading:
                self.look()
        self._position.leave()

    def _catch_up(self, walk: bool) -> None:
        self._store.folder.require()
        with self._store.read(walk):
            generation, change = self._position.look()
        outside_changes = self._store.stamp.outside_changes
        if change.everything or outside_changes != self._outside_changes:
            change.names |= {*self._store.names(), *self.catalog.listings()}
        for update in self._reader.updates(change.names, change.states):
            self.catalog.apply(update)
        if generation != self._position.generation:
            self.catalog.apply(Update())  # even a repaired chunk is worth trying its state again
        self._outside_changes = outside_changes
        self._position.reach(generation)

    def _read_for(self, renderer: str | None) -> None:
        self._reader = self._new_reader(renderer)
        listings = self.catalog.listings()
        names = [name for name, each in listings.items() if not _is_unaffected(each, renderer)]
        for update in self._reader.updates(names):
            self.catalog.apply(update)
        self.renderer, self._announce_at = renderer, 0.0

    def _new_reader(self, renderer: str | None) -> Reader:
        room = max(self._capacity[tier] for tier in TIERS)
        return Reader(self._store, self._fingerprint, renderer, self._in_memory, room)

    def _announce(self, is_building: bool) -> None:
        census = self.catalog.census
        news = (census.ready, census.stale, self.renderer, bool(census.stale) and is_building)
        if news == self._announced or monotonic() < max(self._announce_at, self._silent_until):
            return
        self._announced = news
        self._announce_at = monotonic() + ANNOUNCE_SECONDS
        line = printable(self._status(census, is_building), keep="")
        # A keeper warns by itself of what it cannot build.
        has_keeper = is_building or self.renderer is not None
        is_a_fault = census.too_large or (census.stale and not has_keeper)
        (log.warning if is_a_fault else log.info)("prefixstore: %s.", line)
        if census.pinned_bytes > sum(self._capacity.values()):
            log.warning(
                "prefixstore: pinned states need %s, more than the budgets. Raise host_budget.",
                format_size(census.pinned_bytes),
            )

    def _status(self, census: Census, is_building: bool) -> str:
        prompts = count(census.ready, "prompt")
        if self._reader.engine.renderer is None:
            line = f"{prompts} built for this engine, {census.stale} not; chat template unchecked"
        else:
            line = f"{prompts} ready, {census.stale} stale"
        line += f"; block size {self._fingerprint.block_size}; "
        line += ", ".join(f"{tier} budget {format_size(self._capacity[tier])}" for tier in TIERS)
        if self._why_no_device_tier is not None:
            line += f". There is no device tier, as {EXPLANATIONS[self._why_no_device_tier]}"
        if census.other_renderer:
            line += f". {census.other_renderer} had another tokenizer or chat template when built"
        if not census.other_engines <= self._explained:
            self._explained = census.other_engines
            with suppress(PrefixStoreError), self._store.read() as txn:
                others = [f for f in txn.fingerprints().values() if f.id in census.other_engines]
                difference = nearest_difference(self._fingerprint, others)
                line += f". Stale states were made for an engine that differs in {difference}"
        if census.too_large:
            line += f". {census.too_large} have a state that fits in no tier: raise host_budget"
        if census.stale > census.too_large:
            line += f". {self._remedy(is_building)}"
        return line

    def _remedy(self, is_building: bool) -> str:
        if is_building:
            return "They are being built"
        if self.renderer is not None:
            return "They are built next, unless a warning says why not"
        return "`prefixstore serve`, `attach` or `register` builds them"


def _is_unaffected(listing: Listing, renderer: str | None) -> bool:
    """A state that is for no stored prompt has no renderer, and must not be looked for."""
    return listing.standing is Standing.CURRENT and listing.renderer in ("", renderer)


def _signature(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_ctime_ns
    return None
