"""Serving the states that an engine learns from its traffic, and letting them go.

Only a state's tail is held, which is what vLLM's whole blocks lack.
"""

import time
from collections import defaultdict
from collections.abc import Sequence

from prefixstore.control.caching import Caching
from prefixstore.learning.choosing import MIN_TOKENS
from prefixstore.learning.learned import NAME, Learned, LearnedStates
from prefixstore.learning.lessons import Lessons
from prefixstore.learning.recent import Recent
from prefixstore.learning.usage import Outlook
from prefixstore.learning.wanted import WantedStates
from prefixstore.runtime.catalog import Entry
from prefixstore.runtime.optional import OptionalPart, optional
from prefixstore.runtime.prefills import Prefills
from prefixstore.runtime.request import Request
from prefixstore.runtime.residency import Residency
from prefixstore.store.records import Fingerprint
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
        self._has_unwanted = False
        self._hit_in_this_step: list[Learned] = []

    @optional
    def matches(self, request: Request) -> list[Entry]:
        """The states that the request may use, longest first. This changes nothing."""
        tokens, traits = request.tokens, request.traits
        return [
            state.entry
            for state in self.states.starting(traits.scope, tokens)
            if not state.is_unwanted and self._recent.may_end_at(tokens, traits, state.entry.length)
        ]

    @optional
    def observe(self, request: Request, usable: Sequence[Entry], stored: int) -> bool:
        """Record a client's request, and have one teach if that is worth it. The request could hit
        the `usable` states, and matches a stored one of `stored` tokens. Returns whether it should
        wait for another's lesson."""
        if request.prompt_length <= MIN_TOKENS:
            return False
        if request.sighting is None:
            request.sighting = self._recent.see(request.tokens, request.traits)
        if request.pause:  # it is chosen anew at each lookup
            self.lessons.end(request)
        if stored:
            self._let_go_if_kept(request, stored)
        best, already = None, stored
        for entry in reversed(usable):
            if entry.name == NAME:
                best = self.states.by_id[entry.revision]
                best.already, already = already, entry.length
        # The request is recorded only if it could teach something: it has room for a longer state,
        # or the state that serves it is still new.
        is_new = best is not None and best.hits < Outlook.MOST
        if not (request.sighting.has_room_after(already) or is_new):
            return False
        teacher = self._wanted.teacher_for(request, request.sighting, already)
        is_another = teacher is not None and teacher is not request
        return is_another and teacher is not None and self.lessons.waits_for(teacher, request)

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

    def _let_go_if_kept(self, request: Request, stored: int) -> None:
        """A stored state with the same tokens makes a learned one needless."""
        for state in self.states.starting(request.traits.scope, request.tokens):
            if state.entry.length == stored:
                state.is_unwanted = self._has_unwanted = True
