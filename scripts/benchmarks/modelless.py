"""vLLM's real scheduler and cache manager with our real scheduler half, and no model.

The sizes are those of Qwen3.5-4B on an H100. The worker only reports, so no state is copied.
"""

import itertools
import json
import tempfile
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from vllm import config as configs
from vllm.distributed.kv_transfer.kv_connector.utils import get_kv_connector_cache_layout
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1 import kv_cache_interface as caches
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from prefixstore.connector.envelopes import FromWorkers, Handshake, ToWorkers
from prefixstore.launch.vllm_flags import transfer_config
from prefixstore.options import ConnectorOptions
from prefixstore.runtime.listings import Listing, Stored, Update
from prefixstore.runtime.scheduler import Scheduler as Runtime
from prefixstore.store.records import Fingerprint, Group, digest, pack_tokens
from prefixstore.store.store import Store
from prefixstore.transfer.orders import Captured, Loaded, Report, Started, Tier
from prefixstore.transfer.pages import shard_bytes

MAX_TOKENS = 2**18
PAGE_BYTES = 18 * 2**20
RECURRENT_GROUPS = 3
# For a modelled time, by arithmetic.
TOKEN_SECONDS, PASS_SECONDS, BUS_BYTES_A_SECOND = 12e-6, 70e-6, 50e9
_HASH = get_hash_fn_by_name("sha256")
kv_cache_utils.init_none_hash(_HASH)


@dataclass(frozen=True)
class Setup:
    block: int = 576
    connector: bool = False
    learn: bool = False
    unit: int | None = None
    caching: bool = True
    is_async: bool = False
    pages: int = 3300
    learn_budget: int = 2 * 2**30
    host_budget: int = 4 * 2**30
    device_budget: int = 2 * 2**30
    """As `serve` takes on an H100. The connector alone has none."""
    threshold: int = 0
    """--long-prefill-token-threshold."""
    policy: str = "fcfs"
    lookahead: int = 0
    """The tokens after a block that its hash covers, as with a drafter."""
    chunk_alignment: int = 1
    """64 under VLLM_BATCH_INVARIANT."""


@dataclass
class _Live:
    request: Any
    reply: Sequence[int]
    when_done: Callable[[], None] | None
    first_step: int


class ModellessEngine:
    def __init__(self, setup: Setup, other_connector: dict[str, Any] | None = None) -> None:
        """With `setup.connector`, the other one runs beside ours."""
        self.setup, self._folder = setup, tempfile.TemporaryDirectory()
        config = _config(setup, Path(self._folder.name), other_connector)
        layout = _cache_layout(setup, config)
        block, hashed = kv_cache_utils.resolve_kv_cache_block_sizes(layout, config)
        get_kv_connector_cache_layout(config)  # as vLLM's engine does
        kind = config.scheduler_config.get_scheduler_cls()
        manager = StructuredOutputManager(config)
        self.scheduler = kind(config, layout, manager, block_size=block, hash_block_size=hashed)
        self._hasher = None
        if setup.caching or config.kv_transfer_config:  # as in vLLM's engine
            self._hasher = kv_cache_utils.get_request_block_hasher(hashed, _HASH, setup.lookahead)
        recurrent, attention = (
            Group("recurrent", 0, PAGE_BYTES),
            Group("attention", block, PAGE_BYTES),
        )
        groups = (*[recurrent] * RECURRENT_GROUPS, attention)
        fields = {"device": "cuda", "chunk_alignment": str(setup.chunk_alignment)}
        self.fingerprint = Fingerprint(fields, groups, 1, block)
        self.runtime = self._shake_hands(other_connector) if setup.connector else None
        self.live: dict[str, _Live] = {}
        self._in_flight: deque[tuple[Any, Any]] = deque()
        self._names = map(str, itertools.count())
        self.computed = self.passes = 0
        """Prompt tokens, and the steps in which each request computed some."""
        self.steps = self.bytes_over_bus = self.preemptions = 0
        self.steps_taken: list[int] = []
        """By each request, from its arrival to its first token."""
        self.seconds = 0.0
        """The CPU time of the scheduler's thread."""
        self.watch: Callable[[Any], None] = lambda scheduled: None

    @property
    def modelled_seconds(self) -> float:
        """The GPU's, for the prompts."""
        bus = self.bytes_over_bus / BUS_BYTES_A_SECOND
        return self.computed * TOKEN_SECONDS + self.passes * PASS_SECONDS + bus

    def close(self) -> None:
        self.scheduler.shutdown()
        self._folder.cleanup()

    def register(
        self, name: str, tokens: Sequence[int], common: bool = False, is_loaded: bool = False
    ) -> None:
        """It `is_loaded` if it was registered before the server started."""
        assert self.runtime is not None
        whole = self.fingerprint.fitted(len(tokens))
        states: dict[str, Stored | None] = {}
        for length in filter(None, (whole, self.runtime._caching.on_grid(whole))):
            packed = pack_tokens(tokens[:length])
            size = shard_bytes(self.fingerprint.groups, length)
            states[digest(packed)] = Stored(f"{digest(packed)}/1", packed, size)
        self.runtime._catalog.apply(Update({name: Listing(tuple(states), common=common)}, states))
        if is_loaded:
            for slot in self.runtime.residency.fill(self.runtime._catalog.entries_of([name])):
                self.runtime.residency.finish_load(slot.revision, ok=True)

    def add(
        self,
        prompt: Sequence[int],
        reply: Sequence[int] = (0,),
        salt: str | None = None,
        when_done: Callable[[], None] | None = None,
        priority: int = 0,
    ) -> Any:
        name, sampling = next(self._names), SamplingParams(max_tokens=len(reply), ignore_eos=True)
        options = {"cache_salt": salt, "priority": priority, "block_hasher": self._hasher}
        started = time.thread_time()
        request = Request(name, prompt, sampling, None, **options)
        self.scheduler.add_request(request)
        self.seconds += time.thread_time() - started
        self.live[name] = _Live(request, reply, when_done, self.steps)
        return request

    def abort(self, name: str) -> None:
        self.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)
        del self.live[name]

    def run(self) -> None:
        while self.live or self._in_flight:
            self.step()

    def step(self) -> None:
        """Under asynchronous scheduling, a step is scheduled while the one before it runs."""
        if self.live:
            started = time.thread_time()
            scheduled = self.scheduler.schedule()
            self.seconds += time.thread_time() - started
            self.steps += 1
            self.preemptions += len(scheduled.preempted_req_ids or ())
            self.watch(scheduled)
            self._in_flight.append((scheduled, self._execute(scheduled)))
        depth = 2 if self.setup.is_async and self.live else 1
        if len(self._in_flight) >= depth:
            self._take_output(*self._in_flight.popleft())

    def worker_output(self, metadata: Any) -> Any:
        """What the connector's worker half would report of a step: all that it was told to do."""
        if not isinstance(metadata, ToWorkers):
            return None
        orders = metadata.orders
        self.bytes_over_bus += sum(slot.size for _, slot in orders.learn if slot.tier != "device")
        self.bytes_over_bus += sum(source.size for source, _ in orders.promote)
        self.bytes_over_bus += sum(PAGE_BYTES for each in orders.inject if each.tier != "device")
        loaded = [Loaded(each.revision) for each in orders.fetch]
        loaded += [Loaded(each.revision) for each in orders.load]
        captured = [Captured(each.request, 0) for each in orders.capture]
        report = FromWorkers(Report(loaded, captured)) if loaded or captured else None
        return KVConnectorOutput(kv_connector_worker_meta=report)

    def _shake_hands(self, other_connector: dict[str, Any] | None) -> Runtime:
        setup, connector = self.setup, self.scheduler.connector
        roles = () if other_connector is None else (other_connector["kv_role"],)
        if other_connector is not None:
            connector = connector._ours
        capacity: dict[Tier, int] = {"device": setup.device_budget, "host": setup.host_budget}
        capacity["learned"] = setup.learn_budget if setup.learn else 0
        crossing = 1 / (BUS_BYTES_A_SECOND * TOKEN_SECONDS)
        started = Started(self.fingerprint, capacity, tokens_per_byte=crossing)
        handshake = Handshake(started, "/no/alarm", other_roles=roles)
        connector.set_xfer_handshake_metadata_pp_aware({(0, 0): handshake})
        runtime: Runtime = connector._scheduler.runtime
        return runtime

    def _execute(self, scheduled: Any) -> Any:
        sampled = []
        for name, tokens in scheduled.num_scheduled_tokens.items():
            live = self.live[name]
            end, prompt = live.request.num_computed_tokens, live.request.num_prompt_tokens
            if end - tokens < prompt:
                self.computed += min(end, prompt) - (end - tokens)
                self.passes += 1
                if end >= prompt and not live.request.num_output_tokens:
                    self.steps_taken.append(self.steps - live.first_step)
            place = min(end - prompt, len(live.reply) - 1)
            sampled.append([] if live.request.is_prefill_chunk else [live.reply[place]])
        names = list(scheduled.num_scheduled_tokens)
        told = self.worker_output(scheduled.kv_connector_metadata)
        return ModelRunnerOutput(req_ids=names, sampled_token_ids=sampled, kv_connector_output=told)

    def _take_output(self, scheduled: Any, output: Any) -> None:
        started = time.thread_time()
        self.scheduler.update_from_output(scheduled, output)
        self.seconds += time.thread_time() - started
        for name in output.req_ids:
            if (live := self.live.get(name)) is not None and live.request.is_finished():
                del self.live[name]
                if live.when_done is not None:
                    live.when_done()


@cache
def _model_config() -> Any:
    """vLLM wants one, though no model is loaded."""
    shape = {"hidden_size": 64, "num_attention_heads": 1, "num_hidden_layers": 1}
    llama = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
    with tempfile.TemporaryDirectory() as folder:
        text = json.dumps(llama | shape | {"max_position_embeddings": MAX_TOKENS})
        Path(folder, "config.json").write_text(text)
        return configs.ModelConfig(folder, skip_tokenizer_init=True, enforce_eager=True)


def _config(setup: Setup, folder: Path, other_connector: dict[str, Any] | None) -> Any:
    transfer = other_connector and configs.KVTransferConfig(**other_connector)
    if setup.connector:
        Store(folder).folder.create()
        options = ConnectorOptions(folder).changed({"learn": setup.learn})
        transfer = configs.KVTransferConfig(**transfer_config(options, other_connector))
    scheduler = configs.SchedulerConfig(
        max_model_len=MAX_TOKENS,
        is_encoder_decoder=False,
        max_num_seqs=256,
        max_num_batched_tokens=8192,
        async_scheduling=False,
        policy=setup.policy,
        long_prefill_token_threshold=setup.threshold,
    )
    config = configs.VllmConfig(
        model_config=_model_config(), scheduler_config=scheduler, kv_transfer_config=transfer
    )
    # Set afterwards, because vLLM would change them to suit this machine and that model.
    config.scheduler_config.async_scheduling = setup.is_async
    config.num_hash_lookahead_tokens = setup.lookahead
    cache = config.cache_config
    cache.block_size, cache.num_gpu_blocks = setup.block, setup.pages
    cache.mamba_block_size = setup.block if setup.caching else MAX_TOKENS
    cache.enable_prefix_caching, cache.prefix_match_unit = setup.caching, setup.unit
    cache.enable_mamba_shared_prefix_checkpoint = setup.unit is not None
    return config


def _cache_layout(setup: Setup, config: Any) -> Any:
    attention = FullAttentionManager.layer_config(
        caches.AttentionSpec(
            block_size=setup.block, num_kv_heads=1, head_size=8, dtype=torch.bfloat16
        )
    )
    # Named only where it is wanted, since vLLM 0.35 does not know it.
    aligned = {}
    if setup.chunk_alignment > 1:
        aligned["prefill_chunk_alignment"] = setup.chunk_alignment
    recurrent = MambaManager.layer_config(
        caches.MambaSpec(
            block_size=config.cache_config.mamba_block_size, shapes=((8,),), dtypes=(torch.float32,)
        ),
        enable_prefix_caching=setup.caching,
        num_prefill_checkpoint_blocks=1 if setup.caching else 0,
        prefill_checkpoint_alignment=64,
        **aligned,
    )
    layers = enumerate([*[recurrent] * RECURRENT_GROUPS, attention])
    groups = [caches.KVCacheGroup.from_layers({str(number): each}) for number, each in layers]
    retention = config.cache_config.prefix_cache_retention_interval
    layout = caches.KVCacheConfig(
        setup.pages, [], groups, prefix_cache_retention_interval=retention
    )
    layout.needs_kv_cache_zeroing = True
    if "OffloadingConnector" in str(config.kv_transfer_config):  # which sizes itself from these
        names = frozenset(name for group in groups for name in group.layer_names)
        layout.pipeline_stages = (caches.KVCacheStage(PAGE_BYTES, names),)
        layout.global_kv_cache_groups = tuple(groups)
    return layout
