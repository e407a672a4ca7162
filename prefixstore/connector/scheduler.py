"""The scheduler half: decides each request's hit and turns a step's hits into one plan."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from prefixstore.connector import compat
from prefixstore.connector.capture import Captures
from prefixstore.connector.loads import Supply
from prefixstore.connector.log import log
from prefixstore.connector.messages import Handshake, Orders, Report
from prefixstore.connector.requests import RequestReader
from prefixstore.connector.telemetry import Observer
from prefixstore.connector.watcher import CatalogWatcher
from prefixstore.control.presence import Presence
from prefixstore.control.tickets import Answer
from prefixstore.errors import UnsupportedError
from prefixstore.options import ConnectorOptions
from prefixstore.runtime.catalog import Entry
from prefixstore.runtime.eligibility import ADVICE, Miss
from prefixstore.store.store import Store
from prefixstore.transfer.plan import Injection, Planner


class _Offer(NamedTuple):
    entry: Entry
    local: int


class SchedulerHalf:
    def __init__(
        self,
        config: Any,
        groups: list[compat.CacheGroup],
        kv_cache_manager: Any,
        handshakes: Sequence[Handshake],
        options: ConnectorOptions,
    ) -> None:
        fingerprint = handshakes[0].fingerprint
        for other in handshakes[1:]:
            if differences := fingerprint.differences(other.fingerprint):
                raise UnsupportedError(
                    f"prefixstore needs alike workers; these differ in {differences[0]}."
                )
        store = Store(options.store)
        self._manager = kv_cache_manager
        self._ranks = len(handshakes)
        self._alarms = [handshake.alarm for handshake in handshakes]
        self._reader = RequestReader(config)
        self._watcher = CatalogWatcher(store, fingerprint)
        self._supply = Supply(handshakes, self._watcher.first, options.load_timeout)
        self._planner = Planner(fingerprint.groups, [group.block_size for group in groups])
        self._captures = Captures(
            store.folder, self._planner, Answer(fingerprint, config.model_config.max_model_len)
        )
        self._presence = Presence(store.folder, fingerprint=fingerprint)
        self.observer = Observer(fingerprint, self._supply)

        self._builders: set[str] = set()
        self._verdicts: dict[str, _Offer | Miss] = {}
        self._accepted: dict[str, _Offer] = {}
        self._step_begun = False
        self._idle = True
        self._weights_changed = False
        self._weights_in_doubt = False
        self._checks_awaited = 0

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
        if request.cache_salt and self._captures.notice(request):
            self._builders.add(request.request_id)

    def match(self, request: Any, local: int) -> int | None:
        """Tokens on offer beyond the `local` that vLLM holds, or None to be asked again.

        vLLM may ask many times and drop any offer, so nothing is counted or promised here.
        """
        if not self._step_begun:
            self._begin_step()
        verdict = self._decide(request)
        if verdict is None:
            return None
        if isinstance(verdict, Miss):
            self._verdicts[request.request_id] = verdict
            return 0
        may_be_local = verdict.length <= local or self._local_is_rounded
        if may_be_local and self._would_lose_prefix(request, verdict):
            self._sharing_paused_for.add(request.request_id)
            return None
        self._verdicts[request.request_id] = _Offer(verdict, local)
        return max(verdict.length - local, 0)

    def on_allocated(self, request: Any, external: int) -> None:
        request_id = request.request_id
        self._sharing_paused_for.discard(request_id)
        verdict = self._verdicts.pop(request_id, None)
        counted = not (request.num_preemptions or request_id in self._builders)
        if isinstance(verdict, _Offer) and external:
            if verdict.local + external != verdict.entry.length:
                raise RuntimeError("vLLM took part of a state, which is valid only as a whole.")
            self._accepted[request_id] = verdict
        else:
            self._supply.release(request_id)
        if not counted or verdict is None:
            return
        if isinstance(verdict, Miss):
            self.observer.miss(verdict)
        else:  # with no external tokens, vLLM's cache or another connector held the whole prefix
            self.observer.hit(verdict.entry.name, external)

    def build_orders(self, scheduler_output: Any) -> Orders:
        self._idle = not scheduler_output.total_num_scheduled_tokens
        orders = Orders(load=self._supply.take_loads(), idle=self._idle)
        if self._accepted:
            self._order_injections(scheduler_output, orders)
        self._captures.order(scheduler_output, orders)
        # Only once a request is looked up: until then a sleeping engine's weights may be unmapped.
        if self._weights_in_doubt and self._step_begun:
            orders.check_weights = True
            self._weights_in_doubt = False
            self._checks_awaited += self._ranks
        self._step_begun = False
        return orders

    def on_report(self, report: Report) -> None:
        self._checks_awaited -= report.weights_checked
        if report.weights_changed:
            self._stop_hits()
        for loaded in report.loaded:
            self._supply.acknowledge(loaded)
        for captured in report.captured:
            self._captures.receive(*captured)
        self.observer.timings(report)

    def on_finished(self, request_id: str) -> None:
        self._verdicts.pop(request_id, None)
        self._builders.discard(request_id)
        self._sharing_paused_for.discard(request_id)
        self._supply.release(request_id)
        self._captures.finish(request_id)

    def doubt_weights(self) -> None:
        """Callers reset caches after changing weights, but also to sleep. So look, then go on."""
        self._weights_in_doubt = True

    def close(self) -> None:
        for part in (self._presence, self._watcher, self._captures, self._reader):
            part.close()

    def _begin_step(self) -> None:
        self._step_begun = True
        if not self._weights_changed and any(os.access(a, os.F_OK) for a in self._alarms):
            self._stop_hits()
        if (catalog := self._watcher.poll(self._idle)) is not None:
            self._supply.adopt(catalog)
            self.observer.announce()

    def _decide(self, request: Any) -> Entry | Miss | None:
        request_id, catalog = request.request_id, self._supply.catalog
        if self._weights_changed:
            self._captures.refuse_all(ADVICE[Miss.WEIGHTS_CHANGED])
            return Miss.WEIGHTS_CHANGED
        ticketed = request_id in self._captures
        unsettled = self._weights_in_doubt or self._checks_awaited or self._watcher.worth_waiting
        # A capture needs no catalog and checks the weights itself. vLLM never lets the others wait.
        if unsettled and not (ticketed or compat.skips_cache(request)):
            return None
        traits = self._reader.traits(request, identify_adapter=ticketed or catalog.has_adapters)
        if traits is None:
            return None
        if ticketed:
            self._captures.begin(request_id, traits)
            return Miss.OPTED_OUT
        found = catalog.lookup(request.prompt_token_ids, request.num_tokens, traits)
        return found if isinstance(found, Miss) else self._supply.claim(request_id, found)

    def _would_lose_prefix(self, request: Any, entry: Entry) -> bool:
        """vLLM holds attention blocks past the prefix but no recurrent state to go with them.

        It would fall back to less than we have, so it is asked again with sharing off.
        """
        return (
            self._can_share
            and request.request_id not in self._sharing_paused_for
            and compat.only_attention_reaches(self._manager, request, entry.length)
        )

    def _order_injections(self, scheduler_output: Any, orders: Orders) -> None:
        injections, sources = [], {}
        for request_id, (entry, local) in self._accepted.items():
            self._supply.residency.use(entry.id)
            if entry.id not in sources:
                sources[entry.id] = self._supply.source(entry, orders)
            scheduled = scheduler_output.num_scheduled_tokens[request_id]
            tables = scheduler_output.kv_connector_block_state.get_block_ids(request_id)
            injections.append(Injection(sources[entry.id], entry.length, local, scheduled, tables))
        orders.inject = self._planner.injection(injections)
        for request_id in self._accepted:
            self._supply.release(request_id)
        self._accepted.clear()

    def _stop_hits(self) -> None:
        if not self._weights_changed:
            log.warning("prefixstore: no more hits. %s", ADVICE[Miss.WEIGHTS_CHANGED])
        self._weights_changed = True
        self._captures.refuse_all(ADVICE[Miss.WEIGHTS_CHANGED])
