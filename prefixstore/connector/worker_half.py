"""The worker half: owns the tiers' memory and carries out the scheduler half's orders."""

from collections.abc import Callable, Mapping
from functools import partial
from time import perf_counter
from typing import Any

from prefixstore.common.errors import PrefixStoreError
from prefixstore.common.log import log
from prefixstore.common.options import ConnectorOptions
from prefixstore.common.versions import is_tested
from prefixstore.compat import config as settings
from prefixstore.compat import engine as compat
from prefixstore.compat.adapter_fault import adapters_leak
from prefixstore.compat.fingerprint import cache_layers, make_fingerprint
from prefixstore.compat.lookup import vllm_version
from prefixstore.compat.parameters import active_parameters
from prefixstore.compat.reloading import loaded_models
from prefixstore.connector.envelopes import Handshake
from prefixstore.connector.weights import WeightWatch
from prefixstore.engine.states.catalog import Catalog
from prefixstore.engine.states.listings import Reader
from prefixstore.engine.states.residency import Residency
from prefixstore.protocol.device_tier import NoDeviceTier
from prefixstore.protocol.orders import Captured, Orders, Outcome, Report, Started
from prefixstore.store.pages import shard_bytes
from prefixstore.store.store import Store
from prefixstore.worker import sizing
from prefixstore.worker.copier import make_copier
from prefixstore.worker.layout import CacheLayout
from prefixstore.worker.loader import Loader
from prefixstore.worker.saver import Saver
from prefixstore.worker.tiers import Tiers, is_reserved

# A step with no forward pass waits this long for copies, instead of spinning against them.
IDLE_WAIT_SECONDS = 0.01
# What a GPU computes while one byte crosses its bus, as on an H100.
_FLOPS_PER_BYTE = 12_000
_NOTHING, _NO_ORDERS = Report(), Orders()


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
        still = settings.weights_stay_put(config)
        models = loaded_models(config)
        self._weights = WeightWatch(models, self._layout.device, still)
        self._rank = compat.worker_rank()
        self._tiers = _tiers(
            config, options, self._layout, partial(shard_bytes, fingerprint.groups)
        )
        self._copy = make_copier(self._layout, self._tiers)
        store = Store(options.store)
        self._loader = Loader(store, self._tiers, self._rank)
        check = partial(self._weights.check, thorough=True)
        self._saver = Saver(store.folder, self._layout, self._rank, check, self._tiers.pins_memory)
        self._report, self._orders = Report(), _NO_ORDERS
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
        tokens_per_byte = 0.0
        if self._layout.device.type != "cpu":
            tokens_per_byte = _FLOPS_PER_BYTE / (2 * active_parameters(config, models[0]))
        started = Started(
            fingerprint,
            self._tiers.capacity,
            resident,
            [*failed.values()],
            tokens_per_byte,
            _reason_for_no_device_tier(config, options, self._tiers),
            adapters_leak(config, self._layout.device),
        )
        self.handshake = Handshake(started, str(self._weights.alarm))

    def before_forward(self, orders: Orders) -> None:
        self._orders = orders
        if orders.check_weights:  # every request is waiting for this
            self._weights.check(thorough=True)
            self._report.weights_checked += 1
        elif not orders.idle:
            self._weights.before_step(perf_counter() - self._last_step)
        self._loader.start(orders)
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
            if isinstance(capture.target, str):
                self._saver.start(capture, capture.target)
            else:  # in order with the steps that reuse its blocks or read its slot
                self._layout.gather(capture.pages, self._tiers.memory(capture.target))
                self._report.captured.append(Captured(capture.request, self._rank))
        for pages, slot in orders.learn:
            self._layout.gather(pages, self._tiers.memory(slot))
        if not orders.idle:
            self._last_step = perf_counter()

    def take_report(self) -> Report | None:
        """vLLM asks in every step, which before 0.31 is not true of `after_forward`."""
        orders, self._orders = self._orders, _NO_ORDERS
        max_wait = IDLE_WAIT_SECONDS if orders.idle else 0
        self._report.loaded += self._loader.finished(max_wait if orders.awaited else 0)
        self._report.captured += self._saver.finished(max_wait)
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


def _tiers(
    config: Any, options: ConnectorOptions, layout: CacheLayout, size: Callable[[int], int]
) -> Tiers:
    device, memory = options.device_budget or 0, sizing.host_memory(settings.workers_here(config))
    is_on_gpu = layout.device.type != "cpu"
    if device and is_on_gpu and not is_reserved() and settings.takes_all_memory(config):
        log.warning(
            "prefixstore: no device tier, as only vLLM's reserve for activations is free. Add all "
            "that `prefixstore config --args` prints, or lower --gpu-memory-utilization."
        )
        device = 0
    host, learned = sizing.host_budgets(options, memory, size)
    may_shrink = options.host_budget is None or (not host and options.learn_budget is None)
    return Tiers(layout.device, device, host, learned, may_shrink, settings.may_pin_memory())


def _reason_for_no_device_tier(
    config: Any, options: ConnectorOptions, tiers: Tiers
) -> NoDeviceTier | None:
    if tiers.capacity["device"]:
        return None
    if tiers.device.type == "cpu":
        return NoDeviceTier.CPU
    if options.device_budget == 0:
        return NoDeviceTier.ZERO_BUDGET
    if tiers.why_no_device_tier is not None:
        return tiers.why_no_device_tier
    if not is_tested(vllm_version()):
        return NoDeviceTier.UNTESTED_VLLM
    if settings.has_fixed_cache_size(config):
        return NoDeviceTier.FIXED_CACHE_SIZE
    return NoDeviceTier.NO_WORKER_CLASS
