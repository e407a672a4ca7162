"""A radix tree that counts shared starts of a stream of texts, in bounded memory."""

from collections.abc import Iterator

# Past this many characters, counting a node as NODE_COST, the rarest branches are forgotten.
MAX_SIZE = 64_000_000
NODE_COST = 150


class Node:
    __slots__ = ("children", "count", "text")

    def __init__(self, text: str, count: int, children: "dict[str, Node]") -> None:
        self.text, self.count, self.children = text, count, children


class Tree:
    def __init__(self, max_size: int = MAX_SIZE) -> None:
        self.root = Node("", 0, {})
        self.size = 0
        self._max_size = max_size

    def add(self, text: str) -> None:
        node, at = self.root, 0
        node.count += 1
        while at < len(text):
            child = node.children.get(text[at])
            if child is None:
                node.children[text[at]] = Node(text[at:], 1, {})
                self.size += len(text) - at + NODE_COST
                break
            if not text.startswith(child.text, at):
                cut = _shared(child.text, text, at)
                rest = Node(child.text[cut:], child.count, child.children)
                child.text, child.children = child.text[:cut], {rest.text[0]: rest}
                self.size += NODE_COST
            child.count += 1
            node, at = child, at + len(child.text)
        rarest = 1
        if self.size > self._max_size:
            while self.size > self._max_size // 2:
                self._forget(rarest)
                rarest *= 2

    def nodes(self) -> Iterator[Node]:
        stack = [self.root]
        while stack:
            yield (node := stack.pop())
            stack += node.children.values()

    def _forget(self, rarest: int) -> None:
        """Counts stay lower bounds: a forgotten branch starts again from one."""
        self.size = 0
        for node in self.nodes():
            node.children = {c: n for c, n in node.children.items() if n.count > rarest}
            self.size += len(node.text) + NODE_COST


def _shared(edge: str, text: str, at: int) -> int:
    low, high = 0, len(edge)
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if text.startswith(edge[:middle], at) else (low, middle - 1)
    return low
