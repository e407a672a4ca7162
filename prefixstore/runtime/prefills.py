"""The prefills that a step leaves unfinished: pausing them, and making their siblings wait.

Our subclass of vLLM's scheduler reports each such chunk here before it is scheduled.
"""

from bisect import bisect_left
from collections.abc import Hashable
from typing import NamedTuple

from prefixstore.control.caching import NO_CACHING
from prefixstore.runtime.catalog import Entry
from prefixstore.runtime.request import Request, Requests
from prefixstore.transfer.plan import Step

CANNOT_PAUSE = (
    "Nothing is learned, as vLLM did not take prefixstore's scheduler class. Unset "
    "VLLM_KV_CACHE_LAYOUT, and derive any --scheduler-cls from vLLM's own scheduler."
)
# vLLM may leave a request out of a step because of its pause. After this many such steps in a row,
# the request is offered once without the pause.
_TRIES = 2


class Chunk(NamedTuple):
    request: Request
    start: int
    end: int
    is_ours: bool
    """Whether we may have made it short: by a hit, a pause or a checkpoint. That costs a step."""
    is_running: bool
    """Whether vLLM admitted the request in an earlier step."""


class Waiter(NamedTuple):
    request: Request
    shared: int
    """The tokens for which it will need no blocks of its own."""


class Prefills:
    def __init__(self) -> None:
        self.is_on = False
        """Whether the engine has our scheduler class. Without it, nothing pauses or waits."""
        self.caching, self.recurrent_groups = NO_CACHING, 0
        self.attention_blocks: list[int] = []
        """The block size of each group of full attention."""
        self.requests = Requests()
        self.chunks: dict[str, Chunk] = {}
        """Those of this step, the earliest request first."""
        self.by_next_hash: dict[Hashable, Chunk] = {}
        """The same, by the first block that each leaves for a later step."""
        self.waiters: list[Waiter] = []
        """The requests that we make wait in this step. Each keeps its slot and its blocks."""
        self.stuck: list[Request] = []
        """Running requests that are to start again, as on stock."""
        self.lacks_headroom = False
        self._block = self._hashed = 0

    def switch_on(self, block: int, hashed: int) -> None:
        """vLLM caches a recurrent state at the end of each `block`, and hashes each `hashed`
        tokens. Either is 0 if it does not."""
        self.is_on = True
        self._block, self._hashed = block, hashed

    def cut(self, request: Request, start: int, end: int, is_running: bool) -> int:
        """Where a chunk is to end, which vLLM would end at `end`."""
        if not self.is_on:
            return end
        is_ours = self._resumes_inside_block(request, start)
        if start < request.pause < end and request.left_out < _TRIES:
            end, is_ours = self._on_the_way_to_pause(request, start), True
        is_ours |= end in (request.pause, request.checkpoint)
        if end == request.pause:
            request.paused_at = end
        chunk = self.chunks[request.id] = Chunk(request, start, end, is_ours, is_running)
        if self._hashed and end // self._hashed < len(request.hashes):
            self.by_next_hash[request.hashes[end // self._hashed]] = chunk
        return end

    def _resumes_inside_block(self, request: Request, start: int) -> bool:
        """After our hit or pause. vLLM starts some chunks inside a block by itself, too."""
        hit = request.verdict.length if isinstance(request.verdict, Entry) else 0
        return start in (hit, request.paused_at) and self.to_block_end(start) > 0

    def _on_the_way_to_pause(self, request: Request, start: int) -> int:
        """The pause, or an earlier token at which vLLM needs a chunk to end."""
        # If the chunk ran past its block's end, vLLM could cache a wrong state for that block.
        end = start + self.within_block(start, request.pause - start)
        if self._block and not (self.caching.checkpoint_alignment or request.is_own):
            # vLLM 0.35, for which we report no alignment, checkpoints only inside a prompt's last
            # pass. The pause makes this an earlier pass, so it stops at the checkpoint.
            checkpoint = self.caching.checkpoint(request.length)
            if start < checkpoint < end:
                return checkpoint
        return end

    def extra_blocks(self, chunk: Chunk) -> int:
        """After a short chunk, a long prefill holds one more recurrent state at once than vLLM
        counts on."""
        is_long = 0 < self._block < chunk.request.length - chunk.end
        return self.recurrent_groups if chunk.is_ours and is_long else 0

    def within_block(self, start: int, tokens: int) -> int:
        """So many tokens, or fewer if they start inside a block and run past its end."""
        return min(tokens, self.to_block_end(start) or tokens)

    def to_block_end(self, start: int) -> int:
        """The tokens after which a chunk from here must stop, or 0 if it need not."""
        return -start % self._block if self._block else 0

    def waits_for_sibling(self, request: Request, served: int) -> bool:
        """Whether an earlier request is about to compute a block that this one needs too."""
        to_compute = request.hashes[served // self._hashed : (request.length - 1) // self._hashed]
        chunk = next(filter(None, map(self.by_next_hash.get, to_compute)), None)
        if chunk and (chunk.is_ours or chunk.request.is_delayed):
            self.wait(request, _shared_hashes(request, chunk.request) * self._hashed)
            return True
        return False

    def wait(self, request: Request, shared: int) -> None:
        """The request is to wait for another, and then have `shared` tokens."""
        request.is_delayed = True
        self.keep_place(request, shared)

    def keep_place(self, request: Request, shared: int) -> None:
        """For the request that was looked up last, which is to wait."""
        if not self._is_last_waiter(request):
            self.waiters.append(Waiter(request, shared))

    def note_admission(self, request: Request) -> None:
        """vLLM admits a request that skips caches, even if it was told to wait."""
        if self._is_last_waiter(request):
            self.waiters.pop()

    def _is_last_waiter(self, request: Request) -> bool:
        return bool(self.waiters) and self.waiters[-1].request is request

    def reached(self, request: str, step: Step) -> int | None:
        """For a request with a pause, the token that this step really takes it to."""
        chunk = self.chunks.get(request)
        if chunk is None or request not in step.tokens:
            return None
        return chunk.start + step.tokens[request]

    def end_step(self, step: Step) -> None:
        for name, chunk in self.chunks.items():
            request = chunk.request
            if name in step.tokens:
                request.is_delayed |= chunk.is_ours
                request.left_out = 0
            elif request.pause:
                request.left_out = (request.left_out + 1) % (_TRIES + 1)
        self.chunks.clear()
        self.by_next_hash.clear()
        self.waiters.clear()


def _shared_hashes(a: Request, b: Request) -> int:
    """Each hash covers all the tokens before it, so after one differs, all do."""
    places = range(min(len(a.hashes), len(b.hashes)))
    return bisect_left(places, True, key=lambda place: a.hashes[place] != b.hashes[place])
