"""Which states are in which memory tier, and where. Bookkeeping only: no bytes move here."""

import math
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Literal, NamedTuple

from prefixstore.runtime.catalog import Entry

Tier = Literal["device", "host"]
TIERS: tuple[Tier, ...] = ("device", "host")
ALIGNMENT = 256
# A use counts half as much after this many further uses of any state.
HALF_LIFE = 2000


class Slot(NamedTuple):
    tier: Tier
    offset: int
    size: int
    state: str

    @property
    def end(self) -> int:
        return self.offset + footprint(self.size)


def footprint(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class Residency:
    def __init__(self, capacity: dict[Tier, int]) -> None:
        self.capacity = capacity
        self.used: Counter[Tier] = Counter()
        self.evictions: Counter[Tier] = Counter()
        self.pinned: Collection[str] = ()
        self._slots: dict[Tier, dict[str, Slot]] = {tier: {} for tier in TIERS}
        self._gaps = {tier: [(0, capacity[tier])] for tier in TIERS}
        self._loading: dict[str, Slot] = {}
        self._scores: dict[str, float] = {}
        self._uses = 0

    def ready(self, state: str) -> Slot | None:
        """The fastest verified copy."""
        if state in self._loading:
            return None
        return self._slots["device"].get(state) or self._slots["host"].get(state)

    def use(self, state: str) -> None:
        """A score is the log of a state's decayed use count, so it weighs frequency and recency."""
        self._uses += 1
        now, old = self._uses / HALF_LIFE, self._score(state)
        self._scores[state] = max(now, old) + math.log2(1 + 2 ** -abs(now - old))

    def fill(self, entries: Iterable[Entry]) -> list[Slot]:
        """Reserve free space, the device's first, for as many entries as fit."""
        slots = []
        for entry in entries:
            for tier in TIERS:
                if (offset := _first_fit(self._gaps[tier], footprint(entry.size))) is not None:
                    slots.append(self.reserve(Slot(tier, offset, entry.size, entry.id)))
                    break
        return slots

    def admit(self, entry: Entry, busy: Collection[str]) -> Slot | None:
        """Reserve room for a load from disk, evicting states that are not `busy`."""
        for tier in reversed(TIERS):
            if (slot := self._make_room(tier, entry, busy, math.inf)) is not None:
                return self.reserve(slot)
        return None

    def could_admit(self, entry: Entry) -> bool:
        """Whether waiting can help: the entry fits somewhere between the pinned states."""
        for tier in TIERS:
            gaps = list(self._gaps[tier])
            for slot in self._slots[tier].values():
                if not self._held(slot):
                    _release(gaps, slot)
            if _first_fit(gaps, footprint(entry.size)) is not None:
                return True
        return False

    def promote(self, entry: Entry, busy: Collection[str]) -> Slot | None:
        """A device slot for a host state, if it displaces only states that are used less."""
        slot = self._make_room("device", entry, busy, self._score(entry.id))
        if slot is not None:
            self._occupy(slot)
        return slot

    def reserve(self, slot: Slot) -> Slot:
        self._occupy(slot)
        self._loading[slot.state] = slot
        return slot

    def finish_load(self, state: str, ok: bool) -> None:
        slot = self._loading.pop(state)
        if not ok:
            self._vacate(slot)

    def retain(self, states: Collection[str]) -> None:
        """Forget every other state. One that is loading keeps its slot until it has finished."""
        self._scores = {state: score for state, score in self._scores.items() if state in states}
        for tier in TIERS:
            for slot in list(self._slots[tier].values()):
                if slot.state not in states and slot.state not in self._loading:
                    self._vacate(slot)

    def _score(self, state: str) -> float:
        return self._scores.get(state, -math.inf)

    def _held(self, slot: Slot) -> bool:
        """A pinned state never loses its fastest copy."""
        fastest = slot.tier == "device" or slot.state not in self._slots["device"]
        return fastest and slot.state in self.pinned

    def _make_room(
        self, tier: Tier, entry: Entry, busy: Collection[str], below: float
    ) -> Slot | None:
        need = footprint(entry.size)
        if need > self.capacity[tier]:
            return None
        offset = _first_fit(self._gaps[tier], need)
        if offset is None:
            gaps, freed = list(self._gaps[tier]), []
            for state in sorted(self._slots[tier], key=self._score):
                slot = self._slots[tier][state]
                if self._score(state) >= below:
                    break
                if state in busy or state in self._loading or self._held(slot):
                    continue
                freed.append(slot)
                start, end = _release(gaps, slot)
                if end - start >= need:
                    offset = start
                    break
            if offset is None:
                return None
            for slot in freed:  # only those in the way
                if slot.offset < offset + need and slot.end > offset:
                    self._vacate(slot)
                    self.evictions[tier] += 1
        return Slot(tier, offset, entry.size, entry.id)

    def _occupy(self, slot: Slot) -> None:
        gaps = self._gaps[slot.tier]
        start, end = gaps.pop(bisect_left(gaps, (slot.offset + 1, 0)) - 1)
        for gap in ((start, slot.offset), (slot.end, end)):
            if gap[0] < gap[1]:
                insort(gaps, gap)
        self._slots[slot.tier][slot.state] = slot
        self.used[slot.tier] += footprint(slot.size)

    def _vacate(self, slot: Slot) -> None:
        del self._slots[slot.tier][slot.state]
        _release(self._gaps[slot.tier], slot)
        self.used[slot.tier] -= footprint(slot.size)


def _first_fit(gaps: list[tuple[int, int]], need: int) -> int | None:
    return next((start for start, end in gaps if end - start >= need), None)


def _release(gaps: list[tuple[int, int]], slot: Slot) -> tuple[int, int]:
    """Add a slot to sorted gaps, and return the gap that now holds it."""
    start, end = slot.offset, slot.end
    at = bisect_left(gaps, (start, end))
    if at < len(gaps) and gaps[at][0] == end:
        end = gaps.pop(at)[1]
    if at > 0 and gaps[at - 1][1] == start:
        at -= 1
        start = gaps.pop(at)[0]
    gaps.insert(at, (start, end))
    return start, end
