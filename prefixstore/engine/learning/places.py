"""The places where a learned state may end. They depend on the request's own tokens alone.

They are each multiple of `GRID`, the start of each user's turn, and the start of the first image.
Other requests decide only whether a state is made at such a place. So a client can test a guess at
another's text only for the whole piece between two places, as it can in a transformer's cache.
"""

from bisect import bisect_right
from typing import NamedTuple

from prefixstore.store.records import TOKEN_BYTES

GRID = 16


class Places(NamedTuple):
    """As offsets into packed tokens."""

    step: int = GRID * TOKEN_BYTES
    others: tuple[int, ...] = ()
    """Where a user's turn or an image begins, in order."""

    def has(self, offset: int) -> bool:
        return offset % self.step == 0 or offset in self.others

    def after(self, offset: int) -> int:
        """The first place that is past this offset."""
        on_grid = offset - offset % self.step + self.step
        index = bisect_right(self.others, offset)
        return min(on_grid, self.others[index]) if index < len(self.others) else on_grid

    def up_to(self, offset: int) -> int:
        """The last place that is not past this offset."""
        on_grid = offset - offset % self.step
        index = bisect_right(self.others, offset)
        return max(on_grid, self.others[index - 1]) if index else on_grid

    def between(self, start: int, end: int) -> "Places":
        """Without the others up to `start`, and those past `end`."""
        if not self.others:
            return self
        first, last = bisect_right(self.others, start), bisect_right(self.others, end)
        return Places(self.step, self.others[first:last])


ON_GRID = Places()


def places_in(tokens: bytes, user_header: bytes, ends_at_image: bool) -> Places:
    """`user_header` is what the chat template writes before a user's words, if that is known."""
    found = []
    start = tokens.find(user_header) if user_header else -1
    while start >= 0:
        if start % TOKEN_BYTES == 0:
            found.append(start + len(user_header))
        start = tokens.find(user_header, start + 1)
    if ends_at_image and len(tokens) not in found:
        found.append(len(tokens))
    return Places(others=tuple(found)) if found else ON_GRID
