"""The prefills that a step leaves unfinished: pausing them, and making their siblings wait.

Our subclass of vLLM's scheduler reports each such chunk here before it is scheduled.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from prefixstore.control.caching import NO_CACHING
from prefixstore.transfer.plan import Step

CANNOT_PAUSE = (
    "Nothing is learned, as vLLM did not take prefixstore's scheduler class. Unset "
    "VLLM_KV_CACHE_LAYOUT, and derive any --scheduler-cls from vLLM's own scheduler."
)
# A pause may be why vLLM leaves a request out. After this many steps, it is spared it for one.
_TRIES = 2


class Chunk(NamedTuple):
    start: int
    end: int


class Prefills:
    def __init__(self) -> None:
        self.is_on = False
        """Whether the engine has our scheduler class. Without it, nothing pauses or waits."""
        self.caching = NO_CACHING
        self.pauses: dict[str, int] = {}
        """The token at which each of these requests is to end a chunk."""
        self.chunks: dict[str, Chunk] = {}
        """Those of this step, the earliest request first."""
        self._block = self._hashed = 0
        self._is_throttled = False
        self._next_hashes: set[Hashable] = set()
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
        self.chunks[request] = Chunk(start, end)
        # Where vLLM limits every chunk, siblings run side by side on stock too.
        if self._hashed and (not self._is_throttled or starts_inside_block or end == pause):
            self._next_hashes.update(hashes[end // self._hashed :][:1])
        return end

    def has_sibling(self, hashes: Sequence[Hashable], served: int, length: int) -> bool:
        """Whether a running request is about to compute a block that this one would compute too."""
        if not self._next_hashes:
            return False
        to_compute = hashes[served // self._hashed : (length - 1) // self._hashed]
        return not self._next_hashes.isdisjoint(to_compute)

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
        self._next_hashes.clear()
