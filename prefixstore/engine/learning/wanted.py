"""Deciding which new state a request shows to be worth having, and who could pause for it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from prefixstore.engine.learning.branches import Node
from prefixstore.engine.learning.choosing import MIN_DEEPER, MIN_TOKENS, gain
from prefixstore.engine.learning.learned import Continuation, Learned, LearnedStates
from prefixstore.engine.learning.lessons import Lesson, Proposal, Teacher
from prefixstore.engine.learning.places import Places, may_end_at
from prefixstore.engine.learning.request_history import HistoryEntry, RequestHistory
from prefixstore.engine.learning.usage import Usage
from prefixstore.engine.states.catalog import LEARNED, Entry
from prefixstore.engine.view import RequestView
from prefixstore.protocol.caching import Caching
from prefixstore.protocol.media import media_before
from prefixstore.store.pages import shard_bytes
from prefixstore.store.records import TOKEN_BYTES, Fingerprint, digest

# What a state must save each request beyond vLLM's own cache.
MIN_GAIN = 8


@dataclass
class WantedStates:
    _history: RequestHistory
    _states: LearnedStates
    _fingerprint: Fingerprint
    _caching: Caching
    _server_id: str
    """It keeps the states' ids from giving their tokens away."""

    def propose(
        self,
        view: RequestView,
        history_entry: HistoryEntry,
        state_tokens: int,
        lessons: Mapping[str, Lesson],
        running: Iterable[Teacher],
        may_teach: bool,
    ) -> Proposal | None:
        """As `Learner.propose`, for a request whose longest state now has `state_tokens`."""
        cached_tokens = max(state_tokens, view.local_tokens, view.other_connectors_tokens)
        if history_entry.is_recorded:
            path = history_entry.scope.tree.find(history_entry.key, history_entry.places)
        else:
            path = self._record(view, history_entry, cached_tokens)
        if history_entry.shared < MIN_TOKENS:
            return None
        if under_way := self._lesson_under_way(view, history_entry, lessons, cached_tokens):
            return under_way
        state = self._best_new_state(view, history_entry, path, cached_tokens, state_tokens)
        if state is None or state.entry.revision in self._states.by_id:
            return None
        teacher = self._running_teacher(state, running)
        if teacher is None and may_teach:
            teacher = view if self._caching.can_pause_at(state.entry.length, view.length) else None
        return None if teacher is None else self._if_worth_it(state, teacher, view)

    def _record(
        self, view: RequestView, history_entry: HistoryEntry, cached_tokens: int
    ) -> list[Node]:
        visit = self._history.record(history_entry, cached_tokens)
        scope, fork, caching = history_entry.scope, visit.fork, self._caching
        if fork.edge and not visit.is_next_turn:
            scope.forecast.note(fork.ways)
            if fork.ways == 2 and caching.whole_blocks(history_entry.shared):
                scope.checkpoints.note_fork(fork)
            length = self._states.crowded_out(visit.path) // TOKEN_BYTES
            has_its_blocks = view.local_tokens >= caching.whole_blocks(length)
            history_entry.crowded_out = length if has_its_blocks else 0
        # A salt may be made for one request alone, so its first gets no checkpoint.
        may_recur = scope.now > 1 or not view.traits.salt
        if self._fingerprint.recurrent and view.can_pause and may_recur:
            history_entry.checkpoint = scope.checkpoints.choose(
                caching, view.length, history_entry.shared
            )
        return visit.path

    def _lesson_under_way(
        self,
        view: RequestView,
        history_entry: HistoryEntry,
        lessons: Mapping[str, Lesson],
        cached_tokens: int,
    ) -> Proposal | None:
        """The one for the longest prefix of this request, if the request would gain by it."""
        if not lessons:
            return None
        its_own = (
            Proposal(teacher_id, lesson)
            for teacher_id, lesson in lessons.items()
            if lesson.state.serves(view, history_entry)
        )
        longest = max(its_own, key=lambda each: each.lesson.pause, default=None)
        if longest is None or (pause := longest.lesson.pause) <= cached_tokens:
            return None
        return longest if self._start_for(pause, view) == pause else None

    def _best_new_state(
        self,
        view: RequestView,
        history_entry: HistoryEntry,
        path: list[Node],
        cached_tokens: int,
        state_tokens: int,
    ) -> Learned | None:
        """The one that would save most, if any would save enough."""
        scope, chosen, most = history_entry.scope, None, 0.0
        for node in path:
            if node.ways >= 2 and node.weight > 1 and node.end > cached_tokens * TOKEN_BYTES:
                length = self._start_for(node.end // TOKEN_BYTES, view)
                hits = min(scope.forecast.more_requests(node), 1) * node.rate(scope.now)
                saving = hits * gain(length, state_tokens, self._caching.block)
                if saving > most and self._is_useful(
                    length, cached_tokens, view, history_entry.places
                ):
                    chosen, most = (node, length), saving
        if chosen is None:
            return None
        node, length = chosen
        return self._state(view, history_entry, node, length, state_tokens)

    def _start_for(self, tokens: int, view: RequestView) -> int:
        """The last token up to here from which vLLM can go on with the request at no cost."""
        length = tokens - tokens % self._caching.chunk_alignment
        earlier = self._caching.quicker_start(length, view.length, view.traits.media)
        length = length if earlier is None else earlier
        return length if self._caching.can_resume(length, view.length) else 0

    def _is_useful(
        self, length: int, cached_tokens: int, view: RequestView, places: Places
    ) -> bool:
        # A system prompt gets its exact state, however little that adds to a shorter one.
        deeper = 1 if length * TOKEN_BYTES in places.others else MIN_DEEPER
        if length < max(MIN_TOKENS, cached_tokens + deeper):
            return False
        if not may_end_at(view, length, self._history.user_header):
            return False
        # What vLLM has, or will have once this request has run.
        own = [self._fingerprint.stock_tokens(length) if self._caching.block else 0]
        if self._caching.unit:
            own.append(view.local_hit())
        if (checkpoint := self._caching.checkpoint(view.length)) <= length:
            own.append(checkpoint)
        return length - max(own) >= MIN_GAIN

    def _state(
        self,
        view: RequestView,
        history_entry: HistoryEntry,
        node: Node,
        length: int,
        shorter_state: int,
    ) -> Learned:
        scope, end = history_entry.scope, length * TOKEN_BYTES
        tokens, key = view.tokens[:end], history_entry.key[:end]
        name = digest(ascii((self._server_id, scope.key)).encode() + key)[:10]
        start = self._caching.whole_blocks(length - 1)
        size = shard_bytes(self._fingerprint.groups, length, start)
        entry, usage = Entry(name, LEARNED, tokens, length, size, start=start), Usage()
        usage.inherit(node)
        continuation = Continuation(view.id, _text_after(length, view, history_entry, node))
        media = media_before(view.traits.media, length)
        return Learned(scope, node, entry, key, media, shorter_state, usage, continuation)

    def _running_teacher(self, state: Learned, running: Iterable[Teacher]) -> RequestView | None:
        """The earliest that has not passed the state's end."""
        pause = state.entry.length
        for view, history_entry, chunk_end in running:
            if chunk_end > pause or not state.serves(view, history_entry):
                continue
            # On stock, the newcomer would leave a recurrent state at its last shared block's end,
            # which later requests may need. A hit skips that token, so the teacher must leave one.
            near_its_end = self._caching.whole_blocks(len(history_entry.key) // TOKEN_BYTES)
            leaves_one = state.entry.start in (0, near_its_end, history_entry.checkpoint)
            if leaves_one and self._caching.can_pause_at(pause, view.length):
                return view
        return None

    def _if_worth_it(
        self, state: Learned, teacher: RequestView, view: RequestView
    ) -> Proposal | None:
        if self._caching.unit:
            state.note_stock_checkpoint(view.local_hit())
            state.note_stock_checkpoint(self._caching.checkpoint(view.length))
        # If another teaches, this request is the first hit.
        expected_hits = state.scope.forecast.more_requests(state.usage) + (teacher is not view)
        if self._states.place_for(state, expected_hits) is None:
            return None
        return Proposal(teacher.id, Lesson(state, expected_hits))


def _text_after(length: int, view: RequestView, history_entry: HistoryEntry, node: Node) -> bytes:
    """The tokens past a state that its requests may share too. They end before the next place,
    unless a turn or an image has ended them, and before the next image."""
    places = history_entry.places
    most_shared = node.end if node.end in places.others else places.after(node.end)
    images = (each.offset * TOKEN_BYTES for each in view.traits.media if each.offset >= length)
    return view.tokens[length * TOKEN_BYTES : min(most_shared, len(history_entry.key), *images)]
