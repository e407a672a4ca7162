"""The scheduler half: vLLM's objects in, to `runtime.Scheduler`, and its answers back out."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from prefixstore.compat import config as settings
from prefixstore.compat import engine as compat
from prefixstore.compat.plugging import vllm_version
from prefixstore.compat.requests import RequestReader
from prefixstore.connector.messages import Handshake
from prefixstore.control import tickets
from prefixstore.control.channel import Listener
from prefixstore.control.presence import Presence
from prefixstore.errors import UnsupportedError
from prefixstore.log import log
from prefixstore.options import ConnectorOptions
from prefixstore.runtime.catalog import Entry
from prefixstore.runtime.eligibility import Miss, Wait
from prefixstore.runtime.scheduler import Scheduler
from prefixstore.runtime.socket_handler import Answering
from prefixstore.runtime.watcher import Watcher
from prefixstore.store.records import pack_tokens
from prefixstore.store.store import Store
from prefixstore.transfer.orders import TIERS, Orders, Report
from prefixstore.transfer.plan import BlockTables
from prefixstore.versions import is_tested


class SchedulerHalf:
    def __init__(
        self,
        config: Any,
        groups: list[compat.CacheGroup],
        cache: compat.OwnCache,
        handshakes: Sequence[Handshake],
        options: ConnectorOptions,
    ) -> None:
        workers = [handshake.started for handshake in handshakes if handshake.started]
        fingerprint = workers[0].fingerprint
        for other in workers[1:]:
            if differences := fingerprint.differences(other.fingerprint):
                raise UnsupportedError(
                    f"prefixstore needs alike workers; these differ in {differences[0]}."
                )
        store = Store(options.store)
        self._folder, self._cache = store.folder, cache
        self._alarms = [handshake.alarm for handshake in handshakes]
        self._reader = RequestReader(config)
        capacity = {tier: min(each.capacity[tier] for each in workers) for tier in TIERS}
        self._watcher = Watcher(store, fingerprint, capacity)
        facts, own = (
            settings.engine_facts(config, fingerprint, max(capacity.values())),
            settings.caching(config),
        )
        self.runtime = Scheduler(
            self._watcher.catalog,
            facts,
            workers,
            [group.block_size for group in groups],
            options.load_timeout,
            own_block=fingerprint.block_size * own.is_on,
            secret=settings.server_id(config),
        )
        if not is_tested(vllm_version()):
            self.runtime.trust.doubt_vllm(vllm_version(), options.untested_vllm)
        self._watcher.start()
        address = settings.own_address(config)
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
        self._local_is_rounded = own.is_fine_grained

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
        asked = self._reader.read(request, local, self.runtime.needs_adapter(name))
        verdict = asked if isinstance(asked, Wait) else self.runtime.match(asked)
        if isinstance(verdict, Miss):
            return 0
        if verdict is Wait.FLUSH:
            log.info("prefixstore: a state has new bytes, so vLLM's prefix cache is emptied.")
            self._cache.forget()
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
        orders = self.runtime.orders(compat.scheduled(scheduler_output))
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
            and self._cache.only_attention_reaches(request, entry.length)
        )

    def _post(self) -> None:
        for delivery in self.runtime.take_deliveries():
            self._postman.submit(tickets.deliver, self._folder, *delivery)
