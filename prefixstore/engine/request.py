"""The one record of each request. Only `Scheduler` sees it, and it goes when the request does."""

import msgspec

from prefixstore.engine.admission import Decision
from prefixstore.engine.learning.lessons import Lesson
from prefixstore.engine.learning.request_history import HistoryEntry
from prefixstore.engine.view import RequestView


class Phase(msgspec.Struct, gc=False):
    """What both phases have. vLLM cuts a request's first chunk before it admits the request."""

    decision: Decision | None = None
    pause: int = 0
    """The token at which it is to end a chunk, or 0."""
    lesson: Lesson | None = None
    """The state that is to be captured there, if any."""
    may_teach: bool = False
    """Whether a state may be captured from what it computes."""
    steps_held_up: int = 0
    """How many steps in a row its hit or pause has kept it out of."""


class Waiting(Phase, gc=False):
    """A preemption starts this phase afresh."""

    is_as_on_stock: bool = False
    """Whether it is to get no hit and no pause, because those kept it from running."""
    may_share_blocks: bool = True
    """False once it has been given attention blocks for a state that then was not to be had."""
    lesson_waits: int = 0
    loading_since: float | None = None


class Running(Phase, gc=False):
    external_tokens: int = 0
    """Those that it took from us when it was admitted."""
    paused_at: int = 0
    """Where it last paused, or 0."""


class Request(msgspec.Struct, gc=False):
    view: RequestView
    """As of its last lookup."""
    phase: Waiting | Running
    history_entry: HistoryEntry | None = None
    """Its entry among the recent requests, once it has one."""
    is_counted: bool = False
    """It is counted once, though a preemption has it admitted again."""
    is_delayed: bool = False
    """Whether we have ever made it wait for another request, or shortened a chunk of it."""
