"""Where requests part ways, and what a state there is worth.

The learner, `suggest` and the API's `prepare` all choose their prefixes with this.
"""

import math
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

# About what Python needs for a node, its key, its children's table and its place in the order.
NODE_BYTES = 600
# A template's generation prompt has up to this many tokens that the next turn does not repeat.
_STUB_UNITS = 4
# Two requests in a row do not show that every request will be like them.
_LEAST_AGE = 8
# In requests that were expected and have not come. More would overflow, and change nothing.
_LONG_OVERDUE = 50


class Node:
    __slots__ = (
        "below",
        "born",
        "children",
        "edge",
        "end",
        "ended",
        "held",
        "key",
        "parent",
        "seen",
        "weight",
    )

    def __init__(
        self, parent: "Node | None", key: Hashable, edge: bytes, end: int, born: int = 0
    ) -> None:
        self.parent, self.key, self.edge, self.end = parent, key, edge, end
        self.born = born
        """When the first request came this far."""
        self.children: dict[Hashable, Node] = {}
        self.weight, self.seen = 0.0, 0
        """The requests that a state here served, or would have served best, as of `seen`."""
        self.held: Any = None
        self.below = 0
        """How many states are held here or deeper."""
        self.ended = False
        """A whole request ended here, so what is deeper may be one conversation."""

    def lineage(self) -> Iterator["Node"]:
        node: Node | None = self
        while node is not None:
            yield node
            node = node.parent

    def data(self) -> bytes:
        return b"".join(reversed([node.edge for node in self.lineage()]))


class Tree:
    """A radix tree of recent requests, for each scope. It forgets the least recent first."""

    def __init__(self, unit: int, max_bytes: int, half_life: float = math.inf) -> None:
        """`unit` is the bytes in a token. A weight halves in `half_life` requests."""
        self._unit, self._max_bytes, self._half_life = unit, max_bytes, half_life
        self.root = Node(None, None, b"", 0)
        self.bytes = self.now = 0
        self._recent: OrderedDict[Node, None] = OrderedDict()

    def add(self, scope: Hashable, data: bytes) -> list[Node]:
        """The request's path. Call `count` with it next."""
        while self.bytes > self._max_bytes and self._forget():
            pass
        self.now += 1
        node = self.root.children.get(scope) or self._attach(self.root, scope, b"")
        path, at, unit = [node], 0, self._unit
        while at < len(data):
            child = node.children.get(key := data[at : at + unit])
            if child is None:
                child = self._attach(node, key, data[at:])
            elif not data.startswith(child.edge, at):
                child = self._split(child, data, at)
            path.append(node := child)
            at = node.end
        node.ended = True
        for node in reversed(path):
            self._recent.move_to_end(node)
        return path

    def find(self, scope: Hashable, data: bytes) -> list[Node]:
        path, node, at = [], self.root.children.get(scope), 0
        while node is not None and data.startswith(node.edge, at):
            path.append(node)
            at = node.end
            node = node.children.get(data[at : at + self._unit])
        return path

    def count(self, path: Sequence[Node], served: int = 0) -> None:
        """A request that already has `served` bytes gains nothing from a shorter state."""
        for node in reversed(path):
            if node.end < served:
                break
            node.weight, node.seen = self.weight(node) + 1, self.now

    def weight(self, node: Node) -> float:
        return node.weight * math.exp2((node.seen - self.now) / self._half_life)

    def rate(self, node: Node) -> float:
        """The share of the next requests that can be expected to come to this node.

        That is their share between its first and its last request, times the chance that they have
        not stopped coming. A silence counts for more after few requests than after many.
        """
        if node.weight <= 0:
            return 0
        first_counts = math.exp2(-max(node.seen - node.born, _LEAST_AGE) / self._half_life)
        requests_seen = self._half_life / math.log(2) * (1 - first_counts)
        share = max(node.weight - first_counts, 0) / requests_seen
        overdue = min(share * (self.now - node.seen), _LONG_OVERDUE)
        return share / (1 + math.expm1(overdue) / node.weight)

    def hold(self, node: Node, state: object) -> None:
        """From now on, its requests count for no shorter prefix. None lets go again."""
        sign, moved, passing = -1 if state is None else 1, self.weight(node), True
        node.held = state
        for each in node.lineage():
            each.below += sign
            if passing and each is not node:
                each.weight, each.seen = max(0, self.weight(each) - sign * moved), self.now
                passing = each.held is None

    def prune(self, top: Node) -> None:
        """Forget the requests that came this far, but for the way to any state that is held."""
        nodes = [top]
        for node in nodes:
            nodes += node.children.values()
        for node in reversed(nodes):
            node.weight = 0
            if not node.below:
                self._detach(node)

    def _attach(self, parent: Node, key: Hashable, edge: bytes) -> Node:
        node = parent.children[key] = Node(parent, key, edge, parent.end + len(edge), self.now)
        self._recent[node] = None
        self.bytes += _cost(node)
        return node

    def _split(self, child: Node, data: bytes, at: int) -> Node:
        edge, unit, parent = child.edge, self._unit, child.parent
        assert parent is not None
        cut = _shared(edge, data, at, unit)
        rest, stub = len(edge) - cut, _STUB_UNITS * unit
        if (
            not (child.children or child.below)
            and rest <= stub < len(data) - at - cut - rest - stub
        ):
            child.edge, child.end = edge[:cut], at + cut  # the next turn of a conversation
            self.bytes -= rest
            return child
        self.bytes -= cut
        node = self._attach(parent, child.key, edge[:cut])
        node.below, node.born, node.seen = child.below, child.born, child.seen
        node.weight = 0 if child.below else child.weight
        child.parent, child.key, child.edge = node, edge[cut : cut + unit], edge[cut:]
        node.children[child.key] = child
        return node

    def _forget(self) -> bool:
        """Remove the least recent leaf that holds no state. False if there is none."""
        for _ in range(len(self._recent)):
            node = next(iter(self._recent))
            if not node.children and node.held is None:
                break
            self._recent.move_to_end(node)
        else:
            return False
        self._detach(node)
        # Or the strays that once left a busy path would lengthen its walk for good.
        parent = node.parent
        if parent and parent.edge and parent.held is None and len(parent.children) == 1:
            self._merge_into_child(parent)
        return True

    def _merge_into_child(self, node: Node) -> None:
        (child,) = node.children.values()
        self._detach(node)
        assert node.parent is not None
        child.parent, child.key = node.parent, node.key
        child.edge = node.edge + child.edge
        node.parent.children[child.key] = child
        self.bytes += len(node.edge)

    def _detach(self, node: Node) -> None:
        assert node.parent is not None
        del self._recent[node], node.parent.children[node.key]
        self.bytes -= _cost(node)


def _cost(node: Node) -> int:
    """A scope's node has no edge, but its key holds a client's salt."""
    return NODE_BYTES + len(node.edge or str(node.key))


def gain(tokens: int, already: int, block: int) -> int:
    """What a state saves one request, beyond a shorter one and vLLM's own blocks, if it has any."""
    return tokens - max(already, tokens - tokens % block if block else 0)


@dataclass
class Candidate:
    node: Node
    tokens: int
    size: int
    requests: int = 0
    saved: int = 0


def choose(
    tree: Tree, left: list[Candidate], block: int, top: int, min_requests: int, min_gain: int
) -> list[Candidate]:
    """Greedily, by tokens saved for each byte. A request counts for its longest prefix alone."""
    chosen: list[Candidate] = []
    for each in left:
        each.requests = round(tree.weight(each.node))
    while left and len(chosen) < top:
        for each in left:
            already = next((n.held.tokens for n in each.node.lineage() if n.held), 0)
            requests = round(tree.weight(each.node))
            enough = requests >= min_requests and each.tokens - already >= min_gain
            each.saved = enough * requests * gain(each.tokens, already, block)
        if left := sorted((c for c in left if c.saved > 0), key=lambda c: c.saved / c.size):
            chosen.append(best := left.pop())
            tree.hold(best.node, best)
    return chosen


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
