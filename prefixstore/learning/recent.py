"""The record of recent requests, and what it shows of each new one."""

from typing import NamedTuple

import msgspec

from prefixstore.learning.branches import Node, Tree
from prefixstore.runtime.eligibility import Request
from prefixstore.store.records import TOKEN_BYTES, pack_tokens

# The second size is for a server that does not learn, and keeps the record only for its advice.
TREE_BYTES, SMALL_TREE_BYTES = 40 * 2**20, 8 * 2**20
HALF_LIFE = 2000
MAX_TOKENS = 2**16


class Scope(NamedTuple):
    """Requests share cached tokens only within one, as they do in vLLM's own cache."""

    salt: str
    adapter_name: str
    adapter: str


class Sighting(msgspec.Struct, frozen=True):
    shared: int = 0
    """Tokens that an earlier request began with too."""
    is_next_turn: bool = False
    """Those tokens are the whole of that request."""
    branch: int = 0
    """The longest prefix that two earlier requests shared with it, and then parted."""


_UNSEEN = Sighting()


class Recent:
    def __init__(self, learns: bool) -> None:
        self.tree = Tree(TOKEN_BYTES, TREE_BYTES if learns else SMALL_TREE_BYTES, HALF_LIFE)
        self.sightings: dict[str, Sighting] = {}
        """For each request that has been added, and has not finished."""

    def find(self, request: Request) -> list[Node]:
        return self.tree.find(*_key(request))

    def add(self, request: Request) -> list[Node]:
        path = self.tree.add(*_key(request))
        self.sightings[request.id] = _sighting(path, self.tree.now)
        return path


def _sighting(path: list[Node], now: int) -> Sighting:
    has_new_end = path[-1].born == now
    if len(known := path[:-1] if has_new_end else path) < 2:  # the first node is the scope's
        return _UNSEEN
    last, branch = known[-1], 0
    for node in reversed(known):
        earlier_ways = len(node.children) - (1 if node is last and has_new_end else 0)
        if earlier_ways >= 2 and not node.ended:
            branch = node.end
            break
    return Sighting(last.end // TOKEN_BYTES, last.ended and has_new_end, branch // TOKEN_BYTES)


def scope_of(request: Request) -> tuple[str, str, str]:
    """A `Scope`'s fields. A plain tuple is quicker to make."""
    traits = request.traits
    return traits.salt or "", traits.adapter_name, traits.adapter_digest


def _key(request: Request) -> tuple[tuple[str, str, str], bytes]:
    """Tokens from the first image on are left out, as they do not say which image it is."""
    media = request.traits.first_media_token
    limit = MAX_TOKENS if media is None else min(media, MAX_TOKENS)
    return scope_of(request), pack_tokens(request.tokens)[: limit * TOKEN_BYTES]
