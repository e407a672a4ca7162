"""Reusing the tokens of long texts that recur, such as a system prompt.

A Hugging Face tokenizer splits its input at added tokens before it does anything else, so the text
between two of them has the same ids wherever it stands. Each piece is encoded together with the
markers at its ends, since those may strip whitespace or decide whether a space is prepended.
"""

import re
import threading
from collections.abc import Callable, Collection
from typing import NamedTuple

from cachetools import LRUCache

MIN_CHARACTERS = 256
MAX_BYTES = 60 * 2**20
_LONGEST_PIECE = 1_000_000
# What Python needs for an id in a list, and for an entry besides its texts and ids.
_ID_BYTES, _ENTRY_BYTES = 40, 500
_MOST_SEEN_ONCE = 2**16


def _never_overlapped(markers: Collection[str], added: Collection[str]) -> list[str]:
    """Those that share no character with another added token, in any text. Only such a marker is
    sure to become its own id wherever it is written."""
    everything = "\0".join(added)
    starts = {each[:at] for each in added for at in range(1, len(each))}
    ends = {each[at:] for each in added for at in range(1, len(each))}
    return [
        marker
        for marker in markers
        if everything.count(marker) == 1
        and marker == marker.strip()  # a neighbour may strip whitespace
        and not any(marker[:at] in ends or marker[at:] in starts for at in range(1, len(marker)))
    ]


class _Known(NamedTuple):
    ids: list[int]
    bytes: int


class Segments:
    def __init__(
        self, markers: Collection[str], added: Collection[str], encode: Callable[[str], list[int]]
    ) -> None:
        """`markers` are special tokens that match anywhere, and `added` are all added tokens."""
        safe = _never_overlapped(markers, added)
        self._pattern = re.compile("|".join(map(re.escape, safe)) or "(?!)")
        self._encode = encode
        self._lock = threading.Lock()
        self._known: LRUCache[tuple[str, str], _Known] = LRUCache(
            MAX_BYTES, lambda each: each.bytes
        )
        self._seen_once: set[int] = set()

    def tokens(self, text: str, salt: str) -> list[int] | None:
        """None if nothing can be reused. Tenants share nothing, so timing tells them nothing."""
        ids: list[int] = []
        done, last = 0, None
        for marker in self._pattern.finditer(text) if len(text) >= MIN_CHARACTERS else ():
            start = last.start() if last else 0
            if marker.end() - start >= MIN_CHARACTERS and (
                known := self._recall(salt, text[start : marker.end()])
            ):
                if last and start > done:
                    ids[-1:] = self._encode(text[done : last.end()])
                ids[-1:], done = known, marker.start()
            last = marker
        if not ids:
            return None
        ids[-1:] = self._encode(text[done:])
        return ids

    def _recall(self, salt: str, piece: str) -> list[int]:
        """Empty the first time, as most texts never come again."""
        key = (salt, piece)
        with self._lock:
            known: _Known | None = self._known.get(key)
            if known is not None:
                return known.ids
            if hash(key) not in self._seen_once or len(piece) > _LONGEST_PIECE:
                if len(self._seen_once) >= _MOST_SEEN_ONCE:
                    self._seen_once.clear()
                self._seen_once.add(hash(key))
                return []
        ids = self._encode(piece)
        if (size := _cost(key, ids)) <= MAX_BYTES // 3:
            with self._lock:
                self._known[key] = _Known(ids, size)
        return ids


def _cost(key: tuple[str, str], ids: list[int]) -> int:
    """A character takes up to four bytes, and as many again in the text's UTF-8 form."""
    texts = sum(len(text) * (1 if text.isascii() else 8) for text in key)
    return _ENTRY_BYTES + texts + _ID_BYTES * len(ids)
