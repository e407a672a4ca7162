"""Getting states into memory on every worker before they are offered.

A failed load cannot be reported to vLLM, so a state is offered only once all workers have verified
it, and its slot is not reused until the step that copies it has been ordered. Nothing is evicted
for a state until it has been fetched, so a disk that stalls or fails costs nothing in memory.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from prefixstore.common.display import printable
from prefixstore.common.log import log
from prefixstore.engine.counters import Counters
from prefixstore.engine.eligibility import ADVICE, Miss, Wait
from prefixstore.engine.states.catalog import Catalog, Entry
from prefixstore.engine.states.residency import Residency
from prefixstore.protocol.orders import TIERS, Fetch, Loaded, Orders, Outcome, Slot, Started

# A state that failed to load is tried again after this long, or when the store changes.
RETRY_SECONDS = 60.0
_CATCH_UP_SECONDS, _LONGEST_CATCH_UP_SECONDS = 0.1, 1.0
# One that another node's store lacks is looked for this often.
_PULL_SECONDS = 5.0
# Fetched states may take this share of the budgets besides, or one state's size if that is more.
BUFFER_SHARE = 1 / 16


@dataclass
class _Load:
    entry: Entry
    started: float
    into_slot: bool
    """False for a fetch."""
    results: list[Loaded] = field(default_factory=list)


class Loads:
    def __init__(
        self,
        workers: Sequence[Started],
        catalog: Catalog,
        timeout: float,
        counters: Counters,
        clock: Callable[[], float],
    ) -> None:
        self._ranks, self._catalog = len(workers), catalog
        self._timeout, self._clock = timeout, clock
        tiers = workers[0].capacity
        capacity = {tier: min(each.capacity[tier] for each in workers) for tier in tiers}
        self.residency = Residency(capacity, counters)
        self._running: dict[str, _Load] = {}
        self._fetched: dict[str, Entry] = {}
        self._buffers: dict[str, int] = {}
        self._orders = Orders()
        self._retry_at: dict[str, float] = {}
        self._superseded: dict[str, float] = {}
        """Since when a worker has not found each of these in its store."""
        self._failed: set[str] = set()
        """Those whose last load failed, and not just because the catalog was behind."""
        self._reported: set[str] = set()
        self._claims: dict[str, str] = {}
        self._claimed = self._claims.values()
        self._could_fit: dict[int, bool] = {}
        self._version = -1
        self.follow_catalog()
        for slot in set.intersection(*(set(w.resident) for w in workers)):
            if slot.end <= self.residency.capacity[slot.tier]:
                self.residency.reserve(slot)
                self.residency.finish_load(slot.revision, bool(catalog.entry(slot.revision)))
        for failure in (each for w in workers for each in w.failed):
            self._fail(failure)

    def follow_catalog(self) -> None:
        """Call only between steps, when nothing is promised."""
        if self._version != self._catalog.version:
            self._version = self._catalog.version
            self._retry_at.clear()
            self._superseded.clear()
            self._failed.clear()
            for revision in self._catalog.take_touched():
                if (entry := self._catalog.entry(revision)) is not None:
                    self.residency.pin(revision, entry.pin)
                else:
                    self.residency.drop(revision)
                    self._reported.discard(revision)

    def place_fetched(self) -> None:
        """Call only between steps, when the only claims are those of requests that wait."""
        for revision, entry in list(self._fetched.items()):
            wanted = self._catalog.entry(revision) is not None
            if wanted and (slot := self.residency.admit(entry, self._claimed)) is not None:
                del self._fetched[revision]
                self._start_load(entry, slot)
            elif not (wanted and self.residency.could_admit(entry)):
                del self._fetched[revision]
                self._discard(revision)

    def reserve(self, entry: Entry, evict: bool) -> Slot | None:
        """Room for a state that a step will write. Call only between steps."""
        self.follow_catalog()
        free = self.residency.take_free(entry, self._claimed)
        return free or (self.residency.admit(entry, self._claimed) if evict else None)

    def claim(
        self, request_id: str, candidates: Sequence[Entry], waiting_since: float | None
    ) -> Entry | Miss | Wait:
        """The longest candidate that is in memory or is worth waiting for. `waiting_since` is when
        the request first waited for a load, if it has."""
        reasons = []
        for entry in candidates:
            is_ready = self.residency.ready(entry.revision) is not None
            found = entry if is_ready else self._bring(entry, waiting_since)
            if not isinstance(found, Miss):
                self._claims[request_id] = entry.revision
                return found
            reasons.append(found)
        self.release(request_id)
        return reasons[0]

    def release(self, request_id: str) -> None:
        self._claims.pop(request_id, None)

    def source(self, slot: Slot) -> Slot:
        """Where this step copies a state from, after any promotion to the device."""
        if slot.tier == "device" or not self.residency.capacity["device"]:
            return slot
        if promoted := self.residency.promote(slot, set(self._claimed)):
            self._orders.promote.append((slot, promoted))
        return promoted or slot

    def take_orders(self) -> Orders:
        orders, self._orders = self._orders, Orders()
        self._could_fit.clear()
        return orders

    def acknowledge(self, result: Loaded) -> None:
        revision = result.revision
        load = self._running[revision]
        load.results.append(result)
        if len(load.results) < self._ranks:
            return
        del self._running[revision]
        failures = [each for each in load.results if each.outcome is not Outcome.DONE]
        keep = not failures and self._catalog.entry(revision) is not None
        if load.into_slot:
            self._buffers.pop(revision, None)
            self.residency.finish_load(revision, keep)
        elif keep:
            self._fetched[revision] = load.entry
        else:
            self._discard(revision)
        if failures:
            self._fail(failures[0])

    def _bring(self, entry: Entry, waiting_since: float | None) -> Miss | Wait:
        """Set about loading a state, and say whether this request should wait for it."""
        now, revision = self._clock(), entry.revision
        if revision not in self._running and revision not in self._fetched:
            if now >= self._retry_at.get(revision, now):
                if not self._fits(entry):
                    return Miss.OVER_BUDGET
                self._start(entry)
            elif revision in self._failed:
                return Miss.DAMAGED
        # A read that is overdue is a stalled disk, and all others are queued behind it.
        oldest = next(iter(self._running.values()), None)
        stalled = oldest is not None and now >= oldest.started + self._timeout
        from_disk = revision not in self._fetched and not self._is_being_placed(revision)
        deadline = (now if waiting_since is None else waiting_since) + self._timeout
        if now >= deadline or (stalled and from_disk):
            return Miss.LOAD_TIMEOUT
        self._orders.awaited = True
        return Wait.LOAD

    def _is_being_placed(self, revision: str) -> bool:
        load = self._running.get(revision)
        return load is not None and load.into_slot and revision in self._buffers

    def _fits(self, entry: Entry) -> bool:
        if entry.size not in self._could_fit:  # asked once a step, however long the queue
            self._could_fit[entry.size] = self.residency.could_admit(entry)
        return self._could_fit[entry.size]

    def _start(self, entry: Entry) -> None:
        allowed = BUFFER_SHARE * sum(self.residency.capacity[tier] for tier in TIERS)
        if (slot := self.residency.take_free(entry, self._claimed)) is not None:
            self._start_load(entry, slot)
        elif not self._buffers or sum(self._buffers.values()) + entry.size <= allowed:
            self._buffers[entry.revision] = entry.size
            self._running[entry.revision] = _Load(entry, self._clock(), into_slot=False)
            self._orders.fetch.append(Fetch(entry.revision, entry.size))

    def _start_load(self, entry: Entry, slot: Slot) -> None:
        self._running[entry.revision] = _Load(entry, self._clock(), into_slot=True)
        self._orders.load.append(slot)

    def _discard(self, revision: str) -> None:
        del self._buffers[revision]
        self._orders.discard.append(revision)

    def _fail(self, failure: Loaded) -> None:
        revision, now = failure.revision, self._clock()
        if failure.outcome is not Outcome.SUPERSEDED:
            self._superseded.pop(revision, None)
            cause = f"{printable(failure.error).rstrip('.')}. {ADVICE[Miss.DAMAGED]}"
            self._give_up(revision, RETRY_SECONDS, cause)
            return
        since = self._superseded.setdefault(revision, now)
        if now < since + _LONGEST_CATCH_UP_SECONDS:  # the catalog is about to say what replaced it
            self._retry_at[revision] = now + _CATCH_UP_SECONDS
            self._failed.discard(revision)
        else:
            cause = "a worker's store lacks it. On several nodes, pull it into each node's store."
            self._give_up(revision, _PULL_SECONDS, cause)

    def _give_up(self, revision: str, seconds: float, cause: str) -> None:
        self._retry_at[revision] = self._clock() + seconds
        self._failed.add(revision)
        if (entry := self._catalog.entry(revision)) is not None and revision not in self._reported:
            self._reported.add(revision)
            log.warning(
                "prefixstore: requests for %r will miss, as its state did not load: %s",
                entry.name,
                cause,
            )
