"""Serving the states that an engine learns from its traffic, and letting them go.

Only a state's tail is held, which is what vLLM's whole blocks lack.
"""

import time
from collections import defaultdict
from typing import Literal

from prefixstore.control.caching import Caching
from prefixstore.learning.choosing import MIN_TOKENS
from prefixstore.learning.learned import NAME, Learned, LearnedStates
from prefixstore.learning.lessons import Lessons
from prefixstore.learning.recent import Recent, Sighting
from prefixstore.learning.usage import Outlook
from prefixstore.learning.wanted import WantedStates
from prefixstore.runtime.catalog import Entry
from prefixstore.runtime.eligibility import Miss, Wait
from prefixstore.runtime.optional import OptionalPart, optional
from prefixstore.runtime.prefills import Prefills
from prefixstore.runtime.request import Request
from prefixstore.runtime.residency import Residency
from prefixstore.store.records import TOKEN_BYTES, Fingerprint
from prefixstore.transfer.orders import Orders, Tier
from prefixstore.transfer.plan import CopyPlanner, Step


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
        self._recent, self._requests, self._caching = recent, prefills.requests, caching
        self.states = states = LearnedStates(recent, residency, caching.block, tokens_per_byte)
        residency.guest_worth = lambda name, tier: self._worth(name, tier) or 0
        residency.guest_has_gone = self._note_eviction
        self.lessons = lessons = Lessons(prefills, states, planner)
        self._wanted = WantedStates(recent, states, lessons, prefills, fingerprint, caching, secret)
        self._restricts_starts = caching.restricts_starts
        self._has_unwanted = False
        self._hit_in_this_step: list[Learned] = []

    @optional
    def match(
        self, request: Request, registered: int
    ) -> Entry | Literal[Wait.LESSON] | Miss | None:
        """A registered state serves `registered` tokens. A `Miss` says why no learned one can.

        A request of our own teaches nothing, and is not recorded.
        """
        if request.prompt_length <= MIN_TOKENS:
            return None
        sighting = request.sighting or self._see(request)
        best, why_not = self._best(request, sighting, registered, request.local)
        if request.is_own:
            return why_not if best is None else best.entry
        if request.pause:  # it is chosen anew at each lookup
            self.lessons.end(request)
        already = registered if best is None else best.entry.length
        # The request is recorded only if it could teach something: it has room for a longer state,
        # or the state that serves it is still new.
        is_new = best is not None and best.hits < Outlook.MOST
        if sighting.has_room_after(already) or is_new:
            teacher = self._wanted.teacher_for(request, sighting, already)
            if teacher and teacher is not request and self.lessons.waits_for(teacher, request):
                return Wait.LESSON
        return why_not if best is None else best.entry

    @optional
    def likely_hit(self, request: Request, registered: int, local: int) -> Entry | None:
        """The state that `match` would find."""
        best, _ = self._best(request, request.sighting or self._see(request), registered, local)
        return None if best is None else best.entry

    @optional
    def count(self, clients: list[Request]) -> None:
        """Those in their first step."""
        hits = defaultdict(list)
        for request in clients:
            if isinstance(request.verdict, Entry) and request.verdict.name == NAME:
                hits[request.verdict.revision].append(request)
        for name, requests in hits.items():
            state = self.states.by_id[name]
            state.hits += len(requests)
            state.last_hit = time.monotonic()
            state.tokens_saved += sum(each.supplied for each in requests)
            state.usage.count(state.scope.now, self._recent.step, len(requests))
            for each in requests:
                state.continuation.compare(each.id, each.tokens, len(state.entry.tokens))
                if self._caching.unit:
                    state.note_stock_checkpoint(self._caching.checkpoint(each.length))
            self._hit_in_this_step.append(state)

    @optional
    def order(self, step: Step, orders: Orders) -> None:
        """Call after the step's injections are planned, as it may drop the states they read."""
        self._recent.step += 1
        while self._hit_in_this_step:
            self.states.drop_if_it_is_a_loss(self._hit_in_this_step.pop())
        self.lessons.order(step, orders)

    def forget(self, state: Learned) -> None:
        """With every longer state that starts with it. Any thread may ask."""
        for each in self.states.by_id.copy().values():
            each.is_unwanted |= each.starts_with(state)
        self._has_unwanted = True

    def forget_all(self) -> None:
        """With what running requests would go on to teach."""
        for state in self.states.by_id.values():
            state.is_unwanted = self._has_unwanted = True
        for request in self._requests.values():
            self.distrust(request)
        self.states.forget_crowded_out()

    def distrust(self, request: Request) -> None:
        """Take no state from what it has computed."""
        request.is_tainted = True
        if request in self.lessons.by_teacher:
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

    def _see(self, request: Request) -> Sighting:
        request.sighting = self._recent.see(request.tokens, request.traits, not request.is_own)
        return request.sighting

    def _best(
        self, request: Request, sighting: Sighting, registered: int, local: int
    ) -> tuple[Learned | None, Miss | None]:
        if (index := self.states.by_scope.get(sighting.scope)) is None:
            return None, None
        best, why_not, already = None, None, registered
        for state in reversed(index.matches(sighting.tokens)):
            length = state.entry.length
            if length == registered:  # it has been kept
                state.is_unwanted = self._has_unwanted = True
            is_at_a_place = sighting.places.has(length * TOKEN_BYTES)
            if state.is_unwanted or length < registered or not is_at_a_place:
                continue
            if self._restricts_starts and (obstacle := self._obstacle(length, request)):
                why_not = obstacle
            elif local < state.start:
                why_not = Miss.BLOCKS_EVICTED
            else:
                state.already = already
                best, already = state, length
        return best, why_not

    def _obstacle(self, start: int, request: Request) -> Miss | None:
        if not self._caching.can_resume(start, request.length):
            return Miss.UNSCHEDULABLE
        is_slower = self._caching.quicker_start(start, request.length) is not None
        return Miss.EXTRA_PASS if is_slower else None
