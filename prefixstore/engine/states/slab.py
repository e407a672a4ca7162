"""The free ranges of one slab of memory."""

from bisect import bisect_left, insort
from collections.abc import Iterable

from prefixstore.protocol.orders import Slot, footprint


class Slab:
    def __init__(self, capacity: int) -> None:
        self.capacity, self.used = capacity, 0
        self._gaps = [(0, capacity)]

    def room(self, size: int, spare: Iterable[Slot] = ()) -> tuple[int, list[Slot]] | None:
        """Where `size` bytes fit, and which `spare` slots, taken in order, are in the way."""
        need = footprint(size)
        for start, end in self._gaps:
            if end - start >= need:
                return start, []
        if need > self.capacity:
            return None
        gaps, freed = list(self._gaps), []
        for slot in spare:
            freed.append(slot)
            start, end = _release(gaps, slot)
            if end - start >= need:
                return start, [s for s in freed if s.offset < start + need and s.end > start]
        return None

    def occupy(self, slot: Slot) -> None:
        start, end = self._gaps.pop(bisect_left(self._gaps, (slot.offset + 1, 0)) - 1)
        for gap in ((start, slot.offset), (slot.end, end)):
            if gap[0] < gap[1]:
                insort(self._gaps, gap)
        self.used += footprint(slot.size)

    def vacate(self, slot: Slot) -> None:
        _release(self._gaps, slot)
        self.used -= footprint(slot.size)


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
