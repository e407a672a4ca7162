"""The scheduler half: vLLM's objects in, to `runtime.Scheduler`, and its answers back out."""

import os
from collections.abc import Sequence
from typing import Any

from prefixstore.compat import config as settings
from prefixstore.compat import engine as compat
from prefixstore.compat.plugging import vllm_version
from prefixstore.compat.request_reader import RequestReader
from prefixstore.connector.envelopes import Handshake
from prefixstore.control import presence
from prefixstore.control.listener import Listener
from prefixstore.control.tickets import SALT_PREFIX
from prefixstore.errors import UnsupportedError
from prefixstore.log import log
from prefixstore.options import ConnectorOptions
from prefixstore.runtime.catalog import Entry
from prefixstore.runtime.eligibility import Wait
from prefixstore.runtime.prefills import Prefills
from prefixstore.runtime.scheduler import Scheduler
from prefixstore.runtime.socket_handler import SocketHandler
from prefixstore.runtime.watcher import Watcher
from prefixstore.store.store import Store
from prefixstore.transfer.orders import TIERS, Orders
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
        self._reader = RequestReader(config, cache)
        capacity = {tier: min(each.capacity[tier] for each in workers) for tier in TIERS}
        expects_keeper = bool(presence.servers(store.folder)) or settings.has_our_worker(config)
        self._watcher = Watcher(store, fingerprint, capacity, expects_keeper)
        own = compat.caching(config, groups, fingerprint.block_size, prefills.is_on)
        prefills.caching = own
        facts = settings.engine_facts(config, fingerprint, max(capacity.values()), own)
        self.runtime = Scheduler(
            self._watcher.catalog,
            facts,
            workers,
            [group.block_size for group in groups],
            options.load_timeout,
            prefills,
            secret=settings.server_id(config),
        )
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
        self._block = fingerprint.block_size
        self.sharing_paused: set[str] = set()
        self._local_is_rounded = bool(own.unit)
        self._allocated: dict[str, Any] = {}
        self._running: dict[str, Any] = {}

    def lacks_recurrent_state(self, request: Any, local: int) -> bool:
        return self._cache.lacks_recurrent_state(request, local)

    def held_without_sharing(self, request: Any) -> int:
        """The tokens that vLLM would tell a connector that it holds, if sharing were off."""
        return self._cache.reach(request) // self._block * self._block

    def pause_sharing(self, request: Any) -> None:
        """Until this request is admitted. vLLM asks whether to share before it says for whom."""
        self.sharing_paused.add(request.request_id)

    def on_new_request(self, request: Any) -> None:
        salt = request.cache_salt or ""
        if salt.startswith(SALT_PREFIX):
            tokens, is_text = request.prompt_token_ids or (), self._reader.is_plain(request)
            self.runtime.arrive(request.request_id, salt, tokens, is_text)

    def match(self, request: Any, local: int, elsewhere: int) -> int | Wait:
        """Tokens on offer beyond the `local` that vLLM holds. Another connector offers a prefix of
        `elsewhere` tokens."""
        if not self.runtime.step_begun and any(os.access(a, os.F_OK) for a in self._alarms):
            self.runtime.stop_hits()
        name = request.request_id
        asked = self._reader.read(request, local, elsewhere, self.runtime.needs_adapter)
        if isinstance(asked, Wait):
            return asked
        verdict = self.runtime.match(asked)
        if token := self.runtime.checkpoints.get(name):
            compat.ask_for_checkpoint(request, token)
        if isinstance(verdict, Entry):
            may_lose = verdict.length <= local or self._local_is_rounded
            if may_lose and self._would_lose_prefix(request, verdict):
                self.pause_sharing(request)
                self.runtime.prefills.keep_place(asked)
                return Wait.SHARING
            return max(verdict.length - local, 0)
        if verdict is Wait.FLUSH:
            log.info("prefixstore: a state has new bytes, so vLLM's prefix cache is emptied.")
            self._cache.forget(self._running.values())
        return verdict if isinstance(verdict, Wait) else 0

    def on_allocated(self, request: Any, external: int) -> None:
        self.sharing_paused.discard(request.request_id)
        self._allocated[request.request_id] = self._running[request.request_id] = request
        self.runtime.admit(request.request_id, external, resumed=request.num_preemptions > 0)

    def build_orders(self, scheduler_output: Any) -> Orders:
        step = compat.scheduled(scheduler_output, self._allocated)
        for name in step.admitted:
            del self._allocated[name]
        return self.runtime.orders(step)

    def on_finished(self, request: Any) -> None:
        self.sharing_paused.discard(request.request_id)
        self._allocated.pop(request.request_id, None)
        self._running.pop(request.request_id, None)
        self.runtime.finish(request.request_id)

    def close(self) -> None:
        for part in (self._listener, self._watcher, self._reader):
            part.close()

    def _would_lose_prefix(self, request: Any, entry: Entry) -> bool:
        """vLLM holds attention blocks past the prefix but no recurrent state to go with them.

        It would fall back to less than we have, so it is asked again with sharing off.
        """
        return (
            self.can_share
            and request.request_id not in self.sharing_paused
            and self._cache.only_attention_reaches(request, entry.length)
        )
