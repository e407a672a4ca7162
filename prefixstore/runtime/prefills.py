"""The prefills that a step leaves unfinished: pausing them, and making their siblings wait.

Our subclass of vLLM's scheduler reports each such chunk here before it is scheduled.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from prefixstore.control.caching import NO_CACHING
from prefixstore.runtime.eligibility import Request
from prefixstore.transfer.plan import Step

CANNOT_PAUSE = (
    "Nothing is learned, as vLLM did not take prefixstore's scheduler class. Unset "
    "VLLM_KV_CACHE_LAYOUT, and derive any --scheduler-cls from vLLM's own scheduler."
)
# vLLM may leave a request out of a step because of its pause. After this many such steps in a row,
# the request is offered once without the pause.
_TRIES = 2
# The most steps that a request waits for chunks that we have shortened.
MOST_DELAY = 3


class Chunk(NamedTuple):
    start: int
    end: int
    is_ours: bool
    """Whether it is short because of a hit or a pause."""
    is_late: bool
    """Whether its request has lost a step before."""


class Prefills:
    def __init__(self) -> None:
        self.is_on = False
        """Whether the engine has our scheduler class. Without it, nothing pauses or waits."""
        self.caching = NO_CACHING
        self.pauses: dict[str, int] = {}
        """The token at which each of these requests is to end a chunk."""
        self.chunks: dict[str, Chunk] = {}
        """Those of this step, the earliest request first."""
        self.delays: dict[str, int] = {}
        """How many steps each request has lost to waiting or pausing, if any."""
        self.held_up: dict[str, int] = {}
        """Requests that have waited for one that was late or waiting, and so pause for nothing
        more. With each, the steps that it has spent behind a waiting one."""
        self._block = self._hashed = 0
        self._is_throttled = False
        self._by_next_hash: dict[Hashable, Chunk] = {}
        self._of_waiting: set[Hashable] = set()
        """The blocks of the requests that wait in this step."""
        self._shortened: set[str] = set()
        self._left_out: dict[str, int] = {}
        """In how many steps in a row each request was shortened, and then not scheduled."""

    def switch_on(self, block: int, hashed: int, is_throttled: bool) -> None:
        """vLLM caches a recurrent state at the end of each `block`, and hashes each `hashed`
        tokens. Either is 0 if it does not. `is_throttled` says that it limits every chunk."""
        self.is_on = True
        self._block, self._hashed, self._is_throttled = block, hashed, is_throttled

    def cut(self, request: str, start: int, end: int, hashes: Sequence[Hashable]) -> int:
        """Where a chunk is to end, which vLLM would end at `end`."""
        if not self.is_on:
            return end
        block, pause = self._block, self.pauses.get(request, 0)
        starts_inside_block = bool(block and start % block)
        if start < pause < end and self._left_out.get(request, 0) < _TRIES:
            self._shortened.add(request)
            end = pause
            if starts_inside_block:  # or vLLM could cache the state from its start as the block's
                end = min(end, start - start % block + block)
        is_ours = starts_inside_block or end == pause
        chunk = self.chunks[request] = Chunk(start, end, is_ours, self.is_late(request))
        # Where vLLM limits every chunk, siblings run side by side on stock too.
        may_be_awaited = self._hashed and (chunk.is_ours or not self._is_throttled)
        if may_be_awaited and end // self._hashed < len(hashes):
            self._by_next_hash[hashes[end // self._hashed]] = chunk
        return end

    @property
    def has_siblings(self) -> bool:
        """Whether any request could have to wait for one in this step."""
        return bool(self._by_next_hash or self._of_waiting)

    def waits_for_sibling(self, request: Request, served: int) -> bool:
        """Whether an earlier request is about to compute a block that this one needs too."""
        to_compute = self._blocks_after(request, served)
        steps = self.held_up.get(request.id, 0)
        if steps < MOST_DELAY and not self._of_waiting.isdisjoint(to_compute):
            self.held_up[request.id] = steps + 1
            return True
        chunk = next(filter(None, map(self._by_next_hash.get, to_compute)), None)
        return chunk is not None and self.waits_for(chunk, request.id, MOST_DELAY)

    def is_late(self, request: str) -> bool:
        return request in self.delays or request in self.held_up

    def forget(self, request: str) -> None:
        self.delays.pop(request, None)
        self.held_up.pop(request, None)

    def keep_place(self, request: Request) -> None:
        """It waits. A sibling that went first would compute blocks that on stock it gets free."""
        if self._hashed and not self._is_throttled:
            self._of_waiting.update(self._blocks_after(request, 0))

    def _blocks_after(self, request: Request, tokens: int) -> Sequence[Hashable]:
        return request.hashes[tokens // self._hashed : (request.length - 1) // self._hashed]

    def waits_for(self, chunk: Chunk, request: str, most_delay: int) -> bool:
        """A chunk that is not ours is no delay, as the request would wait for it on stock too."""
        if chunk.is_ours:
            if (delay := self.delays.get(request, 0)) >= most_delay:
                return False
            self.delays[request] = delay + 1
        if chunk.is_late:
            self.held_up.setdefault(request, 0)
        return True

    def reached(self, request: str, step: Step) -> int | None:
        """For a request with a pause, the token that this step really takes it to."""
        chunk = self.chunks.get(request)
        if chunk is None or request not in step.tokens:
            return None
        return chunk.start + step.tokens[request]

    def end_step(self, step: Step) -> None:
        left_out = self._shortened.difference(step.tokens) if self._shortened else ()
        self._left_out = {each: self._left_out.get(each, 0) + 1 for each in left_out}
        self._shortened.clear()
        self.chunks.clear()
        self._of_waiting.clear()
        self._by_next_hash.clear()
