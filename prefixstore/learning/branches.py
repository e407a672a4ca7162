"""Where requests part ways. The learner, `suggest` and the API's `prepare` all look here."""

from collections import OrderedDict
from collections.abc import Iterator

import msgspec

from prefixstore.learning.partings import PARTINGS_BYTES, Partings
from prefixstore.learning.usage import Usage

# About what Python needs for a node, its key, its children's table and its place in the order.
NODE_BYTES = 600


class Node(Usage):
    """Its usage is that of the requests that a state here would serve best."""

    __slots__ = ("children", "edge", "end", "ended", "parent", "partings", "ways")

    def __init__(self, parent: "Node | None", edge: bytes, end: int) -> None:
        super().__init__()
        self.parent, self.edge, self.end = parent, edge, end
        self.children: dict[bytes, Node] = {}
        self.ways = 0
        """In how many different ways requests have gone on from here. Each request that ends here
        counts as one. A conversation's next turn takes the place of its last, and adds none."""
        self.ended = False
        self.partings: Partings | None = None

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
        """It tells requests apart in steps of `unit` bytes. A conversation's next turn may leave
        the last one `stub` steps before its end, where the template's generation prompt was."""
        self._unit, self._max_bytes, self._stub = unit, max_bytes, stub * unit
        self._shortest_turn = max(2 * stub, 2) * unit
        self.root = Node(None, b"", 0)
        self.bytes = 0
        self._recent: OrderedDict[Node, None] = OrderedDict()

    def add(self, data: bytes, served: int = 0, now: int = 0, step: int = 0) -> Visit:
        """A request that already has `served` bytes gains nothing from a shorter state."""
        while self.bytes > self._max_bytes:
            self.forget()
        path = self.find(data)
        fork = path[-1]
        if (child := fork.children.get(data[fork.end : fork.end + self._unit])) is not None:
            path.append(fork := self._split(child, data))
        rest = data[fork.end :]
        is_next_turn = fork.ways == 1 and not fork.children and len(rest) > self._shortest_turn
        fork.ways += not is_next_turn
        if rest:
            path.append(self._attach(fork, rest))
        path[-1].ended = True
        for node in path[:0:-1]:
            self._recent.move_to_end(node)
            if node.end >= served:
                node.count(now, step)
        return Visit(path, fork, is_next_turn)

    def find(self, data: bytes) -> list[Node]:
        path, node = [self.root], self.root
        while (child := node.children.get(data[node.end : node.end + self._unit])) is not None:
            if not data.startswith(child.edge, node.end):
                break
            path.append(node := child)
        return path

    def attach_partings(self, node: Node, partings: Partings) -> None:
        node.partings = partings
        self.bytes += PARTINGS_BYTES

    def forget(self) -> None:
        """Remove the least recent node. No parent is less recent than its child."""
        node = next(iter(self._recent))
        parent = self._detach(node)
        # Or the strays that once left a busy path would lengthen its walk for good.
        if parent.edge and not parent.ended and len(parent.children) == 1:
            (child,) = parent.children.values()
            child.parent, child.edge = self._detach(parent), parent.edge + child.edge
            child.parent.children[child.edge[: self._unit]] = child
            self.bytes += len(parent.edge)

    def _attach(self, parent: Node, edge: bytes) -> Node:
        node = parent.children[edge[: self._unit]] = Node(parent, edge, parent.end + len(edge))
        node.ways = 1
        self._recent[node] = None
        self.bytes += NODE_BYTES + len(edge)
        return node

    def _split(self, child: Node, data: bytes) -> Node:
        assert child.parent is not None
        edge, at = child.edge, child.parent.end
        cut = _shared(edge, data, at, self._unit)
        rest = len(edge) - cut
        is_lone = child.ways == 1 and not child.children
        if is_lone and rest <= self._stub and len(data) - child.end > self._shortest_turn:
            child.edge, child.end = edge[:cut], at + cut  # the next turn of a conversation
            self.bytes -= rest
            return child
        self.bytes -= cut
        node = self._attach(child.parent, edge[:cut])
        node.inherit(child)
        child.parent, child.edge = node, edge[cut:]
        node.children[child.edge[: self._unit]] = child
        return node

    def _detach(self, node: Node) -> Node:
        assert node.parent is not None
        del self._recent[node], node.parent.children[node.edge[: self._unit]]
        self.bytes -= NODE_BYTES + len(node.edge) + (PARTINGS_BYTES if node.partings else 0)
        return node.parent


def _shared(edge: bytes, data: bytes, at: int, unit: int) -> int:
    """They share the first unit, and not the whole edge."""
    low, high = 1, len(edge) // unit - 1
    while low < high:
        middle = (low + high + 1) // 2
        if data.startswith(edge[low * unit : middle * unit], at + low * unit):
            low = middle
        else:
            high = middle - 1
    return low * unit
