"""Getting a wanted state out of a client's own prefill, which pauses there for one step.

That client's request is the lesson's teacher. Workers run steps in order, so the state can serve
hits from the next step on.
"""

from collections import Counter
from typing import NamedTuple

from prefixstore.learning.learned import Learned, LearnedStates
from prefixstore.learning.recent import Sighting
from prefixstore.runtime.prefills import MOST_DELAY, Prefills
from prefixstore.transfer.orders import Orders
from prefixstore.transfer.plan import CopyPlanner, Step


class Lesson(NamedTuple):
    state: Learned
    uses: float


class Lessons:
    def __init__(self, prefills: Prefills, states: LearnedStates, planner: CopyPlanner) -> None:
        self._prefills, self._states, self._planner = prefills, states, planner
        self.by_teacher: dict[str, Lesson] = {}
        self.counts: Counter[str] = Counter()

    def begin(self, teacher: str, lesson: Lesson) -> None:
        self.by_teacher[teacher] = lesson
        self._prefills.pauses[teacher] = lesson.state.entry.length

    def end(self, teacher: str) -> None:
        if self.by_teacher.pop(teacher, None):
            del self._prefills.pauses[teacher]

    def upcoming(self, sighting: Sighting) -> tuple[int, str]:
        """The longest prefix of this request that a running teacher is on its way to, or 0, and
        that teacher."""
        lengths = ((self._on_its_way(each, sighting), each) for each in self.by_teacher)
        return max(lengths, default=(0, ""))

    def may_teach(self, request: str, sighting: Sighting) -> bool:
        """Only one that we have not delayed yet, so that lessons do not add up."""
        is_free = request not in self.by_teacher and not self._prefills.is_late(request)
        return sighting.can_pause and is_free

    def waits_for(self, teacher: str, request: str) -> bool:
        """The hit that follows may cost one more step, at the end of its block."""
        return self._prefills.waits_for(self._prefills.chunks[teacher], request, MOST_DELAY - 1)

    def order(self, step: Step, orders: Orders) -> None:
        """Call after the step's injections are planned. They read what a capture may displace."""
        for teacher, (state, uses) in list(self.by_teacher.items()):
            if (reached := self._prefills.reached(teacher, step)) is None:
                continue
            state.cost += step.tokens[teacher]
            if reached < (length := state.entry.length):
                continue
            self.end(teacher)
            self._prefills.delays[teacher] = MOST_DELAY
            pages = place = None
            if reached == length and state.entry.revision not in self._states.by_id:
                pages = self._planner.capture(length, step.tables(teacher), state.start)
            if pages is not None:
                self._make_way(state)
                place = self._states.place_for(state, uses)
            if pages is None or place is None:
                self.counts["failed"] += 1
                continue
            self._states.add(state, *place)
            orders.learn.append((pages, place[0]))
            self.counts.update(built=1, build_tokens=state.cost)

    def _on_its_way(self, teacher: str, sighting: Sighting) -> int:
        state, chunk = self.by_teacher[teacher].state, self._prefills.chunks.get(teacher)
        is_shared = state.scope is sighting.scope and sighting.tokens.startswith(state.entry.tokens)
        return state.entry.length if is_shared and chunk and chunk.end <= state.entry.length else 0

    def _make_way(self, state: Learned) -> None:
        """An exact state replaces the others of its step that it could stand in for."""
        if not state.is_exact:
            return
        state.node.weight = 0
        for other in [each for each in self._states.by_id.values() if each.node is state.node]:
            if state.starts_with(other) or other.starts_with(state):
                state.hits += other.hits
                state.last_hit = max(state.last_hit, other.last_hit)
                state.tokens_saved += other.tokens_saved
                state.cost += other.cost
                self._states.drop(other)
