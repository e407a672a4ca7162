"""The class that vLLM loads: a thin front for the scheduler half and the worker half."""

from typing import Any

from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, SupportsHMA
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from prefixstore.compat import engine as compat
from prefixstore.compat.support import check_alignment, check_supported
from prefixstore.connector.messages import FromWorkers, Handshake, ToWorkers
from prefixstore.connector.metrics import PromMetrics, Stats
from prefixstore.connector.scheduler import SchedulerHalf
from prefixstore.connector.worker import WorkerHalf
from prefixstore.errors import UnsupportedError
from prefixstore.options import ConnectorOptions
from prefixstore.runtime.eligibility import Wait
from prefixstore.store.folder import Folder


class PrefixStoreConnector(KVConnectorBase_V1, SupportsHMA):
    """Injects stored states into requests that start with a registered prefix.

    vLLM makes one in the scheduler and one in each worker, and its methods are for vLLM alone.
    Both halves start at the handshake: after warm-up, outside the memory pools that sleep
    releases, and before any request.
    """

    _cache_hit_source = CacheHitSource.HOST

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._options = ConnectorOptions.parse(self._kv_transfer_config.kv_connector_extra_config)
        check_supported(vllm_config)
        folder = Folder(self._options.store)
        (folder.create if self._options.fills_itself else folder.require)()
        self._groups = compat.cache_groups(kv_cache_config)
        if not self._groups:
            raise UnsupportedError("This model keeps no cache, so serve it without prefixstore.")
        self._kv_caches: dict[str, Any] = {}
        self._worker: WorkerHalf | None = None
        self._scheduler: SchedulerHalf | None = None

    def shutdown(self) -> None:
        for half in (self._worker, self._scheduler):
            if half is not None:
                half.close()
        self._worker, self._scheduler, self._kv_caches = None, None, {}

    # Worker side

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        if self._worker is not None:
            raise UnsupportedError(
                "vLLM gave prefixstore a second cache. Run one engine in a process."
            )
        self._kv_caches = kv_caches

    def get_handshake_metadata(self) -> Handshake:
        if self._worker is None:
            self._worker = WorkerHalf(
                self._vllm_config, self._groups, self._kv_caches, self._options
            )
        return self._worker.handshake

    def handle_preemptions(self, kv_connector_metadata: ToWorkers) -> None:
        if self._worker is not None:
            self._worker.before_forward(kv_connector_metadata.orders)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        if self._worker is not None:
            self._worker.inject(self._get_connector_metadata().orders)

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Never called for Mamba layers or under full CUDA graphs, so nothing relies on it."""

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **_: Any) -> None:
        """As for `wait_for_layer_load`."""

    def wait_for_save(self) -> None:
        if self._worker is not None and self.has_connector_metadata():
            self._worker.after_forward(self._get_connector_metadata().orders)

    def get_finished(self, finished_req_ids: set[str]) -> tuple[set[str] | None, None]:
        return None if self._worker is None else self._worker.take_released(), None

    def build_connector_worker_meta(self) -> FromWorkers | None:
        report = None if self._worker is None else self._worker.take_report()
        return None if report is None else FromWorkers(report)

    # Scheduler side

    @property
    def _deciding(self) -> SchedulerHalf:
        if self._scheduler is None:
            raise UnsupportedError("vLLM never passed on the workers' handshake to prefixstore.")
        return self._scheduler

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @property
    def supports_divergent_local_hybrid_hits(self) -> bool:
        return self._scheduler is not None and self._scheduler.shares_attention_blocks

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], Any]) -> None:
        if self._scheduler is not None:
            return  # sent again on waking, when nothing of ours has changed
        handshakes = [metadata[rank] for rank in sorted(metadata)]
        if not all(isinstance(each, Handshake) for each in handshakes):
            raise UnsupportedError(
                "This vLLM's MultiConnector passes on only one connector's handshake, and "
                "prefixstore needs its own. Upgrade to vLLM 0.35, or drop the other connector."
            )
        check_alignment(self._vllm_config, self._groups)
        compat.keep_block_size(self._vllm_config)
        self._scheduler = SchedulerHalf(
            self._vllm_config, self._groups, self._kv_cache_manager, handshakes, self._options
        )

    def on_new_request(self, request: Any) -> None:
        self._deciding.on_new_request(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        offer = self._deciding.match(request, num_computed_tokens)
        return None if isinstance(offer, Wait) else offer, False

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._deciding.on_allocated(request, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> ToWorkers:
        return ToWorkers(self._deciding.build_orders(scheduler_output))

    def update_connector_output(self, connector_output: Any) -> None:
        if (message := connector_output.kv_connector_worker_meta) is not None:
            self._deciding.on_report(message.report)

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        return self.request_finished_all_groups(request, [block_ids])

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        return self._deciding.on_finished(request, block_ids), None

    def reset_cache(self) -> bool:
        self._deciding.runtime.doubt_weights()
        return True

    def get_kv_connector_stats(self) -> Stats | None:
        figures = self._scheduler and self._scheduler.runtime.telemetry.take_figures()
        return Stats(figures) if figures else None

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(cls, *args: Any, **kwargs: Any) -> PromMetrics:
        return PromMetrics(*args, **kwargs)


# MultiConnector finds a child's statistics class by name alone, so the name must be registered.
KVConnectorFactory.register_connector(
    PrefixStoreConnector.__name__, "prefixstore.connector", PrefixStoreConnector.__name__
)
