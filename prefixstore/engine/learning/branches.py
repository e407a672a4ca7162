"""Where requests part ways. The learner, `suggest` and the API's `prepare` all look here."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterator

import msgspec

from prefixstore.engine.learning.places import Places
from prefixstore.engine.learning.usage import Usage

# About what Python needs for a node, its key, its children's table and its place in the order.
NODE_BYTES = 600
PLACE_BYTES = 40


class Node(Usage):
    """Its usage is that of the requests that a state here would serve best."""

    __slots__ = ("children", "edge", "end", "ended", "parent", "places", "ways")

    def __init__(self, parent: "Node | None", edge: bytes, end: int, places: Places) -> None:
        super().__init__()
        self.parent, self.edge, self.end = parent, edge, end
        self.places = places
        """Where its edge may be split."""
        self.children: dict[bytes, Node] = {}
        self.ways = 0
        """In how many different ways requests have gone on from here. Each request that ends here
        counts as one. A conversation's next turn takes the place of its last, and adds none."""
        self.ended = False

    @property
    def start(self) -> int:
        return self.end - len(self.edge)

    @property
    def key(self) -> bytes:
        """Its parent knows it by its first piece."""
        return self.edge[: self.places.after(self.start) - self.start]

    @property
    def size(self) -> int:
        return NODE_BYTES + len(self.edge) + PLACE_BYTES * len(self.places.others)

    def lineage(self) -> Iterator["Node"]:
        node: Node | None = self
        while node is not None:
            yield node
            node = node.parent

    def data(self) -> bytes:
        return b"".join(reversed([node.edge for node in self.lineage()]))


class Visit(msgspec.Struct, frozen=True, gc=False):
    path: list[Node]
    fork: Node
    """Where the request left all earlier ones, or ended."""
    is_next_turn: bool


class Tree:
    """A radix tree of recent requests. It forgets the least recent first."""

    def __init__(self, unit: int, max_bytes: int, stub: int = 4) -> None:
        """It tells requests apart in steps of `unit` bytes, unless given more places. A
        conversation's next turn may leave the last one `stub` steps before its end, where the
        template's generation prompt was."""
        self._every_unit, self._max_bytes, self._stub = Places(unit), max_bytes, stub * unit
        self._shortest_turn = max(2 * stub, 2) * unit
        self.root = Node(None, b"", 0, self._every_unit)
        self.bytes = 0
        self._recent: OrderedDict[Node, None] = OrderedDict()

    def add(
        self,
        data: bytes,
        places: Places | None = None,
        cached_bytes: int = 0,
        now: int = 0,
        step: int = 0,
    ) -> Visit:
        """`data` ends at a place. A request that already has `cached_bytes` gains nothing from a
        shorter state."""
        while self.bytes > self._max_bytes:
            self.forget()
        places = places or self._every_unit
        path = self.find(data, places)
        fork = path[-1]
        if (child := fork.children.get(data[fork.end : places.after(fork.end)])) is not None:
            path.append(fork := self._split(child, data, places))
        rest = data[fork.end :]
        is_next_turn = fork.ways == 1 and not fork.children and len(rest) > self._shortest_turn
        fork.ways += not is_next_turn
        if rest:
            path.append(self._attach(fork, rest, places))
        path[-1].ended = True
        for node in path[:0:-1]:
            self._recent.move_to_end(node)
            if node.end >= cached_bytes:
                node.count(now, step)
        return Visit(path, fork, is_next_turn)

    def find(self, data: bytes, places: Places | None = None) -> list[Node]:
        places = places or self._every_unit
        path, node = [self.root], self.root
        while (child := node.children.get(data[node.end : places.after(node.end)])) is not None:
            if not (data.startswith(child.edge, node.end) and places.has(child.end)):
                break
            path.append(node := child)
        return path

    def forget(self) -> None:
        """Remove the least recent node. No parent is less recent than its child."""
        node = next(iter(self._recent))
        parent = self._detach(node)
        # Or the strays that once left a busy path would lengthen its walk for good.
        if parent.edge and not parent.ended and len(parent.children) == 1:
            (child,) = parent.children.values()
            places = Places(child.places.step, parent.places.others + child.places.others)
            self._move(child, self._detach(parent), parent.edge + child.edge, places)

    def _attach(self, parent: Node, edge: bytes, places: Places) -> Node:
        end = parent.end + len(edge)
        node = Node(parent, edge, end, places.between(parent.end, end))
        node.ways = 1
        parent.children[node.key], self._recent[node] = node, None
        self.bytes += node.size
        return node

    def _move(self, node: Node, parent: Node, edge: bytes, places: Places) -> None:
        """Give a node another parent, or another edge."""
        self.bytes -= node.size
        node.parent, node.edge, node.end = parent, edge, parent.end + len(edge)
        node.places = places.between(parent.end, node.end)
        parent.children[node.key] = node
        self.bytes += node.size

    def _split(self, child: Node, data: bytes, places: Places) -> Node:
        assert child.parent is not None
        cut = _last_shared_place(child, data, places) - child.start
        shared, rest = child.edge[:cut], child.edge[cut:]
        is_lone = child.ways == 1 and not child.children
        if is_lone and len(rest) <= self._stub and len(data) - child.end > self._shortest_turn:
            self._move(child, child.parent, shared, child.places)  # a conversation's next turn
            return child
        node = self._attach(child.parent, shared, child.places)
        node.inherit(child)
        self._move(child, node, rest, child.places)
        return node

    def _detach(self, node: Node) -> Node:
        assert node.parent is not None
        del self._recent[node], node.parent.children[node.key]
        self.bytes -= node.size
        return node.parent


def _last_shared_place(node: Node, data: bytes, places: Places) -> int:
    """The last one in the node's edge that both have, with the same tokens before it."""

    def differs_before(place: int) -> bool:
        return not data.startswith(node.edge[: place - node.start], node.start)

    step = places.step
    on_grid = range(node.start - node.start % step + step, node.end + 1, step)
    others = sorted({*node.places.others} & {*places.others})
    last = node.start
    for candidates in (on_grid, others):
        # Once they differ before one place, they differ before all later ones.
        first_differing = bisect_left(candidates, True, key=differs_before)
        if first_differing:
            last = max(last, candidates[first_differing - 1])
    return last
