"""vLLM's start-up on a GPU that is only a number of bytes.

Its argument parser, model classes, planner and start-up checks are all real. The model is built on
the meta device, and arithmetic stands in for the profile of its memory.
"""

import copy
import functools
import json
import pkgutil
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from portable import ENGINE_ARGS
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.engine.core import EngineCore
from vllm.v1.worker import extensible_kv_cache
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs
from vllm.v1.worker.worker_base import CompilationTimes

from prefixstore.compat import worker as our_worker
from prefixstore.worker import tiers

GIB = 2**30
ACTIVATION_PEAK = GIB
_QWEN = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "mamba_ssm_dtype": "float32",
    "max_position_embeddings": 262_144,
    "vocab_size": 248_320,
    "tie_word_embeddings": True,
}


def _qwen(hidden, intermediate, layers, heads, kv_heads, value_heads):
    return _QWEN | {
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "linear_num_value_heads": value_heads,
    }


SHAPES = {
    "0.8B": _qwen(1024, 3584, 24, 8, 2, 16),
    "4B": _qwen(2560, 9216, 32, 16, 4, 32),
    "27B": _qwen(5120, 17408, 64, 24, 4, 48),
    "attention only": {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "num_hidden_layers": 28,
        "num_attention_heads": 24,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
    },
}


@functools.cache
def _parser():
    return make_arg_parser(FlexibleArgumentParser())


def engine_config(folder, shape, words, card=24):
    """As `vllm serve` would settle it from these arguments, on a card of so many GiB."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(shape))
    given = _parser().parse_args(["--model", str(folder), *words])
    args = AsyncEngineArgs.from_cli_args(given)
    args.skip_tokenizer_init = True
    for name in ("attention_backend", "gdn_prefill_backend", "dtype"):
        setattr(args, name, ENGINE_ARGS[name])
    with pytest.MonkeyPatch.context() as patch:
        total = classmethod(lambda cls, device_id=0: int(card * GIB))
        patch.setattr(type(current_platform), "get_device_total_memory", total)
        return args.create_engine_config(UsageContext.OPENAI_API_SERVER)


@contextmanager
def one_rank(config, folder):
    with set_current_vllm_config(config):
        distributed.init_distributed_environment(1, 0, f"file://{folder}/group", 0, "gloo")
        distributed.initialize_model_parallel()
    try:
        yield
    finally:
        distributed.destroy_model_parallel()
        distributed.destroy_distributed_environment()


def meta_model(config):
    """Call within `one_rank`."""
    with (
        set_current_vllm_config(config),
        set_default_torch_dtype(config.model_config.dtype),
        torch.device("meta"),
    ):
        model = initialize_model(config)
    with set_current_vllm_config(config):
        current_platform.update_block_size_for_backend(config)
    return model


class CardWorker:
    """Takes the place of vLLM's GPU worker. `free` is what the loaded model leaves."""

    device = torch.device("meta")

    def __init__(self, config, layers, free):
        self.vllm_config, self._layers, self._free = config, layers, free
        self.model_runner = SimpleNamespace()

    def get_kv_cache_layer_configs(self):
        return dict(self._layers)

    def determine_available_memory(self):
        return self._free - ACTIVATION_PEAK

    def initialize_from_config(self, plan):
        config = self.vllm_config
        config.compilation_config.resolve_cudagraph_mode_and_sizes(
            AttentionCGSupport.UNIFORM_BATCH,
            "GDNAttentionBackend",
            kv_cache_config=plan,
            max_num_reqs=config.scheduler_config.max_num_seqs,
        )
        if config.cache_config.enable_extensible_kv_cache:
            layout = config.cache_config.get_resolved_kv_cache_layout()
            self.model_runner.extensible_kv_cache = _CardCache(plan, layout)

    def compile_or_warm_up_model(self):
        if not self.vllm_config.cache_config.enable_extensible_kv_cache:
            return CompilationTimes(0, 0)
        free = self._free - reserved_tier()[0]
        size = extensible_kv_cache.measure_kv_cache_bytes(
            init_free_memory=self._free,
            free_memory=free,
            committed_bytes=0,
            requested_memory=self._free,
            transient_peak_bytes=ACTIVATION_PEAK,
        )
        cache = self.model_runner.extensible_kv_cache
        blocks = cache.blocks_within(size)
        cache.set_torch_memory_limit(free - cache.physical_bytes_for(blocks))
        return CompilationTimes(0, 0, blocks)


class _CardCache(extensible_kv_cache.ExtensibleKVCache):
    """vLLM's arithmetic, with no memory behind it."""

    def __init__(self, plan, layout):
        self.size, self.capacity_blocks = plan.kv_cache_tensors[0].size, plan.num_blocks
        _, self.segment_strides = self._segments(plan.kv_cache_tensors, layout)
        self.bytes_per_block = sum(self.segment_strides)
        self.buffer = SimpleNamespace(granularity=2 * 2**20)

    def set_torch_memory_limit(self, num_bytes):
        self.torch_memory_limit = num_bytes


def reserved_tier():
    """Its size, and why that is 0."""
    slab, why_none = tiers._reserved[0] if tiers._reserved else ((), None)
    return len(slab), why_none


def layers_of(config):
    """Call after `meta_model`."""
    with set_current_vllm_config(config):
        return get_kv_cache_layer_configs(config)


def start(config, layers, free):
    """Run the engine's own cache set-up. It raises `ValueError` where vLLM would not start."""
    config = copy.copy(config)
    for part in ("model_config", "cache_config", "compilation_config", "scheduler_config"):
        setattr(config, part, copy.copy(getattr(config, part)))
    kind = CardWorker
    if config.parallel_config.worker_cls.startswith("prefixstore."):
        assert pkgutil.resolve_name(config.parallel_config.worker_cls) is our_worker.Worker
        kind = our_worker._worker_class(CardWorker)
    worker = kind(config, layers, free)
    executor = SimpleNamespace(
        get_kv_cache_layer_configs=lambda: [worker.get_kv_cache_layer_configs()],
        extensible_kv_cache_unsupported_reason=lambda layers: None,
        get_supported_kv_cache_layouts=lambda: [["LBHNC"]],
        set_kv_cache_layout=lambda *layout: None,
        determine_available_memory=lambda: [worker.determine_available_memory()],
        initialize_from_config=lambda plans: worker.initialize_from_config(plans[0]),
        compile_or_warm_up_model=lambda: [worker.compile_or_warm_up_model()],
        extend_kv_cache=lambda blocks: None,
    )
    engine = SimpleNamespace(model_executor=executor, collective_rpc=lambda *call, **more: None)
    try:
        plan = EngineCore._initialize_kv_caches(engine, config)
        tier, why_none = reserved_tier()
    finally:
        tiers._reserved.clear()
    cache = getattr(worker.model_runner, "extensible_kv_cache", None)
    return SimpleNamespace(
        cache_bytes=plan.num_blocks * plan.max_stage_bytes_per_block,
        max_model_len=config.model_config.max_model_len,
        tier=tier,
        why_none=why_none,
        for_activations=cache and cache.torch_memory_limit - tier,
    )
