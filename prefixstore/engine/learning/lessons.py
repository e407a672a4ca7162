"""Getting a wanted state out of a client's own prefill, which pauses there for one step.

That client's request is the lesson's teacher. Workers run steps in order, so the state can serve
hits from the next step on.
"""

from typing import NamedTuple

from prefixstore.engine.learning.learned import Learned
from prefixstore.engine.learning.request_history import HistoryEntry
from prefixstore.engine.view import RequestView


class Lesson(NamedTuple):
    state: Learned
    expected_hits: float

    @property
    def pause(self) -> int:
        return self.state.entry.length


class Teacher(NamedTuple):
    """A request that could pause for a lesson."""

    view: RequestView
    history_entry: HistoryEntry
    chunk_end: int
    """How far this step takes it, so that any pause must come no earlier."""


class Proposal(NamedTuple):
    """That request should pause for this lesson, if it is not on its way to it already. If it is
    not the request that the learner was asked about, that one gains by waiting."""

    teacher_id: str
    lesson: Lesson
