"""Getting states into memory on every worker before they are offered.

A failed load cannot be reported to vLLM, so a state is offered only once all workers have verified
it, and its slot is not reused until the step that copies it has been ordered.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from time import monotonic

from prefixstore.connector.log import log
from prefixstore.connector.messages import Handshake, Orders
from prefixstore.display import printable
from prefixstore.runtime.catalog import Catalog, Entry
from prefixstore.runtime.eligibility import ADVICE, Miss
from prefixstore.runtime.residency import TIERS, Residency, Slot
from prefixstore.transfer.loader import Loaded

# A state that failed to load is tried again after this long, or when the store changes.
RETRY_SECONDS = 60.0


@dataclass
class _Load:
    started: float
    awaited: int
    error: str = ""


class Supply:
    def __init__(self, handshakes: Sequence[Handshake], catalog: Catalog, timeout: float) -> None:
        self._ranks, self._timeout = len(handshakes), timeout
        self.residency = Residency({t: min(h.capacity[t] for h in handshakes) for t in TIERS})
        self.catalog = catalog
        self._loads: dict[str, _Load] = {}
        self._ordered: list[Slot] = []
        self._failed: dict[str, float] = {}
        self._reported: set[str] = set()
        self._claims: dict[str, tuple[str, float]] = {}
        self._claimed: Counter[str] = Counter()
        self._no_room: dict[int, bool] = {}
        for slot in set.intersection(*(set(h.resident) for h in handshakes)):
            if slot.end <= self.residency.capacity[slot.tier]:
                self.residency.reserve(slot)
                self.residency.finish_load(slot.state, ok=True)
        self.adopt(catalog)
        for failure in (each for h in handshakes for each in h.failed):
            self._fail(failure.state, failure.error)

    def adopt(self, catalog: Catalog) -> None:
        """Call only between steps, when nothing is promised."""
        self.catalog = catalog
        self._failed.clear()
        self._reported.intersection_update(catalog.entries)
        self.residency.retain(catalog.entries)
        self.residency.pinned = {entry.id for entry in catalog.entries.values() if entry.pin}

    def claim(self, request: str, candidates: list[Entry]) -> Entry | Miss | None:
        """The longest candidate that is in memory or cannot be waited for; None means wait."""
        reason = None
        for entry in candidates:
            why = None if self.residency.ready(entry.id) else self._obstacle(request, entry)
            if why is None:
                self._hold(request, entry.id)
                return entry if self.residency.ready(entry.id) else None
            reason = reason or why
        return reason

    def release(self, request: str) -> None:
        if (claim := self._claims.pop(request, None)) is not None:
            self._claimed[claim[0]] -= 1
            if not self._claimed[claim[0]]:
                del self._claimed[claim[0]]

    def source(self, entry: Entry, orders: Orders) -> Slot:
        """Where this step copies a claimed state from, after any promotion to the device."""
        slot = self.residency.ready(entry.id)
        assert slot is not None
        if slot.tier == "host" and (promoted := self.residency.promote(entry, self._claimed)):
            orders.promote.append((slot, promoted))
            return promoted
        return slot

    def take_loads(self) -> list[Slot]:
        ordered, self._ordered = self._ordered, []
        self._no_room.clear()
        return ordered

    def acknowledge(self, result: Loaded) -> None:
        load = self._loads[result.state]
        load.awaited -= 1
        load.error = load.error or result.error
        if not load.awaited:
            del self._loads[result.state]
            wanted = result.state in self.catalog.entries
            self.residency.finish_load(result.state, ok=wanted and not load.error)
            if load.error:
                self._fail(result.state, load.error)

    def _hold(self, request: str, state: str) -> None:
        """Keep a state from eviction until the request is scheduled or gone."""
        _, since = self._claims.get(request, ("", monotonic()))
        self.release(request)
        self._claims[request] = (state, since)
        self._claimed[state] += 1

    def _obstacle(self, request: str, entry: Entry) -> Miss | None:
        """Why not to wait for a state that is not in memory. None means that it is coming."""
        now = monotonic()
        if now < self._failed.get(entry.id, 0):
            return Miss.DAMAGED
        if (load := self._loads.get(entry.id)) is not None:
            return Miss.LOAD_TIMEOUT if now - load.started >= self._timeout else None
        if entry.size not in self._no_room:  # asked once a step, however long the queue
            if (slot := self.residency.admit(entry, self._claimed)) is not None:
                self._loads[entry.id] = _Load(now, self._ranks)
                self._ordered.append(slot)
                return None if self._timeout else Miss.LOAD_TIMEOUT
            self._no_room[entry.size] = self.residency.could_admit(entry)
        if not self._no_room[entry.size]:
            return Miss.OVER_BUDGET
        _, since = self._claims.get(request, ("", now))
        return Miss.LOAD_TIMEOUT if now - since >= self._timeout else None

    def _fail(self, state: str, error: str) -> None:
        self._failed[state] = monotonic() + RETRY_SECONDS
        if state in self.catalog.entries and state not in self._reported:
            self._reported.add(state)
            log.warning(
                "prefixstore: requests for %r will miss, as its state did not load: %s. %s",
                self.catalog.entries[state].name,
                printable(error).rstrip("."),
                ADVICE[Miss.DAMAGED],
            )
