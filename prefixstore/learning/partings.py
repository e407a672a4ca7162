"""Finding the exact token at which a popular prefix ends, without giving away anyone's text.

The record of requests knows only steps of `GRID` tokens, as a transformer's cache does. A client
that was told more could read another's request token by token. So a state moves to an exact
token only after many different continuations have parted there. A secret picks how many, so that a
client cannot tell whether one of them was another client's. It would learn that number by repeating
the experiment, so each scope has its own, and a place that has shown once is never counted again.
"""

import hmac
import secrets
from collections import OrderedDict
from collections.abc import Hashable

from prefixstore.prompts.starts import common_length

GRID = 16
FEWEST, MOST = 8, 24
PARTINGS_BYTES = 4096
_PLACES = 8
# At about 100 bytes each.
MOST_REVEALED = 2**16
_KEY = secrets.token_bytes(32)

Tail = tuple[Hashable, ...]
"""A request's next step of tokens. An image counts as one, and is the last."""

Revealed = OrderedDict[int, None]
"""A hash of each place that an engine has shown to be popular, the oldest first."""


class Partings:
    """Those within the step after a branch, of the requests that came after it was found."""

    def __init__(self, scope_and_prefix: bytes, revealed: Revealed) -> None:
        self._secret, self._revealed = hmac.digest(_KEY, scope_and_prefix, "sha256"), revealed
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

    def exact(self, tail: Tail) -> int | None:
        """How far into a request's tail enough others have parted, now or ever before."""
        for length in range(len(tail)):
            place = tail[:length]
            if (name := hash((self._secret, place))) in self._revealed:
                return length
            if self._is_popular(place):
                self._revealed[name] = None
                if len(self._revealed) > MOST_REVEALED:
                    self._revealed.popitem(last=False)
                return length
        return None

    def _is_popular(self, place: Tail) -> bool:
        if (ways := len(self._next_tokens.get(place, ()))) < FEWEST:
            return False
        digest = hmac.digest(self._secret, ascii(place).encode(), "sha256")
        return ways >= FEWEST + int.from_bytes(digest) % (MOST - FEWEST + 1)
