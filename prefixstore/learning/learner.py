"""Deciding which shared prefixes of an engine's traffic to build.

A build is warm: it runs in its tenant's own scope of vLLM's cache. The request that asked for it
waits, and then hits, so no token is computed twice. Only the state's tail is held, which is what
vLLM's whole blocks lack.
"""

import queue
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from prefixstore.control.caching import NO_CACHING, Caching
from prefixstore.control.messages import Build
from prefixstore.control.tickets import Answer, Ticket, ToMemory
from prefixstore.learning.branches import Node, gain
from prefixstore.learning.checkpoints import Checkpoints
from prefixstore.learning.learned import Learned, LearnedStates, Stage
from prefixstore.learning.recent import Recent, Scope, scope_of
from prefixstore.runtime.catalog import Entry
from prefixstore.runtime.eligibility import Miss, Request, Wait
from prefixstore.runtime.optional import OptionalPart, optional
from prefixstore.runtime.ticket_desk import TicketDesk
from prefixstore.store.records import TOKEN_BYTES, Fingerprint, digest
from prefixstore.transfer.orders import Slot
from prefixstore.transfer.pages import shard_bytes
from prefixstore.transfer.plan import Step

NAME = "(learned)"
MIN_TOKENS = 24
# What a state must save each request: beyond a shorter state, and beyond vLLM's own blocks.
MIN_DEEPER, MIN_GAIN = 16, 8
# Different continuations that make a branch, and that make one inside a conversation.
BRANCHES, BRANCHES_IN_CONVERSATION = 2, 4
# A build delays its request by a pass. So a prefix's second request asks for one only while this
# share of such prefixes get a third.
_LEAST_PROMISE = 0.1
_PROMISE_MEMORY = 0.98
MAX_PENDING, MAX_PENDING_IN_SCOPE = 64, 16
# How long a request waits for a build to reach the engine, at least, and then to leave its queue.
_ARRIVAL_SECONDS, _QUEUE_SECONDS = 2.0, 30.0
_STEPS_IN_FLIGHT = 2


@dataclass
class _Hooks:
    place: Callable[[], Slot | None]
    built: Callable[[Answer], None]
    abandon: Callable[[], None]


class Learner(OptionalPart):
    part = "learning"

    def __init__(
        self,
        tickets: TicketDesk,
        recent: Recent,
        states: LearnedStates,
        fingerprint: Fingerprint,
        caching: Caching,
        patience: float,
        secret: str,
        clock: Callable[[], float],
    ) -> None:
        """`secret` keeps the states' ids from giving their tokens away."""
        self._tickets, self._recent, self.states = tickets, recent, states
        self._tree, self._fingerprint, self._caching = recent.tree, fingerprint, caching
        self._patience, self._secret, self._clock = max(patience, _ARRIVAL_SECONDS), secret, clock
        self._steps = 0
        self._pending: dict[str, Learned] = {}
        """By the salt of the build's ticket."""
        self._builds: dict[str, Learned] = {}
        """By the build's request."""
        self._checkpoints = Checkpoints(caching if fingerprint.recurrent else NO_CACHING)
        self.checkpoints: dict[str, int] = {}
        """Where vLLM is to keep a recurrent state, by request."""
        self._promise = 1.0
        """About the share of prefixes with two continuations that have lately got a third."""
        self.counts: Counter[str] = Counter()
        # These three are shared with the socket's threads.
        self.orders: queue.SimpleQueue[Build] = queue.SimpleQueue()
        self.builder_until = 0.0
        self._has_unwanted = False

    @optional
    def match(self, request: Request, registered: int) -> Learned | Wait | Miss | None:
        """For a request that may hit, and of which a registered state serves `registered` tokens.

        A client's request teaches only the first time. A `Miss` says why a state cannot serve it.
        """
        if self._pending or self._has_unwanted:
            self._tidy()
        is_new = request.id not in self._recent.sightings and request.id not in self._builds
        path = self._recent.add(request) if is_new else self._recent.find(request)
        states = self._states_on(path, registered, request.length)
        if is_new:
            longest = states[-1].entry.length if states else registered
            if (ordered := self._learn(request, path, longest)) is not None:
                states.append(ordered)
        why_not = None
        for state in reversed(states):
            if state.entry.length < request.elsewhere:
                return Miss.OTHER_CONNECTOR
            if not self._caching.can_resume(state.entry.length, request.length):
                why_not = Miss.UNSCHEDULABLE
            elif self._vllm_is_quicker(state.entry.length, request):
                return Miss.EXTRA_PASS
            elif state.stage is not Stage.READY:
                if self._is_worth_waiting_for(state, request):
                    return Wait.BUILD
            elif request.local >= state.slot.start:
                return state
            elif not registered:
                why_not = Miss.BLOCKS_EVICTED
        return why_not

    def _states_on(self, path: list[Node], registered: int, length: int) -> list[Learned]:
        """Those for a request of `length` tokens, the shortest first.

        One that a shorter state has made needless is dropped here.
        """
        found, already = [], registered
        for state in [node.held for node in path if node.held is not None]:
            if state.is_unwanted or not registered <= state.entry.length < length:
                continue
            if state.stage is Stage.READY:
                state.already = already
                if not self._is_useful(state.entry.length, already):
                    self.states.drop(state)
                    continue
                already = state.entry.length
            found.append(state)
        return found

    @optional
    def arrive(self, request: str, salt: str, set_salt: Callable[[str], None]) -> None:
        """A build's request has been given its slot."""
        self._builds[request] = state = self._pending[salt]
        set_salt(state.scope.salt)

    @optional
    def note_step(self, step: Step) -> None:
        self._steps += 1
        for request, state in self._builds.items():
            if tokens := step.tokens.get(request):
                state.advanced, state.last_step = self._clock(), self._steps
                state.cost += tokens
                self.counts["build_tokens"] += tokens

    def finish(self, request: str) -> None:
        self._builds.pop(request, None)
        self.checkpoints.pop(request, None)

    def forget(self, state: Learned) -> None:
        """With every longer state that starts with it. Any thread may ask."""
        for each in self.states.by_id.copy().values():
            if each.starts_with(state):
                each.is_unwanted = True
        self._has_unwanted = True

    def _is_useful(self, tokens: int, already: int) -> bool:
        saved = gain(tokens, already, self._caching.block)
        return tokens - already >= MIN_DEEPER and saved >= MIN_GAIN

    def _vllm_is_quicker(self, tokens: int, request: Request) -> bool:
        """Whether its own cache gets the request nearly as far as this state, in one pass fewer.

        Under the unit, a state's build leaves such a start there.
        """
        earlier = self._caching.quicker_start(tokens, request.length)
        return earlier is not None and request.reach is not None and request.reach() >= earlier

    def _is_worth_waiting_for(self, state: Learned, request: Request) -> bool:
        """Whether the request would have to compute the same tokens, and no sooner."""
        if state.entry.length <= request.local:
            return False
        if state.last_step is not None and self._steps - state.last_step <= _STEPS_IN_FLIGHT:
            return True
        limit = _QUEUE_SECONDS if state.stage is Stage.QUEUED else self._patience
        return request.priority >= state.priority and self._clock() < state.advanced + limit

    def _learn(self, request: Request, path: list[Node], already: int) -> Learned | None:
        """Returns the state that the request has ordered, if it has."""
        served = max(already, request.local, request.elsewhere)
        self._tree.count(path, served * TOKEN_BYTES)
        shared = self._recent.sightings[request.id].shared
        if token := self._checkpoints.choose(request.length, shared):
            self.checkpoints[request.id] = token
        if shared < MIN_TOKENS:
            return None
        self._note_parting(path)
        if shared <= already:
            return None
        best, most, branches = None, 0.0, BRANCHES
        shortest = max(MIN_TOKENS, served + MIN_DEEPER) * TOKEN_BYTES
        for node in path:
            branches = BRANCHES_IN_CONVERSATION if node.ended else branches
            is_in_range = shortest <= node.end < request.length * TOKEN_BYTES
            is_candidate = is_in_range and len(node.children) >= branches and not node.held
            if is_candidate and (saving := self._saving(node, already)) > most:
                best, most = node, saving
        return None if best is None else self._order(request, best, most, already)

    def _note_parting(self, path: list[Node]) -> None:
        """Where a request leaves the earlier ones tells what to expect of others."""
        *_, fork, leaf = path
        if leaf.born < self._tree.now or fork.ended:
            return
        if len(fork.children) == BRANCHES:
            self._promise *= _PROMISE_MEMORY
            other = next(iter(fork.children.values()))
            if other.ended:
                tail = len(other.edge) // TOKEN_BYTES
                self._checkpoints.note_parting(fork.end // TOKEN_BYTES, tail)
        elif len(fork.children) == BRANCHES + 1:
            self._promise = min(1, self._promise + 1 - _PROMISE_MEMORY)

    def _saving(self, node: Node, already: int) -> float:
        """What a state there would save, on average over all the engine's requests."""
        tokens, weight = node.end // TOKEN_BYTES, round(self._tree.weight(node))
        chance = self._promise if weight == 2 else 1
        if weight < 2 or chance < _LEAST_PROMISE or not self._is_useful(tokens, already):
            return 0
        return chance * self._tree.rate(node) * gain(tokens, already, self._caching.block)

    def _order(self, request: Request, node: Node, saving: float, already: int) -> Learned | None:
        scope = Scope(*scope_of(request))
        length = self._fingerprint.fitted(node.end // TOKEN_BYTES)
        if length - already < MIN_DEEPER or not self._may_build(scope):
            return None
        if self._vllm_is_quicker(length, request):
            return None
        if request.reach is not None and length - request.reach() < MIN_GAIN:
            return None
        tokens = node.data()[: length * TOKEN_BYTES]
        name = digest(ascii((self._secret, tuple(scope))).encode() + tokens)[:10]
        start = self._caching.whole_blocks(length - 1)
        size = shard_bytes(self._fingerprint.groups, length, start)
        if name in self.states.by_id:
            return None
        if (offset := self.states.make_room(node, size, saving)) is None:
            return None
        ticket = Ticket(ToMemory(NAME), tokens)
        entry = Entry(name, NAME, tokens, length, size)
        slot = Slot("learned", offset, size, name, start)
        state = Learned(
            scope, node, entry, slot, already, self._clock(), request.priority, ticket.salt
        )
        hooks = _Hooks(
            partial(self._place, state), partial(self._built, state), partial(self._fail, state)
        )
        self._tickets.file(ticket, hooks)
        self.states.add(state)
        self._pending[ticket.salt] = state
        self.orders.put(Build(name, tokens, ticket.salt, scope.adapter_name, request.priority))
        return state

    def _may_build(self, scope: Scope) -> bool:
        """No tenant can take all the turns."""
        in_scope = sum(each.scope == scope for each in self._pending.values())
        has_turn = len(self._pending) < MAX_PENDING and in_scope < MAX_PENDING_IN_SCOPE
        return has_turn and self._clock() <= self.builder_until

    @optional
    def _place(self, state: Learned) -> Slot:
        state.stage = Stage.QUEUED
        return state.slot

    @optional
    def _built(self, state: Learned, answer: Answer) -> None:
        self._tickets.close(state.salt)
        if answer.error or answer.adapter != state.scope.adapter:
            self._fail(state)
            return
        del self._pending[state.salt]
        state.stage = Stage.READY
        self.counts["built"] += 1
        if state.is_unwanted:
            self._has_unwanted = True
        if state.node.below > 1:
            self._drop_needless_after(state)

    def _drop_needless_after(self, state: Learned) -> None:
        for other in list(self.states.by_id.values()):
            if other is not state and other.starts_with(state) and other.stage is Stage.READY:
                other.already = max(other.already, state.entry.length)
                if not self._is_useful(other.entry.length, other.already):
                    self.states.drop(other)

    def _tidy(self) -> None:
        overdue = self._clock() - _QUEUE_SECONDS
        for state in [each for each in self._pending.values() if each.stage is Stage.ORDERED]:
            if state.salt not in self._tickets or state.advanced < overdue:
                self._tickets.withdraw(state.salt)
                self._fail(state)
        if self._has_unwanted:
            self._has_unwanted = False
            unwanted = [each for each in self.states.by_id.values() if each.is_unwanted]
            for state in sorted(unwanted, key=lambda each: -each.entry.length):
                if state.stage is Stage.READY:
                    self.states.drop(state)
                    self._tree.prune(state.node)

    @optional
    def _fail(self, state: Learned) -> None:
        if self._pending.pop(state.salt, None) is not None:
            self.counts["failed"] += 1
            state.node.weight = 0
            self.states.drop(state)
