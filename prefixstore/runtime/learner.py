"""Deciding which shared prefixes of an engine's traffic to build, keep and let go.

A learned state belongs to its `cache_salt` and adapter, as a block of vLLM's own cache does. They
have their own slab. Steps write and read it in order, so a dropped state's slot is free at once.
"""

import queue
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from prefixstore.control.messages import Build
from prefixstore.control.tickets import Answer, Ticket, ToMemory
from prefixstore.runtime.branches import Node, Tree, gain
from prefixstore.runtime.catalog import Entry
from prefixstore.runtime.eligibility import Traits, Wait
from prefixstore.runtime.optional import OptionalPart, optional
from prefixstore.runtime.slab import Slab
from prefixstore.runtime.ticket_desk import TicketDesk
from prefixstore.store.records import TOKEN_BYTES, Fingerprint, digest
from prefixstore.transfer.orders import Slot
from prefixstore.transfer.pages import shard_bytes

NAME = "(learned)"
TREE_BYTES = 40 * 2**20
HALF_LIFE = 2000
MIN_TOKENS, MAX_TOKENS = 24, 2**16
# What a state must save each request: beyond a shorter state, and beyond vLLM's own blocks.
MIN_DEEPER, MIN_GAIN = 16, 8
# Different continuations that make a branch, and that make one inside a conversation.
BRANCHES, BRANCHES_IN_CONVERSATION = 2, 4
# Each token that clients' prompts compute earns this much building, so builds take a fifth at most.
# The lower half of the credit is for prefixes that earn their own build.
EARNED, MAX_CREDIT = 0.25, 8192
_MAX_PENDING = 4
# A newcomer must be worth this many times what it displaces, so that near equals do not take turns.
_MARGIN = 1.5
_REVIEW_REQUESTS = 100
_BUILD_SECONDS = 30.0


class Scope(NamedTuple):
    salt: str
    adapter_name: str
    adapter: str


@dataclass
class _Hooks:
    place: Callable[[], Slot | None]
    built: Callable[[Answer], None]
    abandon: Callable[[], None]


@dataclass(eq=False)
class Learned:
    id: str
    scope: Scope
    node: Node
    entry: Entry
    slot: Slot
    already: int
    """What its requests would have without it."""
    ordered: float
    salt: str = ""
    arrived: bool = False
    ready: bool = False
    hits: int = 0
    tokens_saved: int = 0
    start: str = ""


class Learner(OptionalPart):
    part = "learning"

    def __init__(
        self,
        tickets: TicketDesk,
        fingerprint: Fingerprint,
        capacity: int,
        block: int,
        patience: float,
        secret: str,
        clock: Callable[[], float],
    ) -> None:
        """`block` is that of vLLM's own cache, or 0. `secret` keeps ids from giving tokens away."""
        self._tickets, self._fingerprint, self._block = tickets, fingerprint, block
        self._patience, self._secret, self._clock = patience, secret, clock
        self._tree = Tree(TOKEN_BYTES, TREE_BYTES, HALF_LIFE)
        self.slab = Slab(capacity)
        self.states: dict[str, Learned] = {}
        self._pending: set[Learned] = set()
        self._seen: set[str] = set()
        self._credit = float(MAX_CREDIT)
        self._least_worth, self._reviewed = 0.0, 0
        self.counts: Counter[str] = Counter()
        # These two are shared with the thread that talks to the keeper.
        self.orders: queue.SimpleQueue[Build] = queue.SimpleQueue()
        self.builder_until = 0.0

    @optional
    def match(
        self, request: str, tokens: bytes, length: int, traits: Traits, registered: int, local: int
    ) -> Learned | Wait | None:
        """For a request that may hit, and of which a registered state serves `registered` tokens.

        The first call for a request teaches. Later ones change nothing.
        """
        if self._pending:
            self._expire()
        media = MAX_TOKENS if traits.first_media_token is None else traits.first_media_token
        data = tokens[: min(media, MAX_TOKENS) * TOKEN_BYTES]
        scope = (traits.salt or "", traits.adapter_name, traits.adapter_digest)
        is_new = request not in self._seen
        path = (self._tree.add if is_new else self._tree.find)(scope, data)
        best, coming, has = None, None, registered
        for state in [node.held for node in path if node.held is not None]:
            if not state.ready:
                coming = state
            elif registered <= state.entry.length < length:
                state.already = has
                if self._is_useful(state.entry.length, has):
                    best, has = state, state.entry.length
                else:
                    self._drop(state)
        due = coming.entry.length if coming and has < coming.entry.length < length else 0
        if is_new:
            self._seen.add(request)
            served = max(has, due, local)
            self._credit = min(MAX_CREDIT, self._credit + EARNED * (length - served))
            self._tree.count(path, served * TOKEN_BYTES)
            self._consider(path, scope, served, max(has, due))
        # It would have to compute the same tokens itself.
        if coming and 4 * (due - max(has, local)) >= due > 0:
            limit = _BUILD_SECONDS if coming.arrived else self._patience
            if self._clock() < coming.ordered + limit:
                return Wait.BUILD
        return best

    def finish(self, request: str) -> None:
        self._seen.discard(request)

    def _is_useful(self, tokens: int, already: int) -> bool:
        return tokens - already >= MIN_DEEPER and gain(tokens, already, self._block) >= MIN_GAIN

    def _consider(
        self, path: list[Node], scope: tuple[str, str, str], served: int, already: int
    ) -> None:
        best, most, branches = None, 0.0, BRANCHES
        enough = 1.5 if self._credit > MAX_CREDIT / 2 else 0.9 / EARNED
        shortest = max(MIN_TOKENS, served + MIN_DEEPER) * TOKEN_BYTES
        for node in path:
            branches = BRANCHES_IN_CONVERSATION if node.ended else branches
            if node.end >= shortest and len(node.children) >= branches and node.weight >= enough:
                tokens = node.end // TOKEN_BYTES
                saved = node.weight * gain(tokens, already, self._block)
                repays = node.weight * (tokens - already) >= tokens
                if saved > most and repays and not node.held and self._is_useful(tokens, already):
                    best, most = node, saved
        if best is not None and self._credit > 0 and len(self._pending) < _MAX_PENDING:
            self._order(best, Scope(*scope), most, already)

    def _order(self, node: Node, scope: Scope, saved: float, already: int) -> None:
        length = self._fingerprint.fitted(node.end // TOKEN_BYTES)
        size = shard_bytes(self._fingerprint.groups, length)
        if self._clock() > self.builder_until:
            return
        tokens = node.data()[: length * TOKEN_BYTES]
        name = digest(ascii((self._secret, scope)).encode() + tokens)[:10]
        if name in self.states or (offset := self._make_room(size, saved)) is None:
            return
        entry = Entry(name, NAME, tokens, length, size)
        state = Learned(
            name, scope, node, entry, Slot("learned", offset, size, name), already, self._clock()
        )
        ticket = Ticket(ToMemory(NAME), tokens)
        state.salt = ticket.salt
        hooks = _Hooks(
            partial(self._place, state), partial(self._built, state), partial(self._abandon, state)
        )
        self._tickets.file(ticket, hooks)
        self.slab.occupy(state.slot)
        self._tree.hold(node, state)
        self.states[name] = state
        self._pending.add(state)
        self._credit -= length
        self.counts["build_tokens"] += length
        self.orders.put(Build(name, tokens, state.salt, scope.adapter_name))

    def _make_room(self, size: int, saved: float) -> int | None:
        if (found := self.slab.room(size)) is None:
            bar = saved / size / _MARGIN
            if bar <= self._least_worth and self._tree.now < self._reviewed + _REVIEW_REQUESTS:
                return None
            worth = {each.slot: self._worth(each) for each in self.states.values() if each.ready}
            self._least_worth, self._reviewed = min(worth.values(), default=0), self._tree.now
            found = self.slab.room(
                size, sorted((s for s in worth if worth[s] < bar), key=worth.__getitem__)
            )
        if found is None:
            return None
        for slot in found[1]:
            self._drop(self.states[slot.revision])
            self.counts["evictions"] += 1
        return found[0]

    def _worth(self, state: Learned) -> float:
        saved = gain(state.entry.length, state.already, self._block)
        return self._tree.weight(state.node) * saved / state.entry.size

    @optional
    def _place(self, state: Learned) -> Slot:
        state.arrived = True
        return state.slot

    @optional
    def _built(self, state: Learned, answer: Answer) -> None:
        self._tickets.close(state.salt)
        if answer.error or answer.adapter != state.scope.adapter:
            self._fail(state)
            return
        self._pending.remove(state)
        state.ready = True
        self.counts["built"] += 1
        length, tokens = state.entry.length, state.entry.tokens
        for other in list(self.states.values()) if state.node.below > 1 else ():
            deeper = other.scope == state.scope and other.entry.tokens.startswith(tokens)
            if deeper and other.ready and other is not state:
                other.already = max(other.already, length)
                if not self._is_useful(other.entry.length, other.already):
                    self._drop(other)

    def _expire(self) -> None:
        for state in [each for each in self._pending if not each.arrived]:
            if state.salt not in self._tickets or self._clock() > state.ordered + _BUILD_SECONDS:
                self._tickets.withdraw(state.salt)
                self._fail(state)
        self._tickets.expire()

    @optional
    def _abandon(self, state: Learned) -> None:
        if state in self._pending:
            self._fail(state)

    def _fail(self, state: Learned) -> None:
        self._pending.remove(state)
        self.counts["failed"] += 1
        state.node.weight = 0
        self._drop(state)

    def _drop(self, state: Learned) -> None:
        del self.states[state.id]
        self.slab.vacate(state.slot)
        self._tree.hold(state.node, None)
        self._least_worth = 0
