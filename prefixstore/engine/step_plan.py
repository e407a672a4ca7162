"""What has been decided so far in one step. Each step starts with a new plan.

`Scheduler` alone writes it. Our subclass of vLLM's scheduler reads it, and applies it.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from prefixstore.engine.learning.lessons import Lesson
from prefixstore.engine.states.candidates import Candidates


class Chunk(NamedTuple):
    """A part of a prefill that leaves some of it for a later step."""

    start: int
    end: int
    is_shortened: bool
    """Whether we may have made it short: by a hit, a pause or a checkpoint."""
    is_running: bool
    """Whether vLLM admitted the request in an earlier step."""


class Reservation(NamedTuple):
    """Later requests must leave free the blocks that this one still needs."""

    request_id: str
    spared_blocks: int
    """So many fewer than it needs in all."""


class SharedBlocks(NamedTuple):
    """Attention blocks that a request was given with no recurrent state, in the hope of a hit."""

    tokens: int
    candidates: Candidates


@dataclass(slots=True)
class StepPlan:
    restarts: list[str] = field(default_factory=list)
    """Running requests that are to be preempted first, so that they run as on stock."""
    has_begun: bool = False
    shared_blocks: dict[str, SharedBlocks] = field(default_factory=dict)
    last_looked_up: str | None = None
    with_hit_or_pause: list[str] = field(default_factory=list)
    """The requests that vLLM has considered with a hit or a pause of ours."""
    checkpoints: dict[str, int] = field(default_factory=dict)
    """By request, a token at which vLLM is to keep a recurrent state for later ones."""
    waiters: list[str] = field(default_factory=list)
    """The requests that we make wait. Each keeps its slot."""
    chunks: dict[str, Chunk] = field(default_factory=dict)
    """By request, in the order in which vLLM took them."""
    by_next_block: dict[Hashable, str] = field(default_factory=dict)
    """Those requests, by the hash of the first block that each leaves for a later step."""
    lessons: dict[str, Lesson] = field(default_factory=dict)
    """Those of them that are on their way to a pause for a new state."""
    reservations: list[Reservation] = field(default_factory=list)
    extra_blocks: int = 0
    """Kept free besides, for the recurrent states of prefills that we have shortened."""

    def is_latest_waiter(self, request_id: str) -> bool:
        """vLLM is done with one request before it considers the next, so only that can change."""
        return bool(self.waiters) and self.waiters[-1] == request_id
