"""Getting a wanted state out of a client's own prefill, which pauses there for one step.

That client's request is the lesson's teacher. Workers run steps in order, so the state can serve
hits from the next step on.
"""

from collections import Counter
from typing import NamedTuple

from prefixstore.learning.learned import Learned, LearnedStates
from prefixstore.learning.recent import Sighting
from prefixstore.runtime.prefills import Prefills
from prefixstore.runtime.request import Request
from prefixstore.transfer.orders import Orders
from prefixstore.transfer.plan import CopyPlanner, Step

# Or nested prefixes would make a request wait for one lesson after another.
MOST_WAITS = 2


class Lesson(NamedTuple):
    state: Learned
    uses: float


class Lessons:
    def __init__(self, prefills: Prefills, states: LearnedStates, planner: CopyPlanner) -> None:
        self._prefills, self._states, self._planner = prefills, states, planner
        self.by_teacher: dict[Request, Lesson] = {}
        self.counts: Counter[str] = Counter()

    def may_teach(self, request: Request, pause: int) -> bool:
        # Another connector's load may yet fail, and leave it with a wrong state.
        is_sound = not (request.is_tainted or request.elsewhere)
        if request.pause or request.is_own or not (request.can_pause and is_sound):
            return False
        return self._prefills.caching.can_pause_at(pause, request.length)

    def begin(self, teacher: Request, lesson: Lesson) -> None:
        self.by_teacher[teacher] = lesson
        teacher.pause = lesson.state.entry.length

    def end(self, teacher: Request) -> None:
        del self.by_teacher[teacher]
        teacher.pause = 0

    def upcoming(self, sighting: Sighting) -> Request | None:
        """The running teacher that is on its way to the longest prefix of this request."""
        teachers = (each for each in self.by_teacher if self._is_on_its_way(each, sighting))
        return max(teachers, key=lambda each: each.pause, default=None)

    def waits_for(self, teacher: Request, request: Request) -> bool:
        if request.lesson_waits >= MOST_WAITS:
            return False
        request.lesson_waits += 1
        self._prefills.wait(request, teacher.pause)
        return True

    def order(self, step: Step, orders: Orders) -> None:
        """Call after the step's injections are planned. They read what a capture may displace."""
        for teacher, (state, uses) in list(self.by_teacher.items()):
            if (reached := self._prefills.reached(teacher.id, step)) is None:
                continue
            state.cost += step.tokens[teacher.id]
            if reached < (length := state.entry.length):
                continue
            self.end(teacher)
            pages = place = None
            if reached == length and state.entry.revision not in self._states.by_id:
                pages = self._planner.capture(length, step.tables(teacher.id), state.entry.start)
            if pages is not None:
                place = self._states.place_for(state, uses)
            if pages is None or place is None:
                self.counts["failed"] += 1
                continue
            state.continuation.compare(teacher.id, teacher.tokens, len(state.entry.tokens))
            self._states.add(state, *place)
            orders.learn.append((pages, place[0]))
            self.counts.update(built=1, build_tokens=state.cost)

    def _is_on_its_way(self, teacher: Request, sighting: Sighting) -> bool:
        chunk = self._prefills.chunks.get(teacher.id)
        is_before_pause = chunk is not None and chunk.end <= teacher.pause
        return is_before_pause and self.by_teacher[teacher].state.serves(sighting)
