"""Keeping later requests from what a step's plan holds for earlier ones.

vLLM admits a request if all of it fits in the free blocks, but gives it only those of its first
chunk. On stock, the first chunk is nearly always the whole prompt, or fills the step. After a short
chunk of ours, the next request would be promised the same free blocks, and one would be preempted.
A request that overtakes one that we make wait would take that one's blocks, too.

So we raise vLLM's watermark, the blocks that a new request must leave free, for the rest of the
step. vLLM ignores it for running requests, and when none runs.
"""

import inspect
from typing import Any

from prefixstore.engine.step_plan import StepPlan


class Headroom:
    def __init__(self, scheduler: Any) -> None:
        """Raises `AttributeError` or `TypeError` if vLLM has changed what this needs."""
        self._scheduler, self._manager = scheduler, scheduler.kv_cache_manager
        self._usual = self._manager.watermark_blocks
        self._free_blocks = self._manager.block_pool.get_num_free_blocks
        self._remaining_blocks = scheduler._request_remaining_blocks
        inspect.signature(self._remaining_blocks).bind("request")
        self._reservations_counted = self._reserved_blocks = 0
        self._kept_for_others = 0
        """The watermark that the latest chunk met, before any extra blocks of its own."""

    def begin_step(self) -> None:
        self._reservations_counted = self._reserved_blocks = 0
        self._manager.watermark_blocks = self._kept_for_others = self._usual

    def count_reservations(self, plan: StepPlan) -> None:
        """Call before a chunk is cut, when the earlier requests have their own chunks' blocks."""
        for request_id, spared_blocks in plan.reservations[self._reservations_counted :]:
            remaining = self._remaining_blocks(self._scheduler.requests[request_id])
            self._reserved_blocks += max(0, remaining - spared_blocks)
        self._reservations_counted = len(plan.reservations)
        self._kept_for_others = self.set_watermark(plan)

    def set_watermark(self, plan: StepPlan) -> int:
        """Call again after a chunk is cut, so that its request must leave its extra blocks free."""
        self._manager.watermark_blocks = self._usual + self._reserved_blocks + plan.extra_blocks
        return int(self._manager.watermark_blocks)

    def would_fit(self, request_id: str) -> bool:
        """For a running request, or for the latest waiting one beside what is kept for others."""
        request = self._scheduler.requests[request_id]
        kept = 0 if request.status.name == "RUNNING" else self._kept_for_others
        return bool(self._free_blocks() - self._remaining_blocks(request) >= kept)

    def crowds_out_a_waiter(self, plan: StepPlan, request: Any, chunk_end: int) -> bool:
        """Whether this new request would take something that one which we make wait needs next,
        and which the watermark does not guard."""
        scheduler = self._scheduler
        # A running request comes before any waiting one, so a long rest would fill the next steps.
        has_threshold = scheduler.scheduler_config.long_prefill_token_threshold > 0
        rest = request.num_tokens - chunk_end
        if rest >= scheduler.max_num_scheduled_tokens and not has_threshold:
            return True
        has_no_watermark = not scheduler.running
        if has_no_watermark and not self.would_fit(request.request_id):
            return True
        if request.lora_request is None:
            return False
        waiters = (scheduler.requests[request_id] for request_id in plan.waiters)
        needed = (each.lora_request for each in (*scheduler.running, *waiters, request))
        adapters = {each.lora_int_id for each in needed if each is not None}
        return bool(len(adapters) > scheduler.lora_config.max_loras)
