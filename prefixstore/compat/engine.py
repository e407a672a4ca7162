"""Everything that differs between vLLM 0.32 and 0.35, or that leans on its internals."""

from dataclasses import dataclass
from typing import Any

import torch
import vllm
from vllm.model_executor.model_loader.reload.layerwise import LAYERWISE_INFO

from prefixstore.errors import UnsupportedError
from prefixstore.store.records import Kind
from prefixstore.versions import supported_release

RELEASE = supported_release(vllm.__version__)

# Cache types are allowed by exact name, because a subclass may keep state that pages do not hold.
_KIND_BY_SPEC: dict[str, Kind] = {
    "FullAttentionSpec": "attention",
    "SlidingWindowSpec": "window",
    "MambaSpec": "recurrent",
}
_KIND_BY_SPEC_AND_MANAGER: dict[tuple[str, str], Kind] = {
    ("AttentionSpec", "FullAttentionManager"): "attention",
    ("AttentionSpec", "SlidingWindowManager"): "window",
    ("MambaSpec", "MambaManager"): "recurrent",
}


@dataclass(frozen=True)
class CacheGroup:
    kind: Kind
    block_size: int
    window: int
    specs: dict[str, Any]


def cache_groups(kv_cache_config: Any) -> list[CacheGroup]:
    return [_cache_group(group) for group in kv_cache_config.kv_cache_groups]


def _cache_group(group: Any) -> CacheGroup:
    if RELEASE >= (0, 35):
        specs, policy, size = group.kv_cache_specs, group.manager_config.params, group.block_size
        manager = group.manager_cls.__name__
        kinds = {_KIND_BY_SPEC_AND_MANAGER.get((type(s).__name__, manager)) for s in specs.values()}
    else:
        spec, size, manager = group.kv_cache_spec, group.kv_cache_spec.block_size, "its manager"
        specs = getattr(spec, "kv_cache_specs", None) or dict.fromkeys(group.layer_names, spec)
        policy = next(iter(specs.values()))
        kinds = {_KIND_BY_SPEC.get(type(s).__name__) for s in specs.values()}
    kind = kinds.pop() if len(kinds) == 1 else None
    plain = all(
        not getattr(s, "non_causal", False) and s.tokens_per_state in (1, -1)
        for s in specs.values()
    )
    if kind is None or not plain or group.host_resident or not group.enable_kv_transfer:
        names = ", ".join(sorted({type(s).__name__ for s in specs.values()}))
        raise UnsupportedError(
            f"prefixstore does not support this model's cache type ({names} with {manager}). It "
            "supports causal full attention, sliding windows and Mamba-style recurrent state. "
            "Serve the model without it."
        )
    window = policy.sliding_window + policy.extra_retained_tokens if kind == "window" else 0
    return CacheGroup(kind, size, window, dict(specs))


def skips_cache(request: Any) -> bool:
    params = request.sampling_params or request.pooling_params
    return bool(params.skip_reading_prefix_cache)


def wants_prompt_logprobs(request: Any) -> bool:
    params = request.sampling_params
    return params is not None and (
        params.prompt_logprobs is not None
        or getattr(params, "prompt_logprob_token_ids", None) is not None
    )


def skips_block_ends(group: CacheGroup) -> bool:
    """Whether a prefill may run past the end of the block it began in, and leave the state from
    its start there to be cached. 0.35 remembers such blocks and does not cache them."""
    if RELEASE >= (0, 35) or group.kind != "recurrent":
        return False
    return any(spec.num_prefill_checkpoint_blocks for spec in group.specs.values())


def only_attention_reaches(kv_cache_manager: Any, request: Any, tokens: int) -> bool:
    """Whether vLLM's own cache holds this many tokens of attention, but not of recurrent state."""
    _, attention, _, diverged = kv_cache_manager.get_computed_blocks_for_connector(request)
    if not diverged or attention < tokens:
        return False
    return bool(kv_cache_manager.get_computed_blocks(request)[1] < tokens)


def forget_cached_blocks(kv_cache_manager: Any) -> None:
    """Unlike `reset_prefix_cache`, this works while requests run. They keep their blocks."""
    pool = kv_cache_manager.block_pool
    pool.evict_blocks({block.block_id for block in pool.blocks if block.block_hash is not None})


def loaded_modules(vllm_config: Any) -> list[torch.nn.Module]:
    """Every module of this engine's models. A connector is not handed the model, but vLLM lists
    modules for reloading, and the model is the one that holds this engine's cache layers."""
    layers = {id(each) for each in vllm_config.compilation_config.static_forward_context.values()}
    found: dict[int, torch.nn.Module] = {}
    for module in list(LAYERWISE_INFO):
        if id(module) not in found and any(id(each) in layers for each in module.modules()):
            found |= {id(each): each for each in module.modules()}
    return list(found.values())


def started_ns(vllm_config: Any) -> int:
    """When the engine was configured, which is before it read any weights."""
    return int(vllm_config.instance_id.partition("_")[0])


def keep_block_size(vllm_config: Any) -> None:
    """Mark the resolved block size as chosen, as `--block-size` would.

    A CPU engine process otherwise puts it back to 128 after start-up. Its scheduler then lets a
    prefill that starts inside a block run past that block's end, and caches the state from the
    middle as if it were the state at the end. Every hit starts inside a block.
    """
    if vllm_config.device_config.device_type == "cpu":
        vllm_config.cache_config.user_specified_block_size = True


class ChunkLimit:
    """Holds prefills to a number of tokens in a step, as --long-prefill-token-threshold does. The
    scheduler reads that setting anew in each step."""

    def __init__(self, vllm_config: Any) -> None:
        self._config = vllm_config.scheduler_config
        self._usual, self._limit = self._config.long_prefill_token_threshold, 0

    def set(self, limit: int) -> None:
        """0 lifts it."""
        if limit != self._limit and self._config.enable_chunked_prefill:
            self._limit = limit
            limits = filter(None, (limit, self._usual))
            self._config.long_prefill_token_threshold = min(limits, default=0)
