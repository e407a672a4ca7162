"""The scheduler half: vLLM's objects in, to `runtime.Scheduler`, and its answers back out."""

import os
from collections.abc import Sequence
from time import monotonic
from typing import Any

from prefixstore.compat import config as settings
from prefixstore.compat import engine as compat
from prefixstore.compat.chat_template import find_user_header
from prefixstore.compat.plugging import vllm_version
from prefixstore.compat.request_reader import RequestReader
from prefixstore.connector.envelopes import Handshake
from prefixstore.control import presence
from prefixstore.control.listener import Listener
from prefixstore.control.tickets import is_our_salt
from prefixstore.errors import UnsupportedError
from prefixstore.log import log
from prefixstore.options import ConnectorOptions
from prefixstore.runtime.catalog import Entry
from prefixstore.runtime.eligibility import Wait
from prefixstore.runtime.prefills import Prefills
from prefixstore.runtime.scheduler import Scheduler
from prefixstore.runtime.socket_handler import SocketHandler
from prefixstore.runtime.watcher import Watcher
from prefixstore.store.records import pack_tokens
from prefixstore.store.store import Store
from prefixstore.transfer.orders import TIERS, Orders, why_no_device_tier
from prefixstore.versions import is_tested


class SchedulerHalf:
    def __init__(
        self,
        config: Any,
        groups: list[compat.CacheGroup],
        cache: compat.OwnCache,
        handshakes: Sequence[Handshake],
        options: ConnectorOptions,
        prefills: Prefills,
    ) -> None:
        workers = [handshake.started for handshake in handshakes if handshake.started]
        fingerprint = workers[0].fingerprint
        for other in workers[1:]:
            if differences := fingerprint.differences(other.fingerprint):
                raise UnsupportedError(
                    f"prefixstore needs alike workers; these differ in {differences[0]}."
                )
        store = Store(options.store)
        self._cache = cache
        self._alarms = [handshake.alarm for handshake in handshakes]
        capacity = {tier: min(each.capacity[tier] for each in workers) for tier in TIERS}
        expects_keeper = bool(presence.servers(store.folder)) or settings.has_our_worker(config)
        self._watcher = Watcher(
            store, fingerprint, capacity, expects_keeper, why_no_device_tier(workers)
        )
        own = compat.caching(config, groups, fingerprint.block_size, prefills.is_on)
        prefills.caching = own
        prefills.recurrent_groups = sum(group.kind == "recurrent" for group in groups)
        prefills.attention_blocks = [each.block_size for each in groups if each.kind == "attention"]
        facts = settings.engine_facts(config, fingerprint, max(capacity.values()), own)
        self.runtime = Scheduler(
            self._watcher.catalog,
            facts,
            workers,
            [group.block_size for group in groups],
            options.load_timeout,
            prefills,
            monotonic,
            secret=settings.server_id(config),
            user_header=pack_tokens(find_user_header(config.model_config) if options.learn else []),
        )
        self._reader = RequestReader(config, cache, self.runtime.needs_adapter)
        if not is_tested(vllm_version()):
            self.runtime.trust.doubt_vllm(vllm_version(), options.untested_vllm)
        self._watcher.start()
        identity = settings.identity(config, facts, options)
        handler = SocketHandler(self.runtime, self._watcher, store.folder, identity)
        self._listener = Listener(store.folder, handler)

        # With one attention group, whatever vLLM's cache holds of it is whole and we supply the
        # rest. With several, each may reach a different depth, and we would not be told.
        kinds = [group.kind for group in groups if group.kind != "recurrent"]
        self.can_share = kinds == ["attention"] and fingerprint.recurrent
        # vLLM's lookup by group would read past such hashes, unless our scheduler class guards it.
        self.can_share &= prefills.is_on or not compat.hashes_lag(config)
        self._block = fingerprint.block_size
        self._allocated: dict[str, Any] = {}
        self._running: dict[str, Any] = {}

    def tokens_to_share(
        self, request: Any, attention: int, others_can_share: bool, is_alone: bool
    ) -> int:
        """vLLM holds attention blocks for this many tokens, but no recurrent state to go with them.
        Returns how many of those tokens the request keeps. Only a longer state can hit."""
        record = self.runtime.requests[request.request_id]
        if not record.may_share or self._reader.read(request, record) is not None:
            return 0
        if self.runtime.doubts_cache(record):
            return 0
        state = self.runtime.likely_hit(record, attention)
        if state is None:
            shared = attention if others_can_share else 0  # as on stock
        elif state.length > attention:
            shared = attention
        else:
            # Blocks that are shared in vain cost the request a step, so the hit must be sure.
            is_in_memory = self.runtime.residency.ready(state.revision) is not None
            is_sure = is_in_memory and (is_alone or others_can_share)
            shared = (state.length - 1) // self._block * self._block if is_sure else 0
            if shared and shared <= record.reach():  # vLLM's own hit reaches as far
                shared = 0
        record.shared_attention = shared
        return shared

    def held_without_sharing(self, request: Any) -> int:
        """The tokens that vLLM would tell a connector that it holds, if sharing were off."""
        return self._cache.reach(request) // self._block * self._block

    def on_new_request(self, request: Any) -> None:
        name, salt = request.request_id, request.cache_salt
        if is_our_salt(salt):
            tokens, is_text = request.prompt_token_ids or (), self._reader.is_plain(request)
            self.runtime.take_as_own(name, salt, pack_tokens(tokens), is_text)

    def match(self, request: Any, local: int, elsewhere: int) -> int | None:
        """Tokens on offer beyond the `local` that vLLM holds, or None if the request must wait.
        Another connector offers a prefix of `elsewhere` tokens."""
        offer = self._offer(request, local, elsewhere)
        if offer is None:
            self.runtime.prefills.keep_place(self.runtime.requests[request.request_id], local)
        return offer

    def _offer(self, request: Any, local: int, elsewhere: int) -> int | None:
        runtime = self.runtime
        if not runtime.step_begun and any(os.access(alarm, os.F_OK) for alarm in self._alarms):
            runtime.stop_hits()
        record = runtime.requests[request.request_id]
        record.local, record.elsewhere = local, elsewhere
        shared_attention, record.shared_attention = record.shared_attention, 0
        if self._reader.read(request, record) is not None:
            return None
        verdict = runtime.match(record)
        if record.checkpoint:
            compat.ask_for_checkpoint(request, record.checkpoint)
        if isinstance(verdict, Entry):
            if verdict.length <= shared_attention:  # the longer state was not to be had after all
                record.stop_sharing()
                return None
            return verdict.length - local if verdict.length > local else 0
        if verdict is Wait.FLUSH:
            log.info("prefixstore: a state has new bytes, so vLLM's prefix cache is emptied.")
            self._cache.forget(self._running.values())
        return None if isinstance(verdict, Wait) else 0

    def on_allocated(self, request: Any, external: int) -> None:
        name = request.request_id
        self._allocated[name] = self._running[name] = request
        self.runtime.admit(name, request.num_prompt_tokens, external)

    def build_orders(self, scheduler_output: Any) -> Orders:
        step = compat.scheduled(scheduler_output, self._allocated)
        for name in step.admitted:
            del self._allocated[name]
        return self.runtime.orders(step)

    def on_finished(self, request: Any) -> None:
        self._allocated.pop(request.request_id, None)
        self._running.pop(request.request_id, None)
        self.runtime.finish(request.request_id)

    def close(self) -> None:
        for part in (self._listener, self._watcher, self._reader):
            part.close()
