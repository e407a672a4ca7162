"""Which states are in which memory tier, and where. Bookkeeping only: no bytes move here.

A state is known by its revision. A learned state lies on the device or in the slab for learned
states. It gives way to any stored state, and displaces only learned ones that are worth less.
"""

import math
from collections.abc import Collection, Iterable, Iterator
from typing import Protocol

from prefixstore.engine.counters import Counters
from prefixstore.engine.states.catalog import Entry
from prefixstore.engine.states.slab import Slab
from prefixstore.protocol.orders import TIERS, Slot, Tier, footprint

# A use counts half as much after this many further uses of any state.
HALF_LIFE = 2000

_Rank = tuple[bool, float]
"""Whether a state is stored, and its score or worth. The lowest gives way first."""
_ABOVE_LEARNED: _Rank = (True, -math.inf)
_ABOVE_ALL: _Rank = (True, math.inf)


class LearnedStateOwner(Protocol):
    def worth(self, name: str, tier: Tier, /) -> float | None: ...

    def note_eviction(self, name: str, /) -> None: ...


class Residency:
    def __init__(self, capacity: dict[Tier, int], counters: Counters | None = None) -> None:
        self.capacity = capacity = {"learned": 0, **capacity}
        self._counters = counters or Counters()
        self.version = 0
        """It grows whenever a slot is taken or freed."""
        self._pinned: set[str] = set()
        self._learned: dict[str, LearnedStateOwner] = {}
        self._slots: dict[Tier, dict[str, Slot]] = {tier: {} for tier in capacity}
        self.slabs = {tier: Slab(size) for tier, size in capacity.items()}
        self._loading: dict[str, Slot] = {}
        self._scores: dict[str, float] = {}
        self._uses = 0

    def ready(self, state: str) -> Slot | None:
        """The fastest verified copy."""
        if state in self._loading:
            return None
        slots = self._slots
        return slots["device"].get(state) or slots["host"].get(state) or slots["learned"].get(state)

    def use(self, state: str, times: int = 1) -> None:
        """A score is the log of a state's decayed use count, so it weighs frequency and recency."""
        self._uses += times
        new, old = self._uses / HALF_LIFE + math.log2(times), self._score(state)
        self._scores[state] = max(new, old) + math.log2(1 + 2 ** -abs(new - old))

    def pin(self, state: str, pinned: bool) -> None:
        (self._pinned.add if pinned else self._pinned.discard)(state)

    def fill(self, entries: Iterable[Entry]) -> list[Slot]:
        """Reserve free space, the device's first, for as many entries as fit."""
        return [slot for entry in entries if (slot := self.take_free(entry, (), TIERS)) is not None]

    def take_free(
        self, entry: Entry, busy: Collection[str], tiers: Iterable[Tier] = TIERS[::-1]
    ) -> Slot | None:
        """Reserve room for a load, if that evicts no stored state."""
        for tier in tiers:
            if (offset := self._make_room(tier, entry.size, busy, _ABOVE_LEARNED)) is not None:
                return self.reserve(Slot(tier, offset, entry.size, entry.revision))
        return None

    def admit(self, entry: Entry, busy: Collection[str]) -> Slot | None:
        """Reserve room for a load, evicting states that are not `busy`."""
        if (free := self.take_free(entry, busy)) is not None:
            return free
        for tier in reversed(TIERS):
            if (offset := self._make_room(tier, entry.size, busy, _ABOVE_ALL)) is not None:
                return self.reserve(Slot(tier, offset, entry.size, entry.revision))
        return None

    def could_admit(self, entry: Entry) -> bool:
        """Whether waiting can help: the entry fits somewhere between the pinned states."""
        for tier in TIERS:
            if not self._pinned and footprint(entry.size) <= self.capacity[tier]:
                return True
            spare = (slot for slot in self._slots[tier].values() if not self._held(slot))
            if self.slabs[tier].room(entry.size, spare) is not None:
                return True
        return False

    def promote(self, source: Slot, busy: Collection[str]) -> Slot | None:
        """A device slot for a state in host memory, if it displaces only those that rank lower."""
        offset = self._make_room("device", source.size, busy, self._rank(source.revision, "device"))
        if offset is None:
            return None
        self._occupy(slot := source._replace(tier="device", offset=offset))
        return slot

    def room_for_learned(self, slot: Slot, worth: float) -> tuple[Slot, list[Slot]] | None:
        """The slot at an offset where it fits, and the learned states that are in the way there."""
        found = self._room(slot.tier, slot.size, (), (False, worth))
        return found and (slot._replace(offset=found[0]), found[1])

    def add_learned(self, slot: Slot, in_the_way: list[Slot], owner: LearnedStateOwner) -> None:
        self._evict(in_the_way)
        self._learned[slot.revision] = owner
        self._occupy(slot)

    def reserve(self, slot: Slot) -> Slot:
        self._occupy(slot)
        self._loading[slot.revision] = slot
        return slot

    def finish_load(self, state: str, ok: bool) -> None:
        slot = self._loading.pop(state)
        if not ok:
            self._vacate(slot)

    def drop(self, state: str) -> None:
        """Forget a state. One that is loading keeps its slot until it has finished."""
        self._scores.pop(state, None)
        self._pinned.discard(state)
        self._learned.pop(state, None)
        for slots in self._slots.values():
            if state in slots and state not in self._loading:
                self._vacate(slots[state])

    def _score(self, state: str) -> float:
        return self._scores.get(state, -math.inf)

    def _rank(self, state: str, tier: Tier) -> _Rank:
        if state not in self._learned:
            return True, self._score(state)
        has_other_copy = tier == "device" and state in self._slots["learned"]
        owner = self._learned[state]
        worth_without = owner.worth(state, "learned") if has_other_copy else 0
        return False, (owner.worth(state, tier) or 0) - (worth_without or 0)

    def _held(self, slot: Slot) -> bool:
        """A pinned state never loses its fastest copy."""
        fastest = slot.tier == "device" or slot.revision not in self._slots["device"]
        return fastest and slot.revision in self._pinned

    def _make_room(self, tier: Tier, size: int, busy: Collection[str], below: _Rank) -> int | None:
        if (found := self._room(tier, size, busy, below)) is None:
            return None
        self._evict(found[1])
        return found[0]

    def _room(
        self, tier: Tier, size: int, busy: Collection[str], below: _Rank
    ) -> tuple[int, list[Slot]] | None:
        def spare() -> Iterator[Slot]:
            only_learned = below <= _ABOVE_LEARNED
            states = (
                self._slots[tier].keys() & self._learned.keys()
                if only_learned
                else self._slots[tier]
            )
            for rank, state in sorted((self._rank(each, tier), each) for each in states):
                if rank >= below:
                    return
                slot = self._slots[tier][state]
                if not (state in busy or state in self._loading or self._held(slot)):
                    yield slot

        return self.slabs[tier].room(size, spare())

    def _evict(self, slots: list[Slot]) -> None:
        for slot in slots:
            self._vacate(slot)
            self._counters.add("evictions", slot.tier, 1)
            if slot.revision in self._learned and self.ready(slot.revision) is None:
                self._learned[slot.revision].note_eviction(slot.revision)

    def _occupy(self, slot: Slot) -> None:
        self.version += 1
        self.slabs[slot.tier].occupy(slot)
        self._slots[slot.tier][slot.revision] = slot

    def _vacate(self, slot: Slot) -> None:
        self.version += 1
        del self._slots[slot.tier][slot.revision]
        self.slabs[slot.tier].vacate(slot)
