"""The class that vLLM loads: a thin front for the scheduler half and the worker half.

On an untested vLLM, any error before a client has been promised a hit makes the connector stand
down. Each hook then gives the answer of a connector that holds nothing.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from prefixstore.common.display import printable
from prefixstore.common.errors import UnsupportedError, UsageError
from prefixstore.common.log import log
from prefixstore.common.options import ConnectorOptions
from prefixstore.common.versions import RANGE, is_tested
from prefixstore.compat import client_inputs, interfaces, scheduling
from prefixstore.compat.lookup import vllm_version
from prefixstore.compat.neighbours import is_in_a_foreign_multi, other_roles
from prefixstore.compat.zeroing import spare_overwritten_blocks
from prefixstore.connector.envelopes import FromWorkers, Handshake, ToWorkers
from prefixstore.connector.metrics import PromMetrics, Stats
from prefixstore.engine.chunking import SchedulerClass
from prefixstore.protocol.orders import Orders, Report
from prefixstore.protocol.tickets import is_our_salt
from prefixstore.store.folder import Folder

if TYPE_CHECKING:
    from prefixstore.connector.scheduler_half import SchedulerHalf
    from prefixstore.connector.worker_half import WorkerHalf
    from prefixstore.engine.scheduler import Scheduler

Hook = Callable[..., Any]
_FALLBACKS: dict[str, Hook] = {}


def _or_else(fallback: Callable[[Any], Any] = lambda self: None) -> Callable[[Hook], Hook]:
    """Marks a method, with what it gives once the connector has stood down."""

    def mark(method: Hook) -> Hook:
        _FALLBACKS[method.__name__] = fallback
        return method

    return mark


class PrefixStoreConnector(interfaces.ConnectorBase, interfaces.SupportsHMA):
    """Injects stored states into requests that start with a registered prefix.

    vLLM makes one in the scheduler and one in each worker, and its methods are for vLLM alone.
    Both halves start at the handshake: after warm-up, outside the memory pools that sleep
    releases, and before any request.
    """

    if interfaces.HOST_SOURCE is not None:
        _cache_hit_source = interfaces.HOST_SOURCE

    def __init__(
        self, vllm_config: Any, role: Any, kv_cache_config: Any, *args: Any, **kwargs: Any
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config, *args, **kwargs)
        self._config = vllm_config
        options = ConnectorOptions.parse(vllm_config.kv_transfer_config.kv_connector_extra_config)
        folder, self._options = Folder(options.store), options
        (folder.create if options.fills_itself else folder.require)()
        self._may_stand_down = not is_tested(vllm_version()) and options.untested_vllm != "fatal"
        self._fault, self._fault_is_known = "", False
        self._kv_caches: dict[str, Any] = {}
        self._worker_half: WorkerHalf | None = None
        self._scheduler_half: SchedulerHalf | None = None
        self._is_alone = False
        """Whether the handshake has shown that the engine has no other connector."""
        self._multi: Any = None
        """Our MultiConnector, if it is in one."""
        self._scheduler_class: SchedulerClass | None = None
        if self._may_stand_down:  # a tested vLLM is spared the time of the guards
            for name in _FALLBACKS:
                setattr(self, name, functools.partial(self._guarded, getattr(self, name)))
        self._check(kv_cache_config)

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: Any) -> None:
        """Any layout will do. But this is the one call that comes before vLLM has a scheduler."""
        scheduling.install(vllm_config)

    @_or_else()
    def _check(self, kv_cache_config: Any) -> None:
        if interfaces.MISSING:
            raise UnsupportedError(f"vLLM's connector API lacks {', '.join(interfaces.MISSING)}.")
        from prefixstore.compat.engine import cache_groups
        from prefixstore.compat.support import check_groups, check_supported

        check_supported(self._config)
        self._groups = cache_groups(kv_cache_config)
        check_groups(self._groups)

    def _guarded(self, method: Hook, *args: Any, **kwargs: Any) -> Any:
        if not self._fault:
            try:
                return method(*args, **kwargs)
            except Exception as error:
                if not self._may_stand_down or isinstance(error, UsageError):
                    raise
                self._stand_down(error)
        return _FALLBACKS[method.__name__](self)

    def _stand_down(self, error: Exception) -> None:
        self._fault = f"{type(error).__name__}: {error}"
        log.error(
            "prefixstore: serving as stock vLLM would, with no hits. vLLM %s is untested (%s are), "
            "and gave %s",
            *(vllm_version(), RANGE, printable(self._fault)),
        )
        if self._scheduler_half is not None:
            self._scheduler_half.parts.trust.stand_down()

    def shutdown(self) -> None:
        for half in (self._worker_half, self._scheduler_half):
            if half is not None:
                half.close()
        self._worker_half, self._scheduler_half, self._kv_caches = None, None, {}
        self.__dict__.pop("scheduler_half", None)

    # Worker side

    @_or_else()
    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        if self._worker_half is not None:
            raise UnsupportedError(
                "vLLM gave prefixstore a second cache. Run one engine in a process."
            )
        self._kv_caches = kv_caches

    def get_handshake_metadata(self) -> Handshake:
        if is_in_a_foreign_multi(self):
            raise UsageError(
                "vLLM's own MultiConnector cannot hold prefixstore beside another connector, whose "
                "blocks a build could spoil. Print the arguments again with `prefixstore config "
                "--args --beside JSON`, where JSON is the other's --kv-transfer-config value."
            )
        handshake: Handshake = self._start_worker()
        return replace(handshake, other_roles=other_roles(self))

    @_or_else(lambda self: Handshake(None, fault=self._fault))
    def _start_worker(self) -> Handshake:
        from prefixstore.connector.worker_half import WorkerHalf

        if self._worker_half is None:
            self._worker_half = WorkerHalf(
                self._config, self._groups, self._kv_caches, self._options
            )
        return self._worker_half.handshake

    def handle_preemptions(self, kv_connector_metadata: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(kv_connector_metadata, ToWorkers):
            self._may_stand_down &= not kv_connector_metadata.orders.promised
            self._before_forward(kv_connector_metadata.orders)

    @_or_else()
    def _before_forward(self, orders: Orders) -> None:
        if self._worker_half is not None:
            self._worker_half.before_forward(orders)

    @_or_else()
    def start_load_kv(self, *args: Any, **kwargs: Any) -> None:
        if self._worker_half is not None:
            self._worker_half.inject(self._get_connector_metadata().orders)

    def wait_for_layer_load(self, *args: Any, **kwargs: Any) -> None:
        """Never called for Mamba layers or under full CUDA graphs, so nothing relies on it."""

    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None:
        """As for `wait_for_layer_load`."""

    @_or_else()
    def wait_for_save(self) -> None:
        if self._worker_half is not None and self.has_connector_metadata():
            self._worker_half.after_forward(self._get_connector_metadata().orders)

    def _report_fault(self) -> FromWorkers | None:
        is_news, self._fault_is_known = not self._fault_is_known, True
        return FromWorkers(Report(fault=self._fault)) if is_news else None

    @_or_else(_report_fault)
    def build_connector_worker_meta(self) -> FromWorkers | None:
        report = None if self._worker_half is None else self._worker_half.take_report()
        return None if report is None else FromWorkers(report)

    # Scheduler side

    def hear_of_multi(self, multi: Any) -> None:
        """Our MultiConnector says so, once vLLM has made its children."""
        self._multi = multi

    def hear_of_scheduler_class(self, facts: SchedulerClass) -> None:
        """Our subclass of vLLM's scheduler says so, before the scheduler half is made."""
        self._scheduler_class = facts

    @property
    def has_scheduler_class(self) -> bool:
        return self._scheduler_class is not None

    @property
    def scheduler(self) -> "Scheduler | None":
        """None before the handshake, and once the connector has stood down."""
        return (
            None if self._fault or self._scheduler_half is None else self._scheduler_half.scheduler
        )

    @functools.cached_property
    def scheduler_half(self) -> "SchedulerHalf":
        if self._scheduler_half is None:
            raise UnsupportedError("vLLM never passed on the workers' handshake to prefixstore.")
        return self._scheduler_half

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @property
    def has_unordered_loads(self) -> bool:
        """Our copies go on the model's own stream, so no step's output need wait for them."""
        return False

    @property
    def may_share_blocks(self) -> bool:
        return (
            self._scheduler_half is not None and not self._fault and self._scheduler_half.can_share
        )

    @property
    def supports_divergent_local_hybrid_hits(self) -> bool:
        """It makes vLLM's lookups slower, so it waits for a state of more than a block."""
        half = self._scheduler_half
        return half is not None and half.has_long_state and self.may_share_blocks

    @_or_else(lambda self: 0)
    def tokens_to_share(self, request: Any, attention: int) -> int:
        """How many tokens the request keeps of attention blocks that lack a recurrent state."""
        if self._multi is not None:
            others_can_share = self._multi.others_can_share
        else:  # vLLM's own MultiConnector gives a request such blocks only if all in it can share
            others_can_share = not self._is_alone
        return self.scheduler_half.tokens_to_share(
            request, attention, others_can_share, self._is_alone
        )

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], Any]) -> None:
        handshakes = [metadata[rank] for rank in sorted(metadata)]
        if handshakes and isinstance(first := handshakes[0], Handshake):
            self._is_alone = not first.other_roles
            client_inputs.refuse_embeddings(
                self._config, first.other_roles
            )  # for the Rust front end
        self._start_scheduler(handshakes)

    @_or_else()
    def _start_scheduler(self, handshakes: list[Any]) -> None:
        from prefixstore.compat import engine, support
        from prefixstore.connector.scheduler_half import SchedulerHalf

        if self._scheduler_half is not None:
            return  # sent again on waking, when nothing of ours has changed
        if not all(isinstance(each, Handshake) for each in handshakes):
            raise UnsupportedError(
                "This vLLM's MultiConnector passes on only one connector's handshake, and "
                "prefixstore needs its own. Upgrade to vLLM 0.35, or drop the other connector."
            )
        for fault in (each.fault for each in handshakes if each.fault):
            raise UnsupportedError(fault)
        support.check_alignment(self._config, self._groups)
        engine.keep_block_size(self._config)
        cache = engine.OwnCache(self)
        self._scheduler_half = SchedulerHalf(
            self._config, self._groups, cache, handshakes, self._options, self._scheduler_class
        )

    def on_new_request(self, request: Any, *args: Any, **kwargs: Any) -> None:
        if getattr(request, "kv_transfer_params", True) is not None:
            restrict = (
                client_inputs.drop_transfer_params
                if self._is_alone
                else client_inputs.contain_position_delta
            )
            restrict(request)
        self._on_new_request(request, *args, **kwargs)

    @_or_else()
    def _on_new_request(self, request: Any) -> None:
        self.scheduler_half.on_new_request(request)

    @_or_else(lambda self: (0, False))
    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int, *, others_tokens: int | None = None
    ) -> tuple[int | None, bool]:
        """Our MultiConnector asks again once the others have offered `others_tokens`."""
        if self._multi is not None and others_tokens is None:
            return 0, False
        offer = self.scheduler_half.match(request, num_computed_tokens, others_tokens or 0)
        if offer and self._may_stand_down:
            self._may_stand_down = is_our_salt(request.cache_salt)
        return offer, False

    @_or_else()
    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self.scheduler_half.on_allocated(request, num_external_tokens)

    @_or_else(lambda self: ToWorkers(Orders()))
    def build_connector_meta(self, scheduler_output: Any) -> ToWorkers:
        orders = self.scheduler_half.build_orders(scheduler_output)
        orders.promised = not self._may_stand_down
        if self._is_alone:
            spare_overwritten_blocks(scheduler_output, orders.inject)
        return ToWorkers(orders)

    @_or_else()
    def update_connector_output(self, connector_output: Any) -> None:
        if (message := connector_output.kv_connector_worker_meta) is not None:
            if message.report.fault:
                raise UnsupportedError(message.report.fault)
            self.scheduler_half.scheduler.report(message.report)

    def request_finished(self, request: Any, block_ids: Any, *args: Any, **kwargs: Any) -> Any:
        return self.request_finished_all_groups(request, [block_ids], *args, **kwargs)

    @_or_else(lambda self: (False, None))
    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        self.scheduler_half.on_finished(request)
        return False, None

    @_or_else(lambda self: False)
    def has_pending_push_work(self) -> bool:
        return (
            self._scheduler_half is not None and self._scheduler_half.parts.captures.awaits_workers
        )

    @_or_else(lambda self: True)
    def reset_cache(self) -> bool:
        self.scheduler_half.scheduler.reset()
        return True

    @_or_else(lambda self: Stats({"disabled": {"interface": 1, "unproved": 0}}))
    def get_kv_connector_stats(self) -> Stats | None:
        news = self._scheduler_half and self._scheduler_half.parts.telemetry.take_news()
        return Stats(news) if news else None

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(cls, *args: Any, **kwargs: Any) -> PromMetrics | None:
        try:
            return PromMetrics(*args, **kwargs)
        except (AttributeError, TypeError) as error:
            log.warning("prefixstore: this vLLM takes no metrics from it: %s", error)
            return None


for _kind in (PrefixStoreConnector, Stats, PromMetrics, Handshake, ToWorkers, FromWorkers):
    interfaces.complete(_kind)
