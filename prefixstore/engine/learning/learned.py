"""The learned states: which a request may use, what each is worth, and which gives way."""

from collections import OrderedDict
from dataclasses import dataclass

from prefixstore.engine.learning.branches import Node
from prefixstore.engine.learning.choosing import gain
from prefixstore.engine.learning.keys import key_of
from prefixstore.engine.learning.request_history import (
    HistoryEntry,
    RequestHistory,
    Scope,
    ScopeKey,
)
from prefixstore.engine.learning.usage import Usage
from prefixstore.engine.states.catalog import Entry
from prefixstore.engine.states.index import PrefixIndex
from prefixstore.engine.states.residency import Residency
from prefixstore.engine.view import RequestView
from prefixstore.protocol.media import Media, media_before
from prefixstore.protocol.orders import Slot, Tier
from prefixstore.store.records import TOKEN_BYTES

# A pause costs a forward pass or two, which take about as long as this many tokens.
PAUSE_TOKENS = 12
# A newcomer must be worth this many times what it displaces, so that near equals do not take turns.
_MARGIN = 1.5
# A new state's hits must save this many times what their copies from the host cost. One that only
# just broke even would be dropped at the first dip in the load, and then learned again.
_CAUTION = 1.2
# Beyond this share of an engine's requests, a tenant's states gain no more weight against others'.
_BUSY_TENANT = 1 / 256
# The advice to raise the budget is for this many times the present one, or one state.
_LARGER_BUDGET = 4


class Continuation:
    """The few tokens after a state that all its requests have had in common."""

    def __init__(self, request_id: str, tokens: bytes) -> None:
        self._first_request, self._tokens, self._is_compared = request_id, tokens, False

    @property
    def shared(self) -> bytes:
        """Nothing while they are known from one request alone, whose own words they may be."""
        return self._tokens if self._is_compared else b""

    def compare(self, request_id: str, tokens: bytes, start: int) -> None:
        """With the `tokens` of a request, from the offset at which the state ends."""
        self._is_compared |= request_id != self._first_request
        while not tokens.startswith(self._tokens, start):
            self._tokens = self._tokens[:-TOKEN_BYTES]


@dataclass(eq=False)
class Learned:
    scope: Scope
    node: Node
    entry: Entry
    key: bytes
    media: tuple[Media, ...]
    """The images among its tokens."""
    shorter_state: int
    """The length of the state that its requests would hit without it, or 0."""
    usage: Usage
    continuation: Continuation
    stock_checkpoint: int = 0
    """Under the match unit, the furthest checkpoint within it that stock vLLM would have."""
    is_unwanted: bool = False
    """It serves nobody, and goes before the next step."""
    hits: int = 0
    last_hit: float = 0
    """On the monotonic clock."""
    tokens_saved: int = 0
    cost: int = 0
    """Tokens that its teacher computed on the way to it."""

    def note_stock_checkpoint(self, token: int) -> None:
        if self.stock_checkpoint < token <= self.entry.length:
            self.stock_checkpoint = token

    def is_start_of(self, view: RequestView) -> bool:
        """Whether a request has this state's scope, its tokens and its images."""
        return (
            view.traits.scope == self.scope.key
            and view.tokens.startswith(self.entry.tokens)
            and media_before(view.traits.media, self.entry.length) == self.media
        )

    def serves(self, view: RequestView, history_entry: HistoryEntry) -> bool:
        return self.is_start_of(view) and history_entry.places.has(len(self.key))

    @property
    def shared_tokens(self) -> bytes:
        """All that its requests share. Only `show` and `keep` use it: no client may learn of it."""
        return self.entry.tokens + self.continuation.shared

    def starts_with(self, other: "Learned") -> bool:
        return self.scope is other.scope and self.key.startswith(other.key)


class LearnedStates:
    def __init__(
        self, history: RequestHistory, residency: Residency, block: int, tokens_per_byte: float
    ) -> None:
        """Moving a byte between host and device takes as long as `tokens_per_byte` tokens."""
        self._history, self._residency = history, residency
        self._block, self._tokens_per_byte = block, tokens_per_byte
        self.by_id: dict[str, Learned] = {}
        self.by_scope: dict[ScopeKey, PrefixIndex[Learned]] = {}
        self.longest = 0
        """The length of the longest state that it has ever had."""
        self._crowded_out: OrderedDict[Node, int] = OrderedDict()
        """The size of each state that a larger budget would hold too, the least recent first."""
        self._crowded_out_bytes = 0
        self.larger_budget = _LARGER_BUDGET * residency.capacity["learned"]

    def starting(self, view: RequestView) -> list[Learned]:
        """Those that the request starts with, longest first."""
        if (index := self.by_scope.get(view.traits.scope)) is None:
            return []
        found = index.matches(key_of(view))
        if not view.traits.media:  # its key is its tokens, so the index has compared those
            return [each for each in found if not each.media]
        return [each for each in found if each.is_start_of(view)]

    def place_for(self, state: Learned, expected_hits: float) -> tuple[Slot, list[Slot]] | None:
        """Where a state that will have so many more hits pays for its pause and its copies, and
        what is in the way there."""
        tier: Tier
        lacks_room = False
        for tier in ("device", "learned"):
            cost = PAUSE_TOKENS + self._copy_cost(state, tier)
            if expected_hits * self._saving(state, tier, _CAUTION) > cost:
                slot = Slot(tier, 0, state.entry.size, state.entry.revision, state.entry.start)
                worth = min(expected_hits, 1) * self.worth(state, tier) / _MARGIN
                if (found := self._residency.room_for_learned(slot, worth)) is not None:
                    return found
                lacks_room = tier == "learned"
        if lacks_room:
            self._crowd_out(state)
        return None

    def add(self, state: Learned) -> None:
        """It has been given its slot."""
        self.by_scope.setdefault(state.scope.key, PrefixIndex()).put(state.key, state)
        self.by_id[state.entry.revision] = state
        self.longest = max(self.longest, state.entry.length)
        self._crowded_out_bytes -= self._crowded_out.pop(state.node, 0)

    def drop(self, state: Learned) -> None:
        del self.by_id[state.entry.revision]
        self.by_scope[state.scope.key].remove(state.key)
        if not self.by_scope[state.scope.key].values:
            del self.by_scope[state.scope.key]
        self._residency.drop(state.entry.revision)

    def drop_if_it_is_a_loss(self, state: Learned) -> None:
        """Drop a state in host memory whose hits save less than their copies cost. The saving is
        against stock, and not against a shorter state, which might have to be copied too."""
        if (slot := self._residency.ready(state.entry.revision)) is None:
            return
        saved = gain(state.entry.length, state.stock_checkpoint, self._block)
        if saved < self._copy_cost_per_hit(state, slot.tier):
            self.drop(state)
            # The node's own counts still show the burst, so it would be learned again at once.
            state.node.inherit(state.usage)

    def forget_crowded_out(self) -> None:
        self._crowded_out.clear()
        self._crowded_out_bytes = 0

    def crowded_out(self, path: list[Node]) -> int:
        """The end of the last of these nodes where a larger budget would hold a state, or 0."""
        return max((node.end for node in path if node in self._crowded_out), default=0)

    def _copy_cost(self, state: Learned, tier: Tier) -> float:
        return 0 if tier == "device" else state.entry.size * self._tokens_per_byte

    def _copy_cost_per_hit(self, state: Learned, tier: Tier) -> float:
        """The hits of one step share one."""
        return state.usage.steps_per_request * self._copy_cost(state, tier)

    def _saving(self, state: Learned, tier: Tier, caution: float = 1) -> float:
        """For each hit."""
        without_it = max(state.shorter_state, state.stock_checkpoint)
        saved = gain(state.entry.length, without_it, self._block)
        return saved - caution * self._copy_cost_per_hit(state, tier)

    def worth(self, state: Learned, tier: Tier) -> float:
        """Tokens that it is expected to save, for each byte and each request of the engine."""
        scope = state.scope
        rate = scope.rate(self._history.now, _BUSY_TENANT) * state.usage.rate(scope.now)
        return rate * self._saving(state, tier) / state.entry.size

    def note_eviction(self, name: str) -> None:
        self.drop(state := self.by_id[name])
        self._crowd_out(state)

    def _crowd_out(self, state: Learned) -> None:
        node, size = state.node, state.entry.size
        self._crowded_out_bytes += size - self._crowded_out.pop(node, 0)
        self._crowded_out[node] = size
        self.larger_budget = max(self.larger_budget, _LARGER_BUDGET * size)
        while self._crowded_out_bytes > self.larger_budget - self._residency.slabs["learned"].used:
            self._crowded_out_bytes -= self._crowded_out.popitem(last=False)[1]
