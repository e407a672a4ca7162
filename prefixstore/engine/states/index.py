"""Longest-prefix match over packed token ids. It compares the tokens themselves, never a hash."""

from bisect import bisect_left, bisect_right
from typing import Generic, TypeVar

V = TypeVar("V")


class PrefixIndex(Generic[V]):
    """A value for each of some sorted prefixes. A change costs a bisection, whatever their number.

    Every prefix of a query is also a prefix of the last key that sorts at or before the query, so
    one bisection and a walk up that key's parents finds them all. Parents are found on first use.
    """

    def __init__(self) -> None:
        self.values: dict[bytes, V] = {}
        self._keys: list[bytes] = []
        self._parents: dict[bytes, bytes] = {}
        """The longest other key that each starts with, or nothing."""

    def put(self, key: bytes, value: V) -> None:
        if key not in self.values:
            at = bisect_left(self._keys, key)
            self._keys.insert(at, key)
            self._forget_children(at)
        self.values[key] = value

    def remove(self, key: bytes) -> None:
        at = bisect_left(self._keys, key)
        self._forget_children(at)
        self._parents.pop(key, None)
        del self._keys[at], self.values[key]

    def matches(self, query: bytes) -> list[V]:
        """The values of the keys that `query` starts with, longest first."""
        found, key = [], self._at_or_before(query)
        while key:
            if query.startswith(key):
                found.append(self.values[key])
            if key not in self._parents:
                self._parents[key] = self._parent(key)
            key = self._parents[key]
        return found

    def neighbours(self, query: bytes) -> list[bytes]:
        """At most two keys, one of which shares the longest start with `query`."""
        at = bisect_right(self._keys, query)
        return self._keys[max(at - 1, 0) : at + 1]

    def _at_or_before(self, query: bytes) -> bytes:
        at = bisect_right(self._keys, query)
        return self._keys[at - 1] if at else b""

    def _parent(self, key: bytes) -> bytes:
        start = key[:-1]
        while not start.startswith(found := self._at_or_before(start)):
            start = _common_start(start, found)
        return found

    def _forget_children(self, at: int) -> None:
        if at + 1 < len(self._keys) and self._keys[at + 1].startswith(self._keys[at]):
            self._parents.clear()


def _common_start(a: bytes, b: bytes) -> bytes:
    size = min(len(a), len(b))
    differing = int.from_bytes(a[:size]) ^ int.from_bytes(b[:size])
    return a[: size - (differing.bit_length() + 7) // 8]
