"""Keeping free the cache blocks that a prefill still needs when we have cut its chunk short.

vLLM admits a request if all of it fits in the free blocks, but gives it only those of its first
chunk. On stock, the first chunk is nearly always the whole prompt, or fills the step. After a short
chunk of ours, the next request would be promised the same free blocks, and one would be preempted.
A request that overtakes one that we make wait would take that one's blocks, too.

So we raise vLLM's watermark, the blocks that a new request must leave free, for the rest of the
step. vLLM ignores it for running requests, and when none runs.
"""

import inspect
from typing import Any

from prefixstore.runtime.prefills import Prefills


class Headroom:
    def __init__(self, scheduler: Any, prefills: Prefills) -> None:
        """Raises `AttributeError` or `TypeError` if vLLM has changed what this needs."""
        self._prefills, self._manager = prefills, scheduler.kv_cache_manager
        self._requests, self._scheduler = scheduler.requests, scheduler
        self._threshold = scheduler.scheduler_config.long_prefill_token_threshold
        self._usual = self._manager.watermark_blocks
        self._free_blocks = self._manager.block_pool.get_num_free_blocks
        self._remaining_blocks = scheduler._request_remaining_blocks
        inspect.signature(self._remaining_blocks).bind("request")
        self._last_cut: Any = None
        """The request that we cut last. Its other blocks are counted once it has its chunk's."""
        self._last_start = self._waiters_counted = 0
        self._kept_for_others = 0
        """The watermark that it met, before its own extra blocks."""

    def begin_step(self) -> None:
        request, self._last_cut = self._last_cut, None
        self._manager.watermark_blocks, self._waiters_counted = self._usual, 0
        if request is None or request.status.name not in ("WAITING", "PREEMPTED"):
            return
        record = self._prefills.requests[request.request_id]
        spare = self._free_blocks() - self._remaining_blocks(request)
        # It would have fitted beside what we kept for others, so its own hit or pause is to blame.
        if spare >= self._kept_for_others:
            record.kept_out += 1

    def keep_for(self, request: Any) -> None:
        """Call after its chunk is cut and before vLLM allocates for it, so that the request itself
        must leave its extra blocks free."""
        chunk = self._prefills.chunks.get(request.request_id)
        if chunk is None or chunk.end == chunk.start:  # the step may have too few tokens left
            return
        if chunk.is_ours or chunk.request.is_delayed:
            self._last_cut, self._kept_for_others = request, self._manager.watermark_blocks
            self._last_start = chunk.start
            self._manager.watermark_blocks += self._prefills.extra_blocks(chunk)

    def before_chunk(self) -> None:
        """Count what earlier requests still need. The last of them now has its chunk's blocks."""
        if self._last_cut is not None:
            self._keep(self._last_cut, self._last_start)
            self._last_cut = None
        waiters = self._prefills.waiters
        for record, shared in waiters[self._waiters_counted :]:
            self._keep(self._requests[record.id], shared, shared)
        self._waiters_counted = len(waiters)

    def crowds_out_a_waiter(self, request: Any, chunk_end: int) -> bool:
        """Whether this new request would take something that one which we make wait needs next,
        and which the watermark does not guard."""
        if not self._prefills.waiters:
            return False
        scheduler = self._scheduler
        # A running request comes before any waiting one, so a long rest would fill the next steps.
        rest = 0 if self._threshold else request.num_tokens - chunk_end
        if rest >= scheduler.max_num_scheduled_tokens:
            return True
        if not scheduler.running:  # vLLM then ignores its watermark
            spare = self._free_blocks() - self._manager.watermark_blocks
            if self._remaining_blocks(request) > spare:
                return True
        if request.lora_request is None:
            return False
        waiters = (self._requests[each.request.id] for each in self._prefills.waiters)
        needing = (each.lora_request for each in (*scheduler.running, *waiters, request))
        adapters = {each.lora_int_id for each in needing if each is not None}
        return bool(len(adapters) > scheduler.lora_config.max_loras)

    def _keep(self, request: Any, start: int, shared: int = 0) -> None:
        """The blocks that stock vLLM would give the request before it admitted another. Those are
        all that it needs, unless the threshold ends its chunk from `start`."""
        later = max(0, request.num_tokens - start - self._threshold) if self._threshold else 0
        spared = sum(later // size + shared // size for size in self._prefills.attention_blocks)
        self._manager.watermark_blocks += max(0, self._remaining_blocks(request) - spared)
