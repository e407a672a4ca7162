"""The worker half: owns the tiers' memory and carries out the scheduler half's orders."""

from collections.abc import Mapping
from time import perf_counter
from typing import Any

from vllm.distributed.parallel_state import get_tensor_model_parallel_rank

from prefixstore.compat import engine as compat
from prefixstore.compat.fingerprint import cache_layers, make_fingerprint
from prefixstore.connector.messages import Handshake
from prefixstore.connector.weights import WeightWatch
from prefixstore.errors import PrefixStoreError
from prefixstore.options import ConnectorOptions
from prefixstore.runtime.catalog import Catalog
from prefixstore.runtime.listings import Reader
from prefixstore.runtime.residency import Residency
from prefixstore.store.store import Store
from prefixstore.transfer.copier import make_copier
from prefixstore.transfer.layout import CacheLayout
from prefixstore.transfer.loader import Loader
from prefixstore.transfer.orders import Captured, Orders, Outcome, Report, Started
from prefixstore.transfer.saver import Saver
from prefixstore.transfer.tiers import Tiers, default_host_budget

# A step with no forward pass waits this long for copies, instead of spinning against them.
IDLE_WAIT_SECONDS = 0.01
# Weights can only change between steps, and not in less time than this.
WEIGHT_GAP_SECONDS = 0.002
_NOTHING = Report()


class WorkerHalf:
    def __init__(
        self,
        config: Any,
        groups: list[compat.CacheGroup],
        kv_caches: Mapping[str, Any],
        options: ConnectorOptions,
    ) -> None:
        layers = [cache_layers(group, kv_caches) for group in groups]
        self._layout = CacheLayout(layers)
        fingerprint = make_fingerprint(config, groups, layers, self._layout)
        # Prefetch offloading streams different layers' weights through the same buffers.
        still = not config.offload_config.prefetch.offload_group_size
        self._weights = WeightWatch(compat.loaded_modules(config), self._layout.device, still)
        self._rank = get_tensor_model_parallel_rank()
        usual = default_host_budget(config.parallel_config.world_size_across_dp)
        host_budget = usual if options.host_budget is None else options.host_budget
        learned = usual // 2 if options.learn_budget is None else options.learn_budget
        budgets = (options.device_budget or 0, host_budget, learned * options.learn)
        self._tiers = Tiers(self._layout.device, *budgets)
        self._copy = make_copier(self._layout, self._tiers.slabs)
        store = Store(options.store)
        self._loader = Loader(store, self._tiers, self._rank)
        self._saver = Saver(store.folder, self._layout, self._rank)
        self._report = Report()
        self._released: set[str] = set()
        self._last_step = 0.0

        try:
            with store.read(walk=True):
                pass
            entries = Catalog(Reader(store, fingerprint).updates(store.names())).by_priority()
        except PrefixStoreError:  # the scheduler half says why
            entries = []
        slots = Residency(self._tiers.capacity).fill(entries)
        self._loader.start(Orders(load=slots))
        failed = {e.revision: e for e in self._loader.finished(None) if e.outcome != Outcome.DONE}
        resident = [slot for slot in slots if slot.revision not in failed]
        started = Started(fingerprint, self._tiers.capacity, resident, list(failed.values()))
        self.handshake = Handshake(started, str(self._weights.alarm))

    def before_forward(self, orders: Orders) -> None:
        if orders.check_weights or orders.capture:
            self._weights.check(thorough=True)
            self._report.weights_checked += orders.check_weights
        elif not orders.idle and perf_counter() - self._last_step > WEIGHT_GAP_SECONDS:
            self._weights.check(thorough=False)
        self._loader.start(orders)
        self._released.update(orders.release)
        self._layout.zero(orders.zero)

    def inject(self, orders: Orders) -> None:
        """vLLM calls this before the forward pass in every step that has something to inject."""
        if orders.inject:
            if self._weights.changed:
                # vLLM already counts these tokens as computed, and has no way to take that back.
                raise PrefixStoreError(
                    "The model's weights were changed in place, after states made with the old "
                    "ones were promised to requests. The engine stops rather than answer wrongly. "
                    "After changing weights, call reset_prefix_cache(reset_connector=True)."
                )
            started = perf_counter()
            for source, target in orders.promote:
                self._tiers.promote(source, target)
            self._copy(orders.inject)
            self._report.inject_seconds.append(perf_counter() - started)

    def after_forward(self, orders: Orders) -> None:
        for capture in orders.capture:
            if capture.slot is None:
                self._saver.start(capture)
            else:  # in order with the steps that reuse its blocks or read its slot
                self._layout.gather(capture.pages, self._tiers.memory(capture.slot))
                self._report.captured.append(Captured(capture.request, self._rank))
        patience = IDLE_WAIT_SECONDS if orders.idle else 0
        self._report.loaded += self._loader.finished(patience if orders.awaited else 0)
        self._report.captured += self._saver.finished(patience)
        if not orders.idle:
            self._last_step = perf_counter()

    def take_released(self) -> set[str]:
        released, self._released = self._released, set()
        return released

    def take_report(self) -> Report | None:
        self._report.weights_changed = self._weights.changed
        if self._report == _NOTHING:
            return None
        report, self._report = self._report, Report()
        return report

    def close(self) -> None:
        self._loader.close()
        self._saver.close()
        self._weights.close()
        self._tiers.close()
