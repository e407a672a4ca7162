"""Deciding which new state a request shows to be worth having, and who is to pause for it."""

from dataclasses import dataclass

from prefixstore.control.caching import Caching
from prefixstore.learning.branches import Node
from prefixstore.learning.choosing import MIN_DEEPER, MIN_TOKENS, gain
from prefixstore.learning.learned import NAME, Learned, LearnedStates
from prefixstore.learning.lessons import Lesson, Lessons
from prefixstore.learning.partings import GRID, Tail
from prefixstore.learning.recent import Recent, Sighting
from prefixstore.learning.usage import Usage
from prefixstore.runtime.catalog import Entry
from prefixstore.runtime.prefills import MOST_DELAY, Prefills
from prefixstore.runtime.request import Request
from prefixstore.store.records import TOKEN_BYTES, Fingerprint, digest, unpack_tokens
from prefixstore.transfer.pages import shard_bytes

# What a state must save each request beyond vLLM's own cache.
MIN_GAIN = 8
# A prefix that reaches its exact token is popular, and expected to get this many more hits.
_USES_OF_EXACT = 24


@dataclass
class WantedStates:
    _recent: Recent
    _states: LearnedStates
    _lessons: Lessons
    _prefills: Prefills
    _fingerprint: Fingerprint
    _caching: Caching
    _secret: str
    """It keeps the states' ids from giving their tokens away."""

    def teacher_for(
        self, request: Request, sighting: Sighting, best: Learned | None, already: int
    ) -> Request | None:
        """Record the request, which has `already` tokens from `best` or a stored state. Returns
        the one that will pause for a longer state that it shares, if any will."""
        served = max(already, request.local, request.elsewhere)
        if sighting.is_recorded:
            path = sighting.scope.tree.find(sighting.tokens)
        else:
            path = self._record(request, sighting, served)
        if request.delay >= MOST_DELAY - 1:  # its hit may take the last step
            request.checkpoint = 0
        if sighting.shared < GRID:
            return None
        teacher = self._lessons.upcoming(sighting)
        if teacher is not None and teacher.pause > served:
            suits_request = self._start_for(teacher.pause, request) == teacher.pause
            if suits_request:
                return teacher
        state = self._coarse(request, sighting, path, max(served, _may_reach(best)), already)
        state = state or self._exact(request, sighting, path, best, already)
        return None if state is None else self._teach(state, request, best, already)

    def _record(self, request: Request, sighting: Sighting, served: int) -> list[Node]:
        visit = self._recent.record(sighting, served)
        scope, fork, caching = sighting.scope, visit.fork, self._caching
        if fork.edge and not visit.is_next_turn:
            scope.outlook.note(fork.ways)
            if fork.ways == 2 and caching.whole_blocks(sighting.shared):
                scope.checkpoints.note_parting(fork)
            if fork.partings is not None:
                fork.partings.add(_tail(request, fork))
            length = self._states.crowded_out(visit.path) // TOKEN_BYTES
            sighting.crowded_out = length if request.local >= caching.whole_blocks(length) else 0
        # A salt may be made for one request alone, so its first gets no checkpoint.
        may_recur = scope.now > 1 or not request.traits.salt
        if self._fingerprint.recurrent and request.can_pause and may_recur:
            request.checkpoint = scope.checkpoints.choose(caching, request.length, sighting.shared)
        return visit.path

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
        extra = node.partings.exact(_tail(request, node))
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
        if self._caching.unit:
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
        self, state: Learned, request: Request, best: Learned | None, already: int
    ) -> Request | None:
        """Have the earliest request that has not passed the state's end pause there."""
        teacher = self._running_teacher(state)
        start = max(already, request.local)
        if teacher is None and self._lessons.may_teach(request, start, state.entry.length):
            teacher = request
        if teacher is None or state.entry.revision in self._states.by_id:
            return None
        if self._caching.unit:
            state.note_stock_checkpoint(request.reach())
            state.note_stock_checkpoint(self._caching.checkpoint(request.length))
        uses = state.scope.outlook.more(state.usage) + (teacher is not request)
        if state.is_exact:
            uses = max(uses, _USES_OF_EXACT)
        replaces_best = state.is_exact and best is not None and best.node is state.node
        if not replaces_best and self._states.place_for(state, uses) is None:
            return None
        self._lessons.begin(teacher, Lesson(state, uses))
        return teacher

    def _running_teacher(self, state: Learned) -> Request | None:
        pause = state.entry.length
        for chunk in self._prefills.chunks.values():
            other = chunk.request
            if other.sighting is None or chunk.end > pause or not state.serves(other.sighting):
                continue
            # On stock, the newcomer would leave a recurrent state at its last shared block's end,
            # which later requests may need. A hit skips that token, so the teacher must leave one.
            near_its_end = self._caching.whole_blocks(len(other.sighting.tokens) // TOKEN_BYTES)
            leaves_one = state.start in (0, near_its_end, other.checkpoint)
            if leaves_one and self._lessons.may_teach(other, chunk.end, pause, chunk.is_ours):
                return other
        return None


def _may_reach(state: Learned | None) -> int:
    """A state on the grid may yet move up to its exact token, anywhere in the next step."""
    return 0 if state is None or state.is_exact else state.entry.length + GRID - 1


def _tail(request: Request, node: Node) -> Tail:
    start, media = node.end // TOKEN_BYTES, request.traits.first_media_token
    tokens = unpack_tokens(request.tokens[node.end : node.end + GRID * TOKEN_BYTES])
    if media is not None and media < start + GRID:
        return *tokens[: media - start], request.traits.first_media
    return tuple(tokens)
