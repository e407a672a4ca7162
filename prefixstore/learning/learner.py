"""Deciding which shared prefixes of an engine's traffic to keep, and who may use them.

Only a state's tail is held, which is what vLLM's whole blocks lack.
"""

import time

from prefixstore.control.caching import Caching
from prefixstore.learning.branches import Node, Visit
from prefixstore.learning.choosing import MIN_DEEPER, MIN_TOKENS, gain
from prefixstore.learning.learned import NAME, Learned, LearnedStates
from prefixstore.learning.lessons import Lesson, Lessons
from prefixstore.learning.partings import GRID, Tail
from prefixstore.learning.recent import Recent, Sighting
from prefixstore.learning.usage import Outlook, Usage
from prefixstore.runtime.catalog import Entry
from prefixstore.runtime.eligibility import Miss, Request, Wait
from prefixstore.runtime.optional import OptionalPart, optional
from prefixstore.runtime.prefills import Prefills
from prefixstore.runtime.residency import Residency
from prefixstore.store.records import TOKEN_BYTES, Fingerprint, digest
from prefixstore.transfer.orders import Orders, Tier
from prefixstore.transfer.pages import shard_bytes
from prefixstore.transfer.plan import CopyPlanner, Step

# What a state must save each request beyond vLLM's own cache.
MIN_GAIN = 8
# A prefix that reaches its exact token is popular, and expected to get this many more hits.
_USES_OF_EXACT = 24


class Learner(OptionalPart):
    part = "learning"

    def __init__(
        self,
        recent: Recent,
        residency: Residency,
        tokens_per_byte: float,
        prefills: Prefills,
        planner: CopyPlanner,
        fingerprint: Fingerprint,
        caching: Caching,
        secret: str,
    ) -> None:
        """`secret` keeps the states' ids from giving their tokens away."""
        self._recent, self._prefills = recent, prefills
        self.states = states = LearnedStates(recent, residency, caching.block, tokens_per_byte)
        residency.guest_worth = lambda name, tier: self._worth(name, tier) or 0
        residency.guest_has_gone = self._note_eviction
        self._fingerprint, self._caching, self._secret = fingerprint, caching, secret
        self.lessons = Lessons(prefills, states, planner)
        self.checkpoints: dict[str, int] = {}
        """Where vLLM is to keep a recurrent state, by request. 0 asks for none."""
        self._has_unwanted = False

    @optional
    def match(self, request: Request, registered: int) -> Entry | Wait | Miss | None:
        """For a client's request, of which a registered state serves `registered` tokens.

        A `Miss` says why a state cannot serve it.
        """
        if len(request.tokens) <= MIN_TOKENS:
            return None
        self.lessons.end(request.id)
        sighting = self._recent.see(request)
        best, why_not = self._best(request, sighting, registered)
        already = registered if best is None else best.entry.length
        # The request is recorded only if it could teach something: it has room for a longer state
        # on the grid, or the state that serves it is still new or has yet to reach its exact token.
        last_step = len(sighting.tokens) // TOKEN_BYTES // GRID * GRID
        is_settled = best is None or (best.is_exact and best.hits >= Outlook.MOST)
        if last_step >= already + MIN_DEEPER or not is_settled:
            # Another connector's load may yet fail, and leave a teacher with a wrong state.
            sighting.can_pause = request.can_pause and not request.elsewhere
            teacher = self._learn(request, sighting, best, already)
            if teacher and teacher != request.id and self.lessons.waits_for(teacher, request.id):
                return Wait.LESSON
        return why_not if best is None else best.entry

    @optional
    def peek(self, request: Request, registered: int) -> Entry | Miss | None:
        """As `match`, for a trial, which teaches nothing and is not recorded."""
        best, why_not = self._best(request, self._recent.glance(request), registered)
        return why_not if best is None else best.entry

    @optional
    def hit(self, entry: Entry, tokens: int) -> None:
        state = self.states.by_id[entry.revision]
        state.hits += 1
        state.last_hit = time.monotonic()
        state.tokens_saved += tokens
        state.usage.count(state.scope.now, self._recent.step)

    @optional
    def order(self, step: Step, orders: Orders) -> None:
        self._recent.step += 1
        self.lessons.order(step, orders)

    def finish(self, request: str) -> None:
        self.lessons.end(request)
        self.checkpoints.pop(request, None)

    def forget(self, state: Learned) -> None:
        """With every longer state that starts with it. Any thread may ask."""
        for each in self.states.by_id.copy().values():
            each.is_unwanted |= each.starts_with(state)
        self._has_unwanted = True

    def forget_all(self) -> None:
        """A stored state has new bytes. Any learned state, and any running request's cache, may
        have been computed from the old ones."""
        for state in self.states.by_id.values():
            state.is_unwanted = self._has_unwanted = True
        for request, sighting in self._recent.sightings.items():
            sighting.can_pause = False
            self.lessons.end(request)

    @optional
    def drop_unwanted(self) -> None:
        """Call only between steps. Their scopes' records go too, or they would be back at once."""
        if self._has_unwanted:
            self._has_unwanted = False
            for state in [each for each in self.states.by_id.values() if each.is_unwanted]:
                self.states.drop(state)
                self._recent.clear(state.scope)
                for teacher, lesson in list(self.lessons.by_teacher.items()):
                    if lesson.state.starts_with(state):
                        self.lessons.end(teacher)

    @optional
    def _worth(self, name: str, tier: Tier) -> float:
        return self.states.worth(self.states.by_id[name], tier)

    @optional
    def _note_eviction(self, name: str) -> None:
        self.states.note_eviction(name)

    def _best(
        self, request: Request, sighting: Sighting, registered: int
    ) -> tuple[Learned | None, Miss | None]:
        best, why_not, already = None, None, registered
        for state in reversed(self.states.matches(sighting.scope, sighting.tokens)):
            length = state.entry.length
            if length == registered:  # it has been kept
                state.is_unwanted = self._has_unwanted = True
            if state.is_unwanted or length < registered:
                continue
            if not self._caching.can_resume(length, request.length):
                why_not = Miss.UNSCHEDULABLE
            elif self._caching.quicker_start(length, request.length) is not None:
                why_not = Miss.EXTRA_PASS
            elif request.local < state.start:
                why_not = Miss.BLOCKS_EVICTED
            else:
                state.already = already
                best, already = state, length
        return best, why_not

    def _learn(
        self, request: Request, sighting: Sighting, best: Learned | None, already: int
    ) -> str | None:
        """Returns the request that will pause for a state that this one shares, if any will."""
        served = max(already, request.local, request.elsewhere)
        if not sighting.is_recorded:
            visit = self._recent.record(sighting, served)
            self._take_note(request, sighting, visit)
            path = visit.path
        else:
            path = sighting.scope.tree.find(sighting.tokens)
        if sighting.shared < GRID:
            return None
        upcoming, teacher = self.lessons.upcoming(sighting)
        if upcoming > served and self._start_for(upcoming, request) == upcoming:
            return teacher
        state = self._coarse(request, sighting, path, max(served, _may_reach(best)), already)
        state = state or self._exact(request, sighting, path, best, already)
        return None if state is None else self._teach(state, request.id, sighting, best)

    def _take_note(self, request: Request, sighting: Sighting, visit: Visit) -> None:
        scope, fork, caching = sighting.scope, visit.fork, self._caching
        if fork.edge and not visit.is_next_turn:
            scope.outlook.note(fork.ways)
            if fork.ways == 2 and caching.whole_blocks(sighting.shared):
                scope.checkpoints.note_parting(fork)
            if fork.partings is not None:
                fork.partings.add(_tail(request, fork))
            length = self.states.crowded_out(visit.path) // TOKEN_BYTES
            sighting.crowded_out = length if request.local >= caching.whole_blocks(length) else 0
        # A salt may be made for one request alone, so its first gets no checkpoint.
        may_recur = scope.now > 1 or not request.traits.salt
        if self._fingerprint.recurrent and request.can_pause and may_recur:
            token = scope.checkpoints.choose(caching, request.length, sighting.shared)
            self.checkpoints[request.id] = token

    def _coarse(
        self, request: Request, sighting: Sighting, path: list[Node], served: int, already: int
    ) -> Learned | None:
        """The state on the grid that would save most, if any would save enough."""
        scope, chosen, most = sighting.scope, None, 0.0
        for node in path:
            if node.ways >= 2 and node.weight > 1 and node.end > served * TOKEN_BYTES:
                length = self._start_for(node.end // TOKEN_BYTES, request)
                chance = min(scope.outlook.more(node), 1)
                saving = chance * node.rate(scope.now) * gain(length, already, self._caching.block)
                if saving > most and self._is_useful(length, served + MIN_DEEPER, request):
                    chosen, most = (node, length), saving
        if chosen is None:
            return None
        node, length = chosen
        return self._state(sighting, node, length, already, node)

    def _exact(
        self,
        request: Request,
        sighting: Sighting,
        path: list[Node],
        best: Learned | None,
        already: int,
    ) -> Learned | None:
        node = next((each for each in reversed(path) if each.partings), None)
        if node is None or node.partings is None or already * TOKEN_BYTES > node.end:
            return None
        extra = node.partings.exact(sighting.tokens[: node.end], _tail(request, node))
        # A state is known by its tokens, so it cannot reach past those that were recorded.
        if extra is None or node.end + extra * TOKEN_BYTES > len(sighting.tokens):
            return None
        length = self._start_for(node.end // TOKEN_BYTES + extra, request)
        served = max(already, request.local, _may_reach(best))
        if best is not None and best.entry.length * TOKEN_BYTES == node.end:
            best.is_exact |= extra == 0
            if length <= already:
                return None
            state = self._state(sighting, node, length, best.already, best.usage)
        elif self._is_useful(length, served + MIN_GAIN, request):
            state = self._state(sighting, node, length, already, node)
        else:
            return None
        state.is_exact = True
        return state

    def _start_for(self, tokens: int, request: Request) -> int:
        """The last token up to here from which vLLM can go on with the request at no cost."""
        length = tokens - tokens % self._caching.chunk_alignment
        earlier = self._caching.quicker_start(length, request.length)
        length = length if earlier is None else earlier
        return length if self._caching.can_resume(length, request.length) else 0

    def _is_useful(self, length: int, shortest: int, request: Request) -> bool:
        if length < max(MIN_TOKENS, shortest):
            return False
        # What vLLM has, or will have once this request has run.
        own = [self._fingerprint.stock_tokens(length) if self._caching.block else 0]
        if request.reach is not None:
            own.append(request.reach())
        if (checkpoint := self._caching.checkpoint(request.length)) <= length:
            own.append(checkpoint)
        return length - max(own) >= MIN_GAIN

    def _state(
        self, sighting: Sighting, node: Node, length: int, already: int, past: Usage
    ) -> Learned:
        tokens = sighting.tokens[: length * TOKEN_BYTES]
        name = digest(ascii((self._secret, sighting.scope.key)).encode() + tokens)[:10]
        start = self._caching.whole_blocks(length - 1)
        size = shard_bytes(self._fingerprint.groups, length, start)
        entry, usage = Entry(name, NAME, tokens, len(tokens) // TOKEN_BYTES, size), Usage()
        usage.inherit(past)
        return Learned(sighting.scope, node, entry, start, already, usage)

    def _teach(
        self, state: Learned, request: str, sighting: Sighting, best: Learned | None
    ) -> str | None:
        """Have the earliest request that has not passed the state's end pause there."""
        running = self._running_teacher(state)
        has_teacher = running is not None or self.lessons.may_teach(request, sighting)
        if not has_teacher or state.entry.revision in self.states.by_id:
            return None
        uses = state.scope.outlook.more(state.usage) + (running is not None)
        if state.is_exact:
            uses = max(uses, _USES_OF_EXACT)
        replaces_best = state.is_exact and best is not None and best.node is state.node
        if not replaces_best and self.states.place_for(state, uses) is None:
            return None
        self.lessons.begin(running or request, Lesson(state, uses))
        return running or request

    def _running_teacher(self, state: Learned) -> str | None:
        for name, chunk in self._prefills.chunks.items():
            other = self._recent.sightings.get(name)
            if other is None or not self.lessons.may_teach(name, other):
                continue
            is_on_its_way = other.scope is state.scope and chunk.end <= state.entry.length
            is_shared = is_on_its_way and other.tokens.startswith(state.entry.tokens)
            if is_shared and self._keeps_last_block(name, other, state):
                return name
        return None

    def _keeps_last_block(self, teacher: str, sighting: Sighting, state: Learned) -> bool:
        """On stock, the newcomer would leave a recurrent state at its last shared block's end,
        which later requests may need. A hit skips that token, so the teacher must leave one."""
        near_its_end = self._caching.whole_blocks(len(sighting.tokens) // TOKEN_BYTES)
        return state.start in (0, near_its_end, self.checkpoints.get(teacher))


def _may_reach(state: Learned | None) -> int:
    """A state on the grid may yet move up to its exact token, anywhere in the next step."""
    return 0 if state is None or state.is_exact else state.entry.length + GRID - 1


def _tail(request: Request, node: Node) -> Tail:
    start, media = node.end // TOKEN_BYTES, request.traits.first_media_token
    if media is not None and media < start + GRID:
        return *request.tokens[start:media], request.traits.first_media
    return tuple(request.tokens[start : start + GRID])
