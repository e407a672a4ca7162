"""Where a prefill's chunks may end, and which blocks they need. All of this is arithmetic."""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from prefixstore.engine.view import RequestView
from prefixstore.protocol.caching import Caching

CANNOT_PAUSE = (
    "Nothing is learned, as vLLM did not take prefixstore's scheduler class. Unset "
    "VLLM_KV_CACHE_LAYOUT, and derive any --scheduler-cls from vLLM's own scheduler."
)


class SchedulerClass(NamedTuple):
    """What our subclass of vLLM's scheduler finds there. Without it, nothing pauses."""

    aligns_to: int = 0
    """vLLM caches a recurrent state at each multiple of this, or 0 if it caches none."""
    hash_block: int = 0
    """vLLM hashes each run of so many tokens, or 0 if it caches nothing."""
    threshold: int = 0
    """--long-prefill-token-threshold."""
    can_keep_blocks: bool = True
    would_fit: Callable[[str], bool] = lambda request_id: True
    """Whether the cache has the blocks that a request would need on stock."""


class Chunking:
    def __init__(
        self,
        caching: Caching,
        scheduler: SchedulerClass,
        recurrent_groups: int,
        attention_blocks: Sequence[int],
    ) -> None:
        """`attention_blocks` has the block size of each group of full attention."""
        self._caching, self._block = caching, scheduler.aligns_to
        self._hash_block, self._threshold = scheduler.hash_block, scheduler.threshold
        self._recurrent_groups, self._attention_blocks = recurrent_groups, attention_blocks

    def is_inside_block(self, token: int) -> bool:
        return self._block > 0 and token % self._block > 0

    def within_block(self, start: int, end: int) -> int:
        """`end`, unless a chunk from inside a block would run past that block's end. vLLM could
        then cache a wrong state for the block."""
        return min(end, start + -start % self._block) if self.is_inside_block(start) else end

    def towards_pause(self, view: RequestView, start: int, pause: int) -> int:
        """The pause, or an earlier token at which vLLM needs a chunk to end."""
        end = self.within_block(start, pause)
        if self._block and not (self._caching.checkpoint_alignment or view.is_internal):
            # vLLM 0.35, for which we report no alignment, checkpoints only inside a prompt's last
            # pass. The pause makes this an earlier pass, so it stops at the checkpoint.
            checkpoint = self._caching.checkpoint(view.length)
            if start < checkpoint < end:
                return checkpoint
        return end

    def extra_blocks(self, view: RequestView, end: int) -> int:
        """After a short chunk, a long prefill holds one more recurrent state at once than vLLM
        counts on."""
        is_long = 0 < self._block < view.length - end
        return self._recurrent_groups if is_long else 0

    def spared_blocks(self, view: RequestView, start: int, shared_tokens: int = 0) -> int:
        """Of all the blocks that a request needs, those that need not be kept free for it now.

        It will share some with another request. Under a threshold, stock vLLM too would admit
        others before giving it the blocks past its chunk from `start`.
        """
        past_chunk = max(0, view.length - start - self._threshold) if self._threshold else 0
        return sum(past_chunk // size + shared_tokens // size for size in self._attention_blocks)

    def next_block(self, view: RequestView, end: int) -> Hashable | None:
        """The hash of the first block that a chunk leaves unfinished, if that has one."""
        if self._hash_block and end // self._hash_block < len(view.block_hashes):
            return view.block_hashes[end // self._hash_block]
        return None

    def blocks_to_compute(self, view: RequestView, cached_tokens: int) -> Sequence[Hashable]:
        size = self._hash_block
        return view.block_hashes[cached_tokens // size : (view.length - 1) // size]

    def tokens_in_common(self, one: RequestView, other: RequestView) -> int:
        """In whole blocks. A hash covers all earlier tokens, so after one differs, all do."""
        ours, theirs = one.block_hashes, other.block_hashes
        blocks = range(min(len(ours), len(theirs)))
        return self._hash_block * bisect_left(blocks, True, key=lambda n: ours[n] != theirs[n])
