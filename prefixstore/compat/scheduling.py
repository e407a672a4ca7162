"""A subclass of the scheduler that vLLM would have used, which lets a prefill pause.

vLLM takes the class by name. Each subclass is an attribute of this module, named after its base.
"""

import functools
import inspect
import logging
import pkgutil
import time
from contextlib import suppress
from typing import Any, get_args

from prefixstore.common.log import log
from prefixstore.compat.headroom import Headroom
from prefixstore.compat.lookup import offered
from prefixstore.compat.neighbours import children
from prefixstore.engine.chunking import SchedulerClass
from prefixstore.engine.scheduler import Scheduler


def install(vllm_config: Any) -> None:
    """Name our subclass as the engine's scheduler. If the class that it would replace is not what
    we expect, nothing is changed, and the engine later says that it cannot learn."""
    with suppress(AttributeError, ImportError, TypeError, ValueError):
        config = vllm_config.scheduler_config
        if str(config.scheduler_cls).startswith(__name__):
            return
        base = config.get_scheduler_cls()
        name = f"{base.__module__}:{base.__qualname__}".replace(".", "/")
        ours = __getattr__(name)
        if ours.__base__ is base and _is_as_expected(base, ours):
            config.scheduler_cls = f"{__name__}.{name}"
            logging.getLogger(type(config).__module__).addFilter(_is_about_another_class)


def _is_about_another_class(record: logging.LogRecord) -> bool:
    """vLLM warns that a custom scheduler may lose asynchronous scheduling. Ours derives from the
    class that vLLM had chosen, so it loses nothing, and logs a line of its own instead."""
    return not record.getMessage().startswith(f"Using custom scheduler class {__name__}.")


def _is_as_expected(base: Any, ours: Any) -> bool:
    """Whether vLLM's two methods still take and give what ours do."""
    splits = (inspect.signature(each._mamba_block_aligned_split) for each in (base, ours))
    theirs, expected = (list(each.parameters) for each in splits)
    # vLLM's own class is read, as a user's subclass may override the lookup with no annotation.
    with_lookup = [each for each in base.__mro__ if "_get_local_prefix_cache_hit" in vars(each)]
    *_, vllms_own = with_lookup
    lookup = inspect.signature(vllms_own._get_local_prefix_cache_hit).return_annotation
    return theirs == expected and get_args(lookup)[1:] == (int, int, bool)


@functools.cache
def __getattr__(name: str) -> type:
    if ":" not in name:
        raise AttributeError(name)
    base: Any = pkgutil.resolve_name(name.replace("/", "."))

    class PausingScheduler(base):
        need_mamba_block_aligned_split: bool
        _our_connector: Any = None
        """Our connector, once vLLM has made it."""
        _our_scheduler: Scheduler | None = None
        """Our own scheduler, during a step in which it takes part."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            log.info(
                "prefixstore: the scheduler is a subclass of %s. Asynchronous scheduling stays %s.",
                base.__name__,
                "on" if self.scheduler_config.async_scheduling else "off",
            )
            connectors = (self.connector, *children(self.connector))
            self._vllm_splits = getattr(self, "need_mamba_block_aligned_split", False)
            self._headroom = _headroom_of(self)
            with suppress(AttributeError, StopIteration):
                cache = self.cache_config
                facts = SchedulerClass(
                    aligns_to=cache.block_size if self.need_mamba_block_aligned_split else 0,
                    hash_block=self.hash_block_size if cache.enable_prefix_caching else 0,
                    threshold=self.scheduler_config.long_prefill_token_threshold,
                    can_keep_blocks=self._headroom is not None,
                    would_fit=self._headroom.would_fit if self._headroom else lambda _: True,
                )
                self._our_connector = next(
                    c for c in connectors if hasattr(c, "hear_of_scheduler_class")
                )
                self._our_connector.hear_of_scheduler_class(facts)
                self.need_mamba_block_aligned_split = True  # or our split is not called

        def schedule(self, *args: Any, **kwargs: Any) -> Any:
            self._our_scheduler = ours = self._our_connector and self._our_connector.scheduler
            if self._headroom is not None:
                self._headroom.begin_step()
            if ours is not None:
                ours.begin_step()
                for request in map(self.requests.get, ours.plan.restarts):
                    if request in self.running:
                        self.running.remove(request)
                        self._preempt_request(request, time.monotonic())
            try:
                output = super().schedule(*args, **kwargs)
            finally:
                self._our_scheduler = None
            if not getattr(self, "use_v2_model_runner", True):
                _send_covered_media(output, self.requests)
            return output

        def _preempt_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
            if self.scheduler_config.policy == "priority":
                evict_unwritten_blocks(self.kv_cache_manager, request)
            return super()._preempt_request(request, *args, **kwargs)

        def _get_local_prefix_cache_hit(self, request: Any, *args: Any, **kwargs: Any) -> Any:
            """vLLM asks whether to share attention blocks, but does not say for which request."""
            manager = self.kv_cache_manager
            whole_blocks = (request.num_tokens - 1) // self.hash_block_size
            if len(request.block_hashes) < whole_blocks:  # a drafter reads past the last of them
                return *manager.get_computed_blocks(request, *args, **kwargs), False
            found = super()._get_local_prefix_cache_hit(request, *args, **kwargs)
            if _wants_full_report(request) and self._looks_up_by_group():
                manager.get_computed_blocks(request, *args, **kwargs)  # for the events it sends
            blocks, attention, _, lacks_recurrent_state = found
            if not (lacks_recurrent_state and self._our_connector):
                return found
            if (shared := self._our_connector.tokens_to_share(request, attention)) == attention:
                return found
            *as_on_stock, boundary = manager.get_computed_blocks(request, *args, **kwargs)
            if shared:
                return manager.truncate_computed_blocks(blocks, shared), shared, boundary, True
            return *as_on_stock, boundary, False

        def _looks_up_by_group(self) -> bool:
            """vLLM does so for our sake, and that lookup sends no KV events."""
            return bool(self._our_connector and self.connector.supports_divergent_local_hybrid_hits)

        def _mamba_block_aligned_split(
            self,
            request: Any,
            num_new_tokens: int,
            num_new_local_computed_tokens: int = 0,
            num_external_computed_tokens: int = 0,
        ) -> int:
            local, external = num_new_local_computed_tokens, num_external_computed_tokens
            start: int = request.num_computed_tokens + local + external
            ours, end = self._our_scheduler, start + num_new_tokens
            skips_vllms_split = external and self._runs_on(request, start, end)
            if self._vllm_splits and not skips_vllms_split:
                tokens = super()._mamba_block_aligned_split(
                    request, num_new_tokens, local, external
                )
                end = start + tokens
                # On vLLM 0.35 a hit must stop at its block's end, even where there is a checkpoint
                # inside the pass. For that version, we report that there are none.
                if ours and external and not ours.parts.caching.checkpoint_alignment:
                    end = ours.parts.chunking.within_block(start, end)
            return (end if ours is None else self._cut(ours, request, start, end)) - start

        def _cut(self, ours: Scheduler, request: Any, start: int, end: int) -> int:
            """Have our scheduler end the chunk, and apply what its plan then keeps free."""
            headroom, plan, is_running = self._headroom, ours.plan, request.status.name == "RUNNING"
            if headroom is None or is_running:  # vLLM has no watermark for a running request
                return ours.cut(request.request_id, start, end, is_running)
            if plan.reservations:
                headroom.count_reservations(plan)
            if plan.waiters and headroom.crowds_out_a_waiter(plan, request, end):
                return start  # on an empty chunk, vLLM admits nothing more in this step
            end = ours.cut(request.request_id, start, end, is_running)
            if plan.reservations:
                headroom.set_watermark(plan)
            return end

        def _runs_on(self, request: Any, start: int, end: int) -> bool:
            """The one case where a chunk is longer than vLLM would make it."""
            return (
                self._our_scheduler is not None
                and self._our_scheduler.parts.caching.can_run_on
                and end == request.num_prompt_tokens == request.num_tokens
                and request.shared_prefix_boundary <= start
                and self._our_scheduler.parts.caching.runs_on(start, end)
            )

        def reset_prefix_cache(self, *args: Any, **kwargs: Any) -> Any:
            is_empty = super().reset_prefix_cache(*args, **kwargs)
            if is_empty:
                self._forget_media()
            return is_empty

        def reset_encoder_cache(self) -> None:
            super().reset_encoder_cache()
            if not self.cache_config.enable_prefix_caching:  # no other cache knows an image then
                self._forget_media()

        def _forget_media(self) -> None:
            if self._our_connector and (ours := self._our_connector.scheduler):
                ours.forget_media()

        def add_request(self, request: Any) -> None:
            """With any connector, a refused request is sent here under the id that its client
            chose. That of a running request would stop the engine."""
            if getattr(request, "abort_immediately", False) and request.request_id in self.requests:
                request.request_id += "-refused"
            super().add_request(request)

    # vLLM reads this limit before it considers each waiting request.
    setattr(PausingScheduler, _slot_limit(), property(_slots_on_offer, _set_slots))
    return PausingScheduler


def _wants_full_report(request: Any) -> bool:
    """A router can ask for KV events for the blocks that a request reuses, as well as new ones."""
    return getattr(request, "kv_cache_report_mode", None) == "full"


def _send_covered_media(output: Any, requests: Any) -> None:
    """vLLM does not send the workers an image that a hit covers, and its V1 model runner is not
    sent a request again after a preemption. It would die if the request then missed."""
    for new in output.scheduled_new_reqs:
        if new.mm_features:
            new.mm_features = requests[new.req_id].mm_features


def _headroom_of(scheduler: Any) -> Headroom | None:
    try:
        return Headroom(scheduler)
    except (AttributeError, TypeError) as error:
        log.warning(
            "prefixstore: on this vLLM it cannot keep cache blocks free (%s). When the cache is "
            "full, hits can get requests preempted.",
            error,
        )
        return None


def _slot_limit() -> str:
    """The attribute at which vLLM stops admitting requests."""
    has_own_limit = hasattr(offered("vllm.config", "SchedulerConfig"), "max_num_active_seqs")
    return "max_num_active_reqs" if has_own_limit else "max_num_running_reqs"


def _slots_on_offer(scheduler: Any) -> int:
    """vLLM passes over a request that waits, and would give its slot to a later one."""
    waiters = scheduler._our_scheduler.plan.waiters if scheduler._our_scheduler else ()
    return int(scheduler._all_slots) - len(waiters)


def _set_slots(scheduler: Any, slots: int) -> None:
    scheduler._all_slots = slots


def evict_unwritten_blocks(manager: Any, request: Any) -> None:
    """vLLM caches a block when it schedules it. Under priorities it may preempt the request later
    in that same step, and the block is then never written. Our cuts give it more such chances."""
    groups = manager.coordinator.single_type_managers
    unwritten = {
        block
        for group, table in zip(groups, manager.get_block_ids(request.request_id), strict=True)
        for block in table[request.num_computed_tokens // group.block_size :]
    }
    manager.block_pool.evict_blocks(unwritten)
