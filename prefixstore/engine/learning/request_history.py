"""The history of recent requests, and what it shows of each new one.

Each scope has a history, a clock and expectations of its own, so that no tenant's traffic changes
what is decided for another.
"""

from collections import OrderedDict
from weakref import WeakValueDictionary

import msgspec

from prefixstore.engine.learning.branches import Tree, Visit
from prefixstore.engine.learning.checkpoints import Checkpoints
from prefixstore.engine.learning.choosing import MIN_DEEPER
from prefixstore.engine.learning.keys import key_of
from prefixstore.engine.learning.places import ON_GRID, Places, learnable_length, places_in
from prefixstore.engine.learning.usage import Forecast, Usage
from prefixstore.engine.view import RequestView
from prefixstore.store.records import TOKEN_BYTES

# The second size is for a server that does not learn, and keeps a history only for its advice.
HISTORY_BYTES, SMALL_HISTORY_BYTES = 48 * 2**20, 8 * 2**20
SCOPE_BYTES = 2500
_ONE_SCOPES_SHARE, _LARGE_SHARE = 2 / 3, 1 / 8

ScopeKey = tuple[str, str, str]
"""A salt, and an adapter's name and digest."""


class Scope(Usage):
    """Requests share cached tokens only within one, as they do in vLLM's own cache."""

    def __init__(self, key: ScopeKey, tree: Tree) -> None:
        super().__init__()
        self.key, self.tree = key, tree
        self.now = 0
        self.forecast, self.checkpoints = Forecast(), Checkpoints()


class HistoryEntry(msgspec.Struct, gc=False):
    scope: Scope
    key: bytes
    """That of the tokens that a state may hold."""
    places: Places
    """Where in it a state may end."""
    is_recorded: bool = False
    shared: int = 0
    """Tokens that an earlier request began with too."""
    is_next_turn: bool = False
    """Those tokens are the whole of that request."""
    earlier_end: int = 0
    """About where that request ended, if only one had those tokens."""
    branch: int = 0
    """The longest prefix that two earlier requests shared with it, and then parted."""
    crowded_out: int = 0
    """The longest prefix that it would hit if learned states had more room."""
    checkpoint: int = 0
    """Where vLLM is to keep a recurrent state for later requests like it, or 0."""

    @property
    def last_place(self) -> int:
        """In tokens."""
        return self.places.up_to(len(self.key)) // TOKEN_BYTES

    def has_room_after(self, tokens: int) -> bool:
        """Whether it has a place for a state that is worth having beside one of so many tokens."""
        last_other = self.places.others[-1] // TOKEN_BYTES if self.places.others else 0
        return last_other > tokens or self.last_place >= tokens + MIN_DEEPER


class RequestHistory:
    def __init__(self, learns: bool, user_header: bytes = b"") -> None:
        """`user_header` is what the chat template writes before a user's words."""
        self.user_header = user_header
        self._max_bytes = HISTORY_BYTES if learns else SMALL_HISTORY_BYTES
        self.bytes = self.now = self.step = 0
        self._recorded: OrderedDict[ScopeKey, Scope] = OrderedDict()
        self._in_use: WeakValueDictionary[ScopeKey, Scope] = WeakValueDictionary()
        """A scope outlives its history for as long as it has a state or a request."""

    def see(self, view: RequestView) -> HistoryEntry:
        """Call once for each request."""
        name = view.traits.scope
        if (scope := self._recorded.get(name) or self._in_use.get(name)) is None:
            scope = self._in_use[name] = Scope(name, self._new_tree())
        self.now += 1
        scope.now += 1
        scope.count(self.now)
        key = key_of(view)[: learnable_length(view) * TOKEN_BYTES]
        return HistoryEntry(scope, key, places_in(key, self.user_header, view.traits.media))

    def record(self, history_entry: HistoryEntry, cached_tokens: int = 0) -> Visit:
        """The request has so many tokens without any new state."""
        scope = history_entry.scope
        while self.bytes > self._max_bytes:
            self._forget(scope)
        before = _cost(scope) if self._recorded.pop(scope.key, None) else 0
        self._recorded[scope.key] = scope
        whole_pieces = history_entry.key[: history_entry.last_place * TOKEN_BYTES]
        visit = scope.tree.add(
            whole_pieces, history_entry.places, cached_tokens * TOKEN_BYTES, scope.now, self.step
        )
        self.bytes += _cost(scope) - before
        history_entry.is_recorded, history_entry.is_next_turn = True, visit.is_next_turn
        history_entry.shared = visit.fork.end // TOKEN_BYTES
        history_entry.earlier_end = _earlier_end(visit) // TOKEN_BYTES
        for node in visit.path[1:]:
            earlier_ways = node.ways - 1 if node is visit.fork else node.ways
            if earlier_ways >= 2:
                history_entry.branch = node.end // TOKEN_BYTES
        return visit

    def shared_starts(self, tokens: bytes, salt: str, adapter: str) -> list[int]:
        """The lengths of the longest start of these tokens at which recent requests have parted,
        and of the longest that was a whole request. Any thread may ask."""
        places = places_in(tokens, self.user_header, ())
        scopes = (each for key, each in self._recorded.copy().items() if key[:2] == (salt, adapter))
        path = [node for scope in scopes for node in scope.tree.find(tokens, places)]
        branch = max((node.end for node in path if node.ways >= 2), default=0)
        whole_request = max((node.end for node in path if node.ended), default=0)
        return [branch // TOKEN_BYTES, whole_request // TOKEN_BYTES]

    def clear(self, scope: Scope) -> None:
        if self._recorded.pop(scope.key, None):
            self.bytes -= _cost(scope)
        scope.tree = self._new_tree()

    def clear_all(self) -> None:
        for scope in list(self._recorded.values()):
            self.clear(scope)

    def _new_tree(self) -> Tree:
        return Tree(ON_GRID.step, int(self._max_bytes * _ONE_SCOPES_SHARE), stub=0)

    def _forget(self, newcomer: Scope) -> None:
        """From the least recent scope, unless the one that needs room is both large and larger."""
        scope = next(iter(self._recorded.values()))
        if newcomer.tree.bytes > max(scope.tree.bytes, self._max_bytes * _LARGE_SHARE):
            scope = newcomer
        if before := scope.tree.bytes:
            scope.tree.forget()
            self.bytes -= before - scope.tree.bytes
        else:
            self.clear(scope)


def _earlier_end(visit: Visit) -> int:
    fork = visit.fork
    if visit.is_next_turn:
        return fork.end
    others = fork.children.values() if fork.ways == 2 else ()
    return next((each.end for each in others if each.ended and each is not visit.path[-1]), 0)


def _cost(scope: Scope) -> int:
    return SCOPE_BYTES + len(scope.key[0]) + scope.tree.bytes
