"""The places where a learned state may end. They depend on the request's own tokens alone.

They are each multiple of `GRID` outside an image, the start of each user's turn, and either edge of
an image. A video counts as an image.

Other requests decide only whether a state is made at such a place. So a client can test a guess at
another's text only for the whole piece between two places, as it can in a transformer's cache.
"""

from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from prefixstore.engine.view import RequestView
from prefixstore.protocol.media import Media, is_inside
from prefixstore.store.records import TOKEN_BYTES

GRID = 16
MAX_TOKENS = 2**16


class Places(NamedTuple):
    """As offsets into a key. The steps run through images too, where `may_end_at` allows no state.
    Two keys do not part there, as they have the same image or differ from its start."""

    step: int = GRID * TOKEN_BYTES
    others: tuple[int, ...] = ()
    """Where a user's turn begins, or an image begins or ends, in order."""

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


def learnable_length(view: RequestView) -> int:
    """The most tokens that a state may hold. One is always left to compute."""
    length = min(len(view.tokens) // TOKEN_BYTES - 1, MAX_TOKENS)
    for each in view.traits.media:
        if each.end > length or not each.identifier:
            return min(length, each.offset)
    return length


def places_in(key: bytes, user_header: bytes, media: Sequence[Media]) -> Places:
    """`user_header` is what the chat template writes before a user's words, if that is known."""
    found = set()
    start = key.find(user_header) if user_header else -1
    while start >= 0:
        if start % TOKEN_BYTES == 0:
            found.add(start + len(user_header))
        start = key.find(user_header, start + 1)
    for each in media:
        edges = (each.offset * TOKEN_BYTES, each.end * TOKEN_BYTES)
        found.update(edge for edge in edges if edge <= len(key))
    return Places(others=tuple(sorted(found))) if found else ON_GRID


def may_end_at(view: RequestView, length: int, user_header: bytes) -> bool:
    """Whether the request lets a state end after so many tokens."""
    media = view.traits.media
    if length > learnable_length(view) or (media and is_inside(media, length)):
        return False
    starts_a_turn = bool(user_header) and view.tokens.endswith(user_header, 0, length * TOKEN_BYTES)
    return length % GRID == 0 or starts_a_turn or any(length in (e.offset, e.end) for e in media)
