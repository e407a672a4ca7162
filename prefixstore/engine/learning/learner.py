"""The states that an engine learns from its traffic: proposing them, and letting them go.

Only a state's tail is held, which is what vLLM's whole blocks lack. The learner changes no request.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from prefixstore.engine.admission import Admission
from prefixstore.engine.counters import Counters
from prefixstore.engine.learning.choosing import MIN_TOKENS
from prefixstore.engine.learning.learned import Learned, LearnedStates
from prefixstore.engine.learning.lessons import Lesson, Proposal, Teacher
from prefixstore.engine.learning.places import may_end_at
from prefixstore.engine.learning.request_history import HistoryEntry, RequestHistory
from prefixstore.engine.learning.usage import Forecast
from prefixstore.engine.learning.wanted import WantedStates
from prefixstore.engine.optional import OptionalPart, optional
from prefixstore.engine.states.candidates import Candidates
from prefixstore.engine.states.catalog import LEARNED, Entry
from prefixstore.engine.states.copy_plan import CopyPlanner, Step
from prefixstore.engine.states.residency import Residency
from prefixstore.engine.view import RequestView
from prefixstore.protocol.orders import Orders, Tier
from prefixstore.protocol.tickets import EngineFacts


class Learner(OptionalPart):
    part = "learning"

    def __init__(
        self,
        history: RequestHistory,
        residency: Residency,
        tokens_per_byte: float,
        planner: CopyPlanner,
        engine: EngineFacts,
        server_id: str,
        counters: Counters,
    ) -> None:
        self._history, self._residency = history, residency
        self._planner, self._caching = planner, engine.caching
        self.states = LearnedStates(history, residency, engine.caching.block, tokens_per_byte)
        self._wanted = WantedStates(
            history, self.states, engine.fingerprint, engine.caching, server_id
        )
        self._counters = counters
        self._has_unwanted = False
        self._hit_in_this_step: list[Learned] = []

    @optional
    def matches(self, view: RequestView) -> list[Entry]:
        """The states that the request may use, longest first. This changes nothing."""
        return [
            state.entry
            for state in self.states.starting(view)
            if not state.is_unwanted and self._may_hit(view, state.entry.length)
        ]

    @optional
    def see(self, view: RequestView) -> HistoryEntry | None:
        """Call once for each client's request. None says that it is too short to learn from."""
        if view.prompt_length <= MIN_TOKENS:
            return None
        return self._history.see(view)

    @optional
    def propose(
        self,
        view: RequestView,
        history_entry: HistoryEntry,
        candidates: Candidates,
        lessons: Mapping[str, Lesson],
        running: Iterable[Teacher],
        may_teach: bool,
    ) -> Proposal | None:
        """Record the request, and name a lesson that would give it a longer state, if one is worth
        it. That may be among the `lessons` under way, for one of the `running`, or for itself."""
        if stored := candidates.longest_stored:
            self._let_go_if_kept(view, stored)
        best, state_tokens = None, stored
        for entry in reversed(candidates.states):
            if entry.name == LEARNED and entry.start <= view.local_tokens:
                best = self.states.by_id[entry.revision]
                best.shorter_state, state_tokens = state_tokens, entry.length
        # The request is recorded only if it could teach something: it has room for a longer state,
        # or the state that serves it is still new.
        is_new = best is not None and best.hits < Forecast.MOST
        if not (is_new or history_entry.has_room_after(state_tokens)):
            return None
        return self._wanted.propose(view, history_entry, state_tokens, lessons, running, may_teach)

    @optional
    def count(self, clients: Sequence[Admission]) -> None:
        """Those in their first step."""
        hits = defaultdict(list)
        for each in clients:
            if isinstance(each.decision, Entry) and each.decision.name == LEARNED:
                hits[each.decision.revision].append(each)
        for name, admissions in hits.items():
            state = self.states.by_id[name]
            state.hits += len(admissions)
            state.last_hit = time.monotonic()
            state.usage.count(state.scope.now, self._history.step, len(admissions))
            for each in admissions:
                state.tokens_saved += each.external_tokens
                state.continuation.compare(each.view.id, each.view.tokens, len(state.entry.tokens))
                if self._caching.unit:
                    state.note_stock_checkpoint(self._caching.checkpoint(each.view.length))
            self._hit_in_this_step.append(state)

    @optional
    def end_step(self) -> None:
        """Call after the step's injections are planned, as it may drop the states they read."""
        self._history.step += 1
        while self._hit_in_this_step:
            self.states.drop_if_it_is_a_loss(self._hit_in_this_step.pop())

    @optional
    def follow(
        self, lesson: Lesson, teacher: RequestView, reached: int, step: Step, orders: Orders
    ) -> None:
        """This step takes the teacher to the token `reached`. Order the capture if that is the
        pause. Call after the step's injections are planned: they read what it may displace."""
        state = lesson.state
        state.cost += step.tokens[teacher.id]
        if reached < lesson.pause:
            return
        pages = place = None
        if reached == lesson.pause and state.entry.revision not in self.states.by_id:
            pages = self._planner.capture(reached, step.tables(teacher.id), state.entry.start)
        if pages is not None:
            place = self.states.place_for(state, lesson.expected_hits)
        if pages is None or place is None:
            self._counters.add("learn_builds", "failed", 1)
            return
        slot, in_the_way = place
        state.continuation.compare(teacher.id, teacher.tokens, len(state.entry.tokens))
        self._residency.add_learned(slot, in_the_way, owner=self)
        self.states.add(state)
        orders.learn.append((pages, slot))
        self._counters.add("learn_builds", "built", 1)
        self._counters.add("learn_build_tokens", "learned", state.cost)

    def forget(self, state: Learned) -> None:
        """With every longer state that starts with it. Any thread may ask."""
        for each in self.states.by_id.copy().values():
            each.is_unwanted |= each.starts_with(state)
        self._has_unwanted = True

    def forget_media(self) -> None:
        for state in self.states.by_id.values():
            if state.media:
                self._let_go(state)

    def forget_all(self) -> None:
        for state in self.states.by_id.values():
            self._let_go(state)
        self.states.forget_crowded_out()

    @optional
    def drop_unwanted(self) -> list[Learned]:
        """Call only between steps. Their scopes' histories go too, or they would soon be back."""
        if not self._has_unwanted:
            return []
        self._has_unwanted = False
        dropped = [each for each in self.states.by_id.values() if each.is_unwanted]
        for state in dropped:
            self.states.drop(state)
            self._history.clear(state.scope)
        return dropped

    # `Residency` asks these of the owner of a learned state.

    @optional
    def worth(self, name: str, tier: Tier) -> float:
        return self.states.worth(self.states.by_id[name], tier)

    @optional
    def note_eviction(self, name: str) -> None:
        self.states.note_eviction(name)

    def _may_hit(self, view: RequestView, length: int) -> bool:
        if view.is_internal:  # `verify` asks in text of a state that ends where an image began
            return length < view.prompt_length
        return may_end_at(view, length, self._history.user_header)

    def _let_go_if_kept(self, view: RequestView, stored: int) -> None:
        """A stored state with the same tokens makes a learned one needless."""
        for state in self.states.starting(view):
            if state.entry.length == stored:
                self._let_go(state)

    def _let_go(self, state: Learned) -> None:
        state.is_unwanted = True
        self._has_unwanted = True
