"""The manual's table of block and state sizes, as vLLM works them out for one GPU.

.lanes/cuda/python scripts/model_table.py
"""

import json
import logging
import tempfile
import tomllib
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import portable  # type: ignore[import-not-found]  # stands in for the GPU, so it precedes vLLM
import torch
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.utils import resolve_kv_cache_layout
from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs
from vllm.v1.worker.worker_base import WorkerBase

from prefixstore.compat.engine import cache_groups
from prefixstore.store.pages import shard_bytes
from prefixstore.store.records import Group

MIB = 2**20
SHAPES = Path(__file__).parent / "model_shapes" / "models.toml"


def model_configs() -> dict[str, dict[str, Any]]:
    shapes = tomllib.loads(SHAPES.read_text())
    return {
        name: shapes["families"].get(settings.pop("family", None), {}) | settings
        for name, settings in shapes["models"].items()
    }


def _engine_config(model: dict[str, Any], folder: str) -> Any:
    portable.ops.relu_squared = portable.never_called  # Nemotron's layers look this kernel up
    Path(folder, "config.json").write_text(json.dumps(model))
    # The default kernels need a GPU. Triton's accept the same block sizes as FlashAttention's.
    kernels = portable.MLA_ARGS if "kv_lora_rank" in model else portable.ENGINE_ARGS
    args = EngineArgs(model=folder, skip_tokenizer_init=True, **kernels | {"dtype": "bfloat16"})
    return args.create_engine_config(UsageContext.OPENAI_API_SERVER)


def _cache_layers(config: Any, folder: str) -> Any:
    """Builds the model with no weights, and settles the block size in `config`."""
    distributed.init_distributed_environment(1, 0, f"file://{folder}/group", 0, "gloo")
    distributed.initialize_model_parallel()
    try:
        with set_default_torch_dtype(config.model_config.dtype), torch.device("meta"):
            initialize_model(config)
        current_platform.update_block_size_for_backend(config)
        return get_kv_cache_layer_configs(config)
    finally:
        distributed.destroy_model_parallel()
        distributed.destroy_distributed_environment()


def _stored_groups(config: Any, layers: Any) -> list[Group]:
    """As in an engine's fingerprint, whose pages leave out vLLM's padding."""
    layouts = WorkerBase.get_supported_kv_cache_layouts(SimpleNamespace(vllm_config=config))
    resolve_kv_cache_layout(config, [layouts], layers.values())
    plan = SimpleNamespace(kv_cache_groups=get_global_kv_cache_groups(config, [layers]))
    return [
        Group(
            group.kind,
            0 if group.kind == "recurrent" else group.block_size,
            sum(spec.real_page_size_bytes for spec in group.specs.values()),
            group.window,
        )
        for group in cache_groups(plan)
    ]


def row(name: str, model: dict[str, Any]) -> str:
    with tempfile.TemporaryDirectory() as folder:
        config = _engine_config(model, folder)
        with set_current_vllm_config(config):
            groups = _stored_groups(config, _cache_layers(config, folder))
    block = config.cache_config.block_size
    first = shard_bytes(groups, block)
    further = shard_bytes(groups, 2 * block) - first
    return f"| {name} | {block:,} | {first / MIB:.1f} | {further / MIB:.1f} |"


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # vLLM logs to standard output
    print("| Model | Block (tokens) | State of one block (MiB) | Each further block (MiB) |")
    print("|---|--:|--:|--:|")
    for name, model in model_configs().items():
        print(row(name, model), flush=True)
