"""The learned states and their slab: which of them gives way, and what more room would save.

Steps write and read the slab in order, so a dropped state's slot is free at once.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from prefixstore.learning.branches import Node, Tree, gain
from prefixstore.learning.recent import Scope
from prefixstore.runtime.catalog import Entry
from prefixstore.runtime.slab import Slab
from prefixstore.transfer.orders import Slot

# The advice to raise the budget is for this many times the present one, or one state.
_LARGER_BUDGET = 4
# A newcomer must be worth this many times what it displaces, so that near equals do not take turns.
_MARGIN = 1.5


class Stage(Enum):
    ORDERED = auto()
    QUEUED = auto()
    """Its build's request has reached the engine."""
    READY = auto()


@dataclass(eq=False)
class Learned:
    scope: Scope
    node: Node
    entry: Entry
    slot: Slot
    already: int
    """What its requests would have without it."""
    advanced: float
    """When it was ordered, or its build last ran."""
    priority: int
    salt: str
    """That of its build's ticket."""
    stage: Stage = Stage.ORDERED
    last_step: int | None = None
    """The last one in which its build ran."""
    is_unwanted: bool = False
    """It serves nobody, and goes as soon as no build can write its slot."""
    is_dropped: bool = False
    hits: int = 0
    tokens_saved: int = 0
    cost: int = 0
    start: str = ""

    @property
    def id(self) -> str:
        return self.entry.revision

    def starts_with(self, other: "Learned") -> bool:
        return self.scope == other.scope and self.entry.tokens.startswith(other.entry.tokens)


class LearnedStates:
    def __init__(
        self, tree: Tree, capacity: int, block: int, on_drop: Callable[[str], None]
    ) -> None:
        self._tree, self._block, self._on_drop = tree, block, on_drop
        self.slab = Slab(capacity)
        self.by_id: dict[str, Learned] = {}
        self.evictions = 0
        self.longest = 0
        """The length of the longest state that it has ever had."""
        self._least_worth, self._review_at = 0.0, 0
        self._crowded_out: OrderedDict[Node, int] = OrderedDict()
        """The size of each state that a larger budget would hold too, the least recent first."""
        self._crowded_out_bytes = 0
        self.larger_budget = _LARGER_BUDGET * capacity

    def add(self, state: Learned) -> None:
        self.slab.occupy(state.slot)
        self._tree.hold(state.node, state)
        self.by_id[state.id] = state
        self.longest = max(self.longest, state.entry.length)
        self._crowded_out_bytes -= self._crowded_out.pop(state.node, 0)

    def drop(self, state: Learned) -> None:
        del self.by_id[state.id]
        state.is_dropped = True
        self.slab.vacate(state.slot)
        self._tree.hold(state.node, None)
        self._least_worth = 0
        self._on_drop(state.id)

    def make_room(self, node: Node, size: int, saving: float) -> int | None:
        """The offset for a state that would save `saving` tokens for each request of the engine."""
        if (found := self.slab.room(size) or self._room_from_others(size, saving)) is None:
            self._crowd_out(node, size)
            return None
        offset, in_the_way = found
        for slot in in_the_way:
            self.drop(state := self.by_id[slot.revision])
            self._crowd_out(state.node, slot.size)
            self.evictions += 1
        return offset

    @property
    def is_crowded(self) -> bool:
        return bool(self._crowded_out)

    def wanted_room(self, node: Node) -> bool:
        """Whether a larger budget would hold a state here."""
        return node in self._crowded_out

    def _room_from_others(self, size: int, saving: float) -> tuple[int, list[Slot]] | None:
        bar = saving / size / _MARGIN
        if bar <= self._least_worth and self._tree.now < self._review_at:
            return None
        ready = [each for each in self.by_id.values() if each.stage is Stage.READY]
        worth = {each.slot: self._worth(each) for each in ready}
        self._least_worth = min(worth.values(), default=0)
        self._review_at = self._tree.now + len(ready) // 4  # so reviews cost little per request
        spare = sorted((slot for slot in worth if worth[slot] < bar), key=worth.__getitem__)
        return self.slab.room(size, spare)

    def _worth(self, state: Learned) -> float:
        saved = gain(state.entry.length, state.already, self._block)
        return self._tree.rate(state.node) * saved / state.entry.size

    def _crowd_out(self, node: Node, size: int) -> None:
        self._crowded_out_bytes += size - self._crowded_out.pop(node, 0)
        self._crowded_out[node] = size
        self.larger_budget = max(self.larger_budget, _LARGER_BUDGET * size)
        while self._crowded_out_bytes > self.larger_budget - self.slab.used:
            self._crowded_out_bytes -= self._crowded_out.popitem(last=False)[1]
