"""How much cache vLLM must have to start, worked out in a worker by vLLM's own planner."""

import copy
import inspect
from collections.abc import Mapping
from importlib import import_module, util
from typing import Any

from prefixstore.compat.lookup import offered
from prefixstore.worker.sizing import CacheNeeds

_PLANNING = "vllm.v1.core.kv_cache_planning"
_BUILDING = "vllm.v1.core.kv_cache_config_builder"
_planner: Any = import_module(
    _PLANNING if util.find_spec(_PLANNING) else "vllm.v1.core.kv_cache_utils"
)


def cache_layers(worker: Any) -> dict[str, Any]:
    """As the planner takes them: each layer's config, or before vLLM 0.35 its spec."""
    if hasattr(worker, "get_kv_cache_layer_configs"):
        return dict(worker.get_kv_cache_layer_configs())
    return dict(worker.get_kv_cache_spec())


def state_bytes(layers: Mapping[str, Any], tokens: int) -> int:
    """About the size of a state of this many tokens."""
    total = 0
    for spec in _specs(layers):
        pages = 1 if _is_recurrent(spec) else -(-tokens // spec.block_size)
        total += pages * spec.page_size_bytes
    return total


def cache_needs(config: Any, layers: Mapping[str, Any], is_before_capture: bool) -> CacheNeeds:
    """vLLM counts its blocks against --max-num-seqs only before it captures CUDA graphs."""
    if hasattr(_planner, "get_global_kv_cache_groups"):
        groups = _planner.get_global_kv_cache_groups(config, [dict(layers)])
    else:
        groups = _planner.get_kv_cache_groups(config, dict(layers))
    block = _ask("_pool_bytes_per_block", config, groups)
    # vLLM holds one block back, and a drafter can lengthen each group's window by another.
    slack = (1 + len(groups)) * block

    def for_request(tokens: int) -> int:
        shorter = copy.copy(config)
        shorter.model_config = copy.copy(config.model_config)
        shorter.model_config.max_model_len = tokens
        return _ask("_max_memory_usage_bytes_from_groups", shorter, groups) + slack

    for_sequences = 0
    is_hybrid = any(map(_is_recurrent, _specs(layers)))
    has_full_graphs = config.compilation_config.cudagraph_mode.has_full_cudagraphs()
    if is_before_capture and is_hybrid and has_full_graphs:
        for_sequences = config.scheduler_config.max_num_seqs * block
    longest = config.model_config.max_model_len
    fits_length_to_memory = config.model_config.original_max_model_len == -1
    return CacheNeeds(
        longest_request=for_request(longest),
        required_request=for_request(1 if fits_length_to_memory else longest),
        sequences=for_sequences,
    )


def _ask(name: str, config: Any, groups: list[Any]) -> int:
    """Call one of the planner's functions. Which of these arguments it takes differs by version."""
    function = getattr(_planner, f"{name}_from_builder", None) or getattr(_planner, name)
    known = {"vllm_config": config, "kv_cache_groups": groups}
    if get_builder := offered(_BUILDING, "get_kv_cache_config_builder"):
        known["builder"] = get_builder(config)
    taken = inspect.signature(function).parameters
    return int(function(**{name: value for name, value in known.items() if name in taken}))


def _specs(layers: Mapping[str, Any]) -> list[Any]:
    return [getattr(layer, "spec", layer) for layer in layers.values()]


def _is_recurrent(spec: Any) -> bool:
    return hasattr(spec, "shapes")
