"""Deciding which new state a request shows to be worth having, and who is to pause for it."""

from dataclasses import dataclass

from prefixstore.control.caching import Caching
from prefixstore.learning.branches import Node
from prefixstore.learning.choosing import MIN_DEEPER, MIN_TOKENS, gain
from prefixstore.learning.learned import NAME, Continuation, Learned, LearnedStates
from prefixstore.learning.lessons import Lesson, Lessons
from prefixstore.learning.places import Places
from prefixstore.learning.recent import Recent, Sighting
from prefixstore.learning.usage import Usage
from prefixstore.runtime.catalog import Entry
from prefixstore.runtime.prefills import Prefills
from prefixstore.runtime.request import Request
from prefixstore.store.records import TOKEN_BYTES, Fingerprint, digest
from prefixstore.transfer.pages import shard_bytes

# What a state must save each request beyond vLLM's own cache.
MIN_GAIN = 8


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

    def teacher_for(self, request: Request, sighting: Sighting, already: int) -> Request | None:
        """Record the request, which has `already` tokens from a learned or stored state. Returns
        the one that will pause for a longer state that it shares, if any will."""
        served = max(already, request.local, request.elsewhere)
        if sighting.is_recorded:
            path = sighting.scope.tree.find(sighting.tokens, sighting.places)
        else:
            path = self._record(request, sighting, served)
        if sighting.shared < MIN_TOKENS:
            return None
        teacher = self._lessons.upcoming(sighting)
        if teacher is not None and teacher.pause > served:
            suits_request = self._start_for(teacher.pause, request) == teacher.pause
            if suits_request:
                return teacher
        state = self._best_new_state(request, sighting, path, served, already)
        return None if state is None else self._teach(state, request)

    def _record(self, request: Request, sighting: Sighting, served: int) -> list[Node]:
        visit = self._recent.record(sighting, served)
        scope, fork, caching = sighting.scope, visit.fork, self._caching
        if fork.edge and not visit.is_next_turn:
            scope.outlook.note(fork.ways)
            if fork.ways == 2 and caching.whole_blocks(sighting.shared):
                scope.checkpoints.note_parting(fork)
            length = self._states.crowded_out(visit.path) // TOKEN_BYTES
            sighting.crowded_out = length if request.local >= caching.whole_blocks(length) else 0
        # A salt may be made for one request alone, so its first gets no checkpoint.
        may_recur = scope.now > 1 or not request.traits.salt
        if self._fingerprint.recurrent and request.can_pause and may_recur:
            request.checkpoint = scope.checkpoints.choose(caching, request.length, sighting.shared)
        return visit.path

    def _best_new_state(
        self, request: Request, sighting: Sighting, path: list[Node], served: int, already: int
    ) -> Learned | None:
        """The one that would save most, if any would save enough."""
        scope, chosen, most = sighting.scope, None, 0.0
        for node in path:
            if node.ways >= 2 and node.weight > 1 and node.end > served * TOKEN_BYTES:
                length = self._start_for(node.end // TOKEN_BYTES, request)
                chance = min(scope.outlook.more(node), 1)
                saving = chance * node.rate(scope.now) * gain(length, already, self._caching.block)
                if saving > most and self._is_useful(length, served, request, sighting.places):
                    chosen, most = (node, length), saving
        if chosen is None:
            return None
        node, length = chosen
        return self._state(request, sighting, node, length, already)

    def _start_for(self, tokens: int, request: Request) -> int:
        """The last token up to here from which vLLM can go on with the request at no cost."""
        length = tokens - tokens % self._caching.chunk_alignment
        earlier = self._caching.quicker_start(length, request.length)
        length = length if earlier is None else earlier
        return length if self._caching.can_resume(length, request.length) else 0

    def _is_useful(self, length: int, served: int, request: Request, places: Places) -> bool:
        # A system prompt gets its exact state, however little that adds to a shorter one.
        deeper = 1 if length * TOKEN_BYTES in places.others else MIN_DEEPER
        if length < max(MIN_TOKENS, served + deeper) or not places.has(length * TOKEN_BYTES):
            return False
        # What vLLM has, or will have once this request has run.
        own = [self._fingerprint.stock_tokens(length) if self._caching.block else 0]
        if self._caching.unit:
            own.append(request.reach())
        if (checkpoint := self._caching.checkpoint(request.length)) <= length:
            own.append(checkpoint)
        return length - max(own) >= MIN_GAIN

    def _state(
        self, request: Request, sighting: Sighting, node: Node, length: int, already: int
    ) -> Learned:
        tokens = sighting.tokens[: length * TOKEN_BYTES]
        name = digest(ascii((self._secret, sighting.scope.key)).encode() + tokens)[:10]
        start = self._caching.whole_blocks(length - 1)
        size = shard_bytes(self._fingerprint.groups, length, start)
        entry, usage = Entry(name, NAME, tokens, length, size, start=start), Usage()
        usage.inherit(node)
        # What requests share ends somewhere before the next place, unless a turn or image ends it.
        places = sighting.places
        most_shared = node.end if node.end in places.others else places.after(node.end)
        continuation = Continuation(request.id, sighting.tokens[len(tokens) : most_shared])
        return Learned(sighting.scope, node, entry, already, usage, continuation)

    def _teach(self, state: Learned, request: Request) -> Request | None:
        """Have the earliest request that has not passed the state's end pause there."""
        teacher = self._running_teacher(state)
        if teacher is None and self._lessons.may_teach(request, state.entry.length):
            teacher = request
        if teacher is None or state.entry.revision in self._states.by_id:
            return None
        if self._caching.unit:
            state.note_stock_checkpoint(request.reach())
            state.note_stock_checkpoint(self._caching.checkpoint(request.length))
        uses = state.scope.outlook.more(state.usage) + (teacher is not request)
        if self._states.place_for(state, uses) is None:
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
            leaves_one = state.entry.start in (0, near_its_end, other.checkpoint)
            if leaves_one and self._lessons.may_teach(other, pause):
                return other
        return None
