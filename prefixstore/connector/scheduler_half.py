"""The scheduler half: vLLM's objects in, to our `Scheduler`, and its answers back out."""

import os
from collections.abc import Sequence
from time import monotonic
from typing import Any

from prefixstore.common.errors import UnsupportedError
from prefixstore.common.log import log
from prefixstore.common.options import ConnectorOptions
from prefixstore.common.versions import is_tested
from prefixstore.compat import config as settings
from prefixstore.compat import engine as compat
from prefixstore.compat.chat_template import find_user_header
from prefixstore.compat.lookup import vllm_version
from prefixstore.compat.request_reader import RequestReader
from prefixstore.connector.envelopes import Handshake
from prefixstore.engine.chunking import SchedulerClass
from prefixstore.engine.eligibility import Wait
from prefixstore.engine.parts import EngineSettings, make_parts
from prefixstore.engine.scheduler import Scheduler
from prefixstore.engine.socket_handler import SocketHandler
from prefixstore.engine.states.catalog import Entry
from prefixstore.engine.states.watcher import Watcher
from prefixstore.engine.trust import Untested
from prefixstore.engine.view import RequestView
from prefixstore.protocol import presence
from prefixstore.protocol.listener import Listener
from prefixstore.protocol.orders import TIERS, Orders, why_no_device_tier
from prefixstore.protocol.tickets import is_our_salt
from prefixstore.store.records import pack_tokens
from prefixstore.store.store import Store


class SchedulerHalf:
    def __init__(
        self,
        config: Any,
        groups: list[compat.CacheGroup],
        cache: compat.OwnCache,
        handshakes: Sequence[Handshake],
        options: ConnectorOptions,
        scheduler_class: SchedulerClass | None,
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
        can_cut = scheduler_class is not None
        caching = compat.caching(config, groups, fingerprint.block_size, can_cut)
        room, has_other_connector = max(capacity.values()), bool(handshakes[0].other_roles)
        facts = settings.engine_facts(config, fingerprint, room, caching, has_other_connector)
        version = vllm_version()
        engine = EngineSettings(
            facts,
            workers,
            [group.block_size for group in groups],
            options.load_timeout,
            scheduler_class,
            untested=None if is_tested(version) else Untested(version, options.untested_vllm),
            server_id=settings.server_id(config),
            user_header=pack_tokens(find_user_header(config.model_config) if options.learn else []),
        )
        self.parts = parts = make_parts(self._watcher.catalog, engine, monotonic)
        self.scheduler = Scheduler(parts)
        self._reader = RequestReader(
            config, cache, lambda: parts.catalog.has_adapters or parts.learner is not None
        )
        self._watcher.start()
        identity = settings.identity(config, facts, options)
        handler = SocketHandler(parts, self._watcher, store.folder, identity)
        self._listener = Listener(store.folder, handler)

        # With one attention group, whatever vLLM's cache holds of it is whole and we supply the
        # rest. With several, each may reach a different depth, and we would not be told.
        kinds = [group.kind for group in groups if group.kind != "recurrent"]
        self.can_share = kinds == ["attention"] and fingerprint.recurrent
        # vLLM's lookup by group would read past such hashes, unless our scheduler class guards it.
        self.can_share &= can_cut or not compat.hashes_lag(config)
        self._allocated: dict[str, Any] = {}
        self._running: dict[str, Any] = {}

    @property
    def has_long_state(self) -> bool:
        """Whether one of more than a block has ever been on offer."""
        parts = self.parts
        learned = 0 if parts.learner is None else parts.learner.states.longest
        return learned > parts.block or parts.catalog.longest > parts.block

    def tokens_to_share(
        self, request: Any, attention: int, others_can_share: bool, is_alone: bool
    ) -> int:
        """vLLM holds attention blocks for this many tokens, but no recurrent state to go with them.
        Returns how many of those tokens the request keeps."""
        return self.scheduler.share(self._view(request, attention), others_can_share, is_alone)

    def shares_blocks(self, request: Any) -> bool:
        """Whether `tokens_to_share` has given it any in this step."""
        shared = self.scheduler.plan.shared_blocks.get(request.request_id)
        return shared is not None and shared.tokens > 0

    def held_without_sharing(self, request: Any) -> int:
        """The tokens that vLLM would tell a connector that it holds, if sharing were off."""
        return self._cache.local_hit(request) // self.parts.block * self.parts.block

    def on_new_request(self, request: Any) -> None:
        if is_our_salt(salt := request.cache_salt):
            tokens, is_text = request.prompt_token_ids or (), self._reader.is_plain(request)
            self.parts.tickets.arrive(request.request_id, salt, pack_tokens(tokens), is_text)

    def match(self, request: Any, local_tokens: int, others_tokens: int) -> int | None:
        """Tokens on offer beyond those that vLLM holds, or None if the request must wait. Another
        connector offers a prefix of `others_tokens`."""
        scheduler = self.scheduler
        if scheduler.plan.last_looked_up is None:
            scheduler.begin_step()  # if the engine lacks our scheduler class, nobody else has
            if any(os.access(alarm, os.F_OK) for alarm in self._alarms):
                scheduler.stop_hits()
        decision = scheduler.decide(self._view(request, local_tokens, others_tokens))
        if checkpoint := scheduler.plan.checkpoints.get(request.request_id):
            compat.ask_for_checkpoint(request, checkpoint)
        if isinstance(decision, Entry):
            return max(0, decision.length - local_tokens)
        if decision is Wait.FLUSH:
            log.info("prefixstore: a state has new bytes, so vLLM's prefix cache is emptied.")
            self._cache.forget(self._running.values())
        return None if isinstance(decision, Wait) else 0

    def on_allocated(self, request: Any, external_tokens: int) -> None:
        name = request.request_id
        self._allocated[name] = self._running[name] = request
        # Beside another connector, vLLM can admit a request that we were never asked about.
        view = self.scheduler.view_of(name) or self._view(request, 0)
        self.scheduler.admit(view, external_tokens)

    def build_orders(self, scheduler_output: Any) -> Orders:
        step = compat.scheduled(scheduler_output, self._allocated)
        for name in step.admitted:
            del self._allocated[name]
        return self.scheduler.end_step(step)

    def on_finished(self, request: Any) -> None:
        self._allocated.pop(request.request_id, None)
        self._running.pop(request.request_id, None)
        self.scheduler.finish(request.request_id)

    def _view(self, request: Any, local_tokens: int, others_tokens: int = 0) -> RequestView:
        earlier = self.scheduler.view_of(request.request_id)
        return self._reader.view(request, earlier, local_tokens, others_tokens)

    def close(self) -> None:
        for part in (self._listener, self._watcher, self._reader):
            part.close()
