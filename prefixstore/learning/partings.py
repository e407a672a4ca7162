"""Finding the exact token at which a popular prefix ends, without giving away anyone's text.

The record of requests knows only steps of `GRID` tokens, as a transformer's cache does. A client
that was told more could read another's request token by token. So a state moves to an exact
token only after many different continuations have parted there. A secret picks how many, so that a
client cannot tell whether one of them was another client's.
"""

import hmac
import secrets
from collections.abc import Hashable

from prefixstore.prompts.starts import common_length

GRID = 16
FEWEST, MOST = 8, 24
PARTINGS_BYTES = 4096
_PLACES = 8
_KEY = secrets.token_bytes(32)

Tail = tuple[Hashable, ...]
"""A request's next step of tokens. An image counts as one, and is the last."""


class Partings:
    """Those within the step after a branch, of the requests that came after it was found."""

    def __init__(self) -> None:
        self._last: Tail = ()
        self._next_tokens: dict[Tail, set[Hashable]] = {}

    def add(self, tail: Tail) -> None:
        last, self._last = self._last, tail
        shared = common_length(last, tail)
        if shared == min(len(last), len(tail)):
            return
        places, place = self._next_tokens, tail[:shared]
        if place not in places and len(places) == _PLACES:
            del places[min(places, key=lambda each: len(places[each]))]
        if len(found := places.setdefault(place, set())) < MOST:
            found |= {last[shared], tail[shared]}

    def exact(self, prefix: bytes, tail: Tail) -> int | None:
        """How far into a request's tail, which follows `prefix`, enough others have parted."""
        for place, found in self._next_tokens.items():
            if len(found) >= FEWEST and tail[: len(place)] == place and len(place) < len(tail):
                digest = hmac.digest(_KEY, prefix + ascii(place).encode(), "sha256")
                if len(found) >= FEWEST + int.from_bytes(digest) % (MOST - FEWEST + 1):
                    return len(place)
        return None
