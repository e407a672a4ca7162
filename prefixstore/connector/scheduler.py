"""The scheduler half: vLLM's objects in, to `runtime.Scheduler`, and its answers back out."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from prefixstore.compat import engine as compat
from prefixstore.compat.config import channel_address, server_id
from prefixstore.compat.rendering import pools_every_token
from prefixstore.compat.requests import RequestReader
from prefixstore.connector.messages import Handshake
from prefixstore.control import tickets
from prefixstore.control.channel import Listener
from prefixstore.control.presence import Presence
from prefixstore.errors import UnsupportedError
from prefixstore.log import log
from prefixstore.options import ConnectorOptions
from prefixstore.runtime.answering import Answering
from prefixstore.runtime.catalog import Entry
from prefixstore.runtime.eligibility import Miss, Wait
from prefixstore.runtime.scheduler import Request, Scheduler
from prefixstore.runtime.watcher import Watcher
from prefixstore.store.records import pack_tokens
from prefixstore.store.store import Store
from prefixstore.transfer.orders import TIERS, Orders, Report
from prefixstore.transfer.plan import BlockTables, Step


class SchedulerHalf:
    def __init__(
        self,
        config: Any,
        groups: list[compat.CacheGroup],
        kv_cache_manager: Any,
        handshakes: Sequence[Handshake],
        options: ConnectorOptions,
    ) -> None:
        workers = [handshake.started for handshake in handshakes]
        fingerprint = workers[0].fingerprint
        for other in workers[1:]:
            if differences := fingerprint.differences(other.fingerprint):
                raise UnsupportedError(
                    f"prefixstore needs alike workers; these differ in {differences[0]}."
                )
        store = Store(options.store)
        self._folder, self._manager = store.folder, kv_cache_manager
        self._alarms = [handshake.alarm for handshake in handshakes]
        self._reader = RequestReader(config)
        capacity = {tier: min(each.capacity[tier] for each in workers) for tier in TIERS}
        self._watcher = Watcher(store, fingerprint, capacity)
        limits = (config.model_config.max_model_len, config.scheduler_config.max_num_batched_tokens)
        facts = tickets.EngineFacts(fingerprint, *limits, pools_every_token(config.model_config))
        self.runtime = Scheduler(
            self._watcher.catalog,
            facts,
            workers,
            [group.block_size for group in groups],
            options.load_timeout,
            own_block=fingerprint.block_size * config.cache_config.enable_prefix_caching,
            secret=server_id(config),
        )
        self._watcher.start()
        address = channel_address(config, config.parallel_config.data_parallel_index)
        self._listener = Listener(address, Answering(self.runtime, self._watcher, facts))
        about = {"fingerprint": fingerprint, "facts": facts, "channel": self._listener.address}
        self._presence = Presence(store.folder, **about)
        self._chunks = compat.ChunkLimit(config)
        self._postman = ThreadPoolExecutor(1, thread_name_prefix="prefixstore-answers")

        # With one attention group, whatever vLLM's cache holds of it is whole and we supply the
        # rest. With several, each may reach a different depth, and we would not be told.
        kinds = [group.kind for group in groups if group.kind != "recurrent"]
        self._can_share = kinds == ["attention"] and fingerprint.recurrent
        self._sharing_paused_for: set[str] = set()
        self._local_is_rounded = config.cache_config.prefix_match_unit is not None

    @property
    def shares_attention_blocks(self) -> bool:
        return self._can_share and not self._sharing_paused_for

    def on_new_request(self, request: Any) -> None:
        salt = request.cache_salt or ""
        if salt.startswith(tickets.SALT_PREFIX):
            tokens = request.prompt_token_ids or ()
            plain = pack_tokens(tokens) if self._reader.is_plain(request) else None
            if self.runtime.memory_builds.arrive(request.request_id, salt, plain):
                return
            if (ticket := tickets.take_ticket(self._folder, salt, plain)) is not None:
                self.runtime.add_ticket(request.request_id, salt, ticket, tokens)

    def match(self, request: Any, local: int) -> int | Wait:
        """Tokens on offer beyond the `local` that vLLM holds."""
        if not self.runtime.step_begun and any(os.access(a, os.F_OK) for a in self._alarms):
            self.runtime.stop_hits()
        name = request.request_id
        traits = self._reader.traits(request, self.runtime.needs_adapter(name))
        if isinstance(traits, Wait):
            return traits
        verdict = self.runtime.match(
            Request(name, request.prompt_token_ids, request.num_tokens, traits, local)
        )
        if isinstance(verdict, Miss):
            return 0
        if verdict is Wait.FLUSH:
            log.info("prefixstore: a state has new bytes, so vLLM's prefix cache is emptied.")
            compat.forget_cached_blocks(self._manager)
        if isinstance(verdict, Wait):
            return verdict
        if self._would_lose_prefix(request, verdict, local):
            self._sharing_paused_for.add(name)
            return Wait.SHARING
        return max(verdict.length - local, 0)

    def on_allocated(self, request: Any, external: int) -> None:
        self._sharing_paused_for.discard(request.request_id)
        self.runtime.admit(request.request_id, external, resumed=request.num_preemptions > 0)

    def build_orders(self, scheduler_output: Any) -> Orders:
        tables = scheduler_output.kv_connector_block_state.get_block_ids
        orders = self.runtime.orders(Step(scheduler_output.num_scheduled_tokens, tables))
        self._chunks.set(self.runtime.trials.chunk_limit)
        self._post()
        return orders

    def on_report(self, report: Report) -> None:
        self.runtime.report(report)
        self._post()

    def on_finished(self, request: Any, tables: BlockTables) -> bool:
        self._sharing_paused_for.discard(request.request_id)
        held = self.runtime.finish(request.request_id, tables)
        self._post()
        return held

    def close(self) -> None:
        for part in (self._presence, self._listener, self._watcher, self._reader):
            part.close()
        self._postman.shutdown()

    def _would_lose_prefix(self, request: Any, entry: Entry, local: int) -> bool:
        """vLLM holds attention blocks past the prefix but no recurrent state to go with them.

        It would fall back to less than we have, so it is asked again with sharing off.
        """
        return (
            (entry.length <= local or self._local_is_rounded)
            and self._can_share
            and request.request_id not in self._sharing_paused_for
            and compat.only_attention_reaches(self._manager, request, entry.length)
        )

    def _post(self) -> None:
        for delivery in self.runtime.take_deliveries():
            self._postman.submit(tickets.deliver, self._folder, *delivery)
