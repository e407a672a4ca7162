"""The settings of an engine with no model, and the vLLM configuration that they stand for.

By default the sizes are those of Qwen3.5-4B on an H100.
"""

import json
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from vllm import config as configs
from vllm.v1 import kv_cache_interface as caches
from vllm.v1.core import single_type_kv_cache_manager as managers

from prefixstore.common.options import ConnectorOptions
from prefixstore.server.launch.vllm_flags import transfer_config
from prefixstore.store.records import Fingerprint, Group
from prefixstore.store.store import Store

MAX_TOKENS = 2**18
PAGE_BYTES = 18 * 2**20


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
    bus_bytes_a_second: float = 50e9
    load_steps: int = 0
    """How many steps a state takes to come from disk."""
    slots: int = 256
    """--max-num-seqs."""
    step_tokens: int = 8192
    """--max-num-batched-tokens."""
    threshold: int = 0
    """--long-prefill-token-threshold."""
    policy: str = "fcfs"
    reserves_whole_prompt: bool = True
    """--scheduler-reserve-full-isl."""
    reorder_window: int = 0
    """--cache-aware-admission-window."""
    keeps_every_checkpoint: bool = False
    """As when --prefix-cache-retention-interval is unset."""
    lookahead: int = 0
    """The tokens that a drafter reads ahead: one for each MTP module."""
    chunk_alignment: int = 1
    """64 under VLLM_BATCH_INVARIANT."""
    recurrent_groups: int = 3
    checkpoints_in_pass: bool = True
    """Whether the recurrent kernel can keep a state without ending a pass."""
    window: int = 0
    """The size of a group of sliding-window layers, if there is one."""
    encoder_tokens: int = 16384
    """The vision encoder's budget for one step, and the size of its cache."""
    splits_images: bool = True
    """False is --disable-chunked-mm-input."""
    tokenizer: str | None = None
    """A model whose chat template tells the learner where a user's turn begins."""
    kv_events: bool = False
    """Whether vLLM makes KV events. Its publisher drops them, and opens no socket."""

    @property
    def recurrent_block(self) -> int:
        return self.block if self.caching else MAX_TOKENS

    def fingerprint(self) -> Fingerprint:
        groups = [Group("recurrent", 0, PAGE_BYTES)] * self.recurrent_groups
        groups.append(Group("attention", self.block, PAGE_BYTES))
        if self.window:
            groups.append(Group("window", self.block, PAGE_BYTES, self.window))
        fields = {"device": "cuda", "chunk_alignment": str(self.chunk_alignment)}
        return Fingerprint(fields, tuple(groups), 1, self.block)


def vllm_config(setup: Setup, store: Path, other_connector: dict[str, Any] | None) -> Any:
    transfer = other_connector and configs.KVTransferConfig(**other_connector)
    if setup.connector:
        Store(store).folder.create()
        options = ConnectorOptions(store).changed({"learn": setup.learn})
        transfer = configs.KVTransferConfig(**transfer_config(options, other_connector))
    # Named only where it is wanted, since vLLM 0.35 does not know it.
    reordering: dict[str, Any] = {}
    if setup.reorder_window:
        reordering["cache_aware_admission_window"] = setup.reorder_window
        reordering["cache_aware_admission_threshold"] = 0
    scheduler = configs.SchedulerConfig(
        max_model_len=MAX_TOKENS,
        is_encoder_decoder=False,
        max_num_seqs=setup.slots,
        max_num_batched_tokens=setup.step_tokens,
        async_scheduling=False,
        policy=setup.policy,
        long_prefill_token_threshold=setup.threshold,
        scheduler_reserve_full_isl=setup.reserves_whole_prompt,
        **reordering,
    )
    events = configs.KVEventsConfig(enable_kv_cache_events=True, publisher="null")
    config = configs.VllmConfig(
        model_config=_model_config(setup.tokenizer),
        scheduler_config=scheduler,
        kv_transfer_config=transfer,
        kv_events_config=events if setup.kv_events else None,
    )
    # Set afterwards, because vLLM would change them to suit this machine and that model.
    config.scheduler_config.async_scheduling = setup.is_async
    config.scheduler_config.disable_chunked_mm_input = not setup.splits_images
    config.num_hash_lookahead_tokens = setup.lookahead
    cache = config.cache_config
    cache.block_size, cache.num_gpu_blocks = setup.block, setup.pages
    cache.mamba_block_size = setup.recurrent_block
    cache.enable_prefix_caching, cache.prefix_match_unit = setup.caching, setup.unit
    cache.enable_mamba_shared_prefix_checkpoint = setup.unit is not None
    if setup.keeps_every_checkpoint:
        cache.prefix_cache_retention_interval = None
    return config


def as_with_drafter(setup: Setup) -> Any:
    """While this holds, vLLM's config gives the lookahead that a real drafter's would."""
    return mock.patch.object(configs.VllmConfig, "num_prefill_lookahead_tokens", setup.lookahead)


def cache_layout(setup: Setup, config: Any) -> Any:
    attention = caches.AttentionSpec(
        block_size=setup.block, num_kv_heads=1, head_size=8, dtype=torch.bfloat16
    )
    layers = [_recurrent_layer(setup)] * setup.recurrent_groups
    layers.append(managers.FullAttentionManager.layer_config(attention))
    if setup.window:
        window = managers.SlidingWindowManager.layer_config(attention, sliding_window=setup.window)
        layers.append(window)
    groups = [caches.KVCacheGroup.from_layers({str(n): each}) for n, each in enumerate(layers)]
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


def _recurrent_layer(setup: Setup) -> Any:
    options = {}
    if setup.checkpoints_in_pass:
        options["num_prefill_checkpoint_blocks"] = 1 if setup.caching else 0
        options["prefill_checkpoint_alignment"] = 64
    if setup.chunk_alignment > 1:  # vLLM 0.35 does not know this one
        options["prefill_chunk_alignment"] = setup.chunk_alignment
    spec = caches.MambaSpec(
        block_size=setup.recurrent_block, shapes=((8,),), dtypes=(torch.float32,)
    )
    return managers.MambaManager.layer_config(spec, enable_prefix_caching=setup.caching, **options)


@cache
def _model_config(tokenizer: str | None) -> Any:
    """vLLM wants one, though no model is loaded."""
    shape = {"hidden_size": 64, "num_attention_heads": 1, "num_hidden_layers": 1}
    llama = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
    options = {"tokenizer": tokenizer} if tokenizer else {"skip_tokenizer_init": True}
    with tempfile.TemporaryDirectory() as folder:
        text = json.dumps(llama | shape | {"max_position_embeddings": MAX_TOKENS})
        Path(folder, "config.json").write_text(text)
        return configs.ModelConfig(folder, enforce_eager=True, **options)
