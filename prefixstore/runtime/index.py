"""Longest-prefix match over packed token ids. It compares the tokens themselves, never a hash."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from typing import Generic, TypeVar

T = TypeVar("T")


class PrefixIndex(Generic[T]):
    """Sorted prefixes, each linked to the longest other prefix that it starts with.

    Every prefix of a query is also a prefix of the last key that sorts at or before the query, so
    one bisection and a walk up that key's links finds them all.
    """

    def __init__(self, values: Mapping[bytes, T]) -> None:
        self._keys = sorted(values)
        self._values = [values[key] for key in self._keys]
        self._parents: list[int] = []
        for i, key in enumerate(self._keys):
            parent = i - 1
            while parent >= 0 and not key.startswith(self._keys[parent]):
                parent = self._parents[parent]
            self._parents.append(parent)

    def matches(self, query: bytes) -> Iterator[T]:
        """The values of the keys that `query` starts with, longest first."""
        at = bisect_right(self._keys, query) - 1
        while at >= 0:
            if query.startswith(self._keys[at]):
                yield self._values[at]
            at = self._parents[at]

    def neighbours(self, query: bytes) -> list[T]:
        """At most two values, one of whose keys shares the longest start with `query`."""
        at = bisect_right(self._keys, query)
        return self._values[max(at - 1, 0) : at + 1]
