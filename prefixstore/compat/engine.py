"""An engine's cache types, requests, block pool and modules."""

import inspect
import math
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vllm.distributed.parallel_state import get_tensor_model_parallel_rank as worker_rank

from prefixstore.common.errors import UnsupportedError
from prefixstore.compat.client_inputs import set_salt
from prefixstore.compat.lookup import vllm_version
from prefixstore.engine.states.copy_plan import Step
from prefixstore.protocol.caching import Caching
from prefixstore.store.records import Kind

__all__ = ["worker_rank"]

DRAFT_METHODS = ("mtp", "eagle", "eagle3", "draft_model", "dflash", "dspark")
# A ring holds a request's last few keys in its one block. So it is copied as a recurrent state is,
# and its block never ends.
_RING, _ENDLESS_BLOCK = "CircularBufferManager", 2**40
# Cache types are allowed by exact name, because a subclass may keep state that pages do not hold.
_KIND_BY_SPEC: dict[str, Kind] = {
    "FullAttentionSpec": "attention",
    "MLAAttentionSpec": "attention",
    "SlidingWindowSpec": "window",
    "MambaSpec": "recurrent",
}
_KIND_BY_SPEC_AND_MANAGER: dict[tuple[str, str], Kind] = {
    ("AttentionSpec", "FullAttentionManager"): "attention",
    ("MLAAttentionSpec", "FullAttentionManager"): "attention",
    ("NVFP4AttentionSpec", "FullAttentionManager"): "attention",
    ("NVFP4AttentionSpec", "SlidingWindowManager"): "window",
    ("NVFP4AttentionSpec", "DFlashSlidingWindowManager"): "window",
    ("AttentionSpec", "SlidingWindowManager"): "window",
    ("AttentionSpec", "DFlashSlidingWindowManager"): "window",
    ("MambaSpec", "MambaManager"): "recurrent",
    ("AttentionSpec", _RING): "recurrent",
}


@dataclass(frozen=True)
class CacheGroup:
    kind: Kind
    block_size: int
    window: int
    specs: dict[str, Any]
    skips_block_ends: bool
    """Whether a prefill may run past the end of the block it began in, and leave the state from
    its start there to be cached. Since 0.35, vLLM remembers such blocks and does not cache them."""
    checkpoint_alignment: int
    chunk_alignment: int
    """Both as in `Caching`."""

    @property
    def is_ring(self) -> bool:
        return self.block_size == _ENDLESS_BLOCK


def cache_groups(kv_cache_config: Any) -> list[CacheGroup]:
    groups = [_cache_group(group) for group in kv_cache_config.kv_cache_groups]
    specs = [spec for group in groups for spec in group.specs.values()]
    is_compressed = any(spec.tokens_per_state not in (1, -1) for spec in specs)
    if is_compressed and not any(group.is_ring for group in groups):
        raise UnsupportedError(
            "prefixstore does not support this model's compressed cache, as it finds no ring that "
            "holds the tokens still to be compressed. Serve the model without it."
        )
    return groups


def _cache_group(group: Any) -> CacheGroup:
    skips_block_ends = False
    if hasattr(group, "manager_config"):
        specs, policy, size = group.kv_cache_specs, group.manager_config.params, group.block_size
        manager = group.manager_cls.__name__
        kinds = {_KIND_BY_SPEC_AND_MANAGER.get((type(s).__name__, manager)) for s in specs.values()}
    else:
        spec, size, manager = group.kv_cache_spec, group.kv_cache_spec.block_size, "its manager"
        specs = getattr(spec, "kv_cache_specs", None) or dict.fromkeys(group.layer_names, spec)
        policy = next(iter(specs.values()))
        kinds = {_KIND_BY_SPEC.get(type(s).__name__) for s in specs.values()}
        skips_block_ends = any(
            getattr(s, "num_prefill_checkpoint_blocks", 0) for s in specs.values()
        )
    kind = kinds.pop() if len(kinds) == 1 else None
    plain = not any(getattr(spec, "non_causal", False) for spec in specs.values())
    if kind is None or not plain or group.host_resident or not group.enable_kv_transfer:
        names = ", ".join(sorted({type(s).__name__ for s in specs.values()}))
        raise UnsupportedError(
            f"prefixstore does not support this model's cache type ({names} with {manager}). It "
            "supports causal full attention, MLA, sliding windows, rings and Mamba-style states. "
            "Serve the model without it."
        )
    window = policy.sliding_window + policy.extra_retained_tokens if kind == "window" else 0
    size = _ENDLESS_BLOCK if manager == _RING else size
    checkpoints = getattr(policy, "prefill_checkpoint_alignment", None) or 0
    chunks = getattr(policy, "prefill_chunk_alignment", 1)
    return CacheGroup(kind, size, window, dict(specs), skips_block_ends, checkpoints, chunks)


def chunk_alignment(groups: Sequence[CacheGroup]) -> int:
    return max(group.chunk_alignment for group in groups)


def caching(vllm_config: Any, groups: Sequence[CacheGroup], block: int, can_cut: bool) -> Caching:
    """`can_cut` says that the engine has our scheduler class."""
    cache = vllm_config.cache_config
    lookahead = getattr(vllm_config, "num_prefill_lookahead_tokens", 0)
    if not cache.enable_prefix_caching:
        return Caching(chunk_alignment=chunk_alignment(groups), lookahead=lookahead)
    is_plain_hybrid = {group.kind for group in groups} == {"attention", "recurrent"}
    alignments = [
        group.checkpoint_alignment
        for group in groups
        if group.kind == "recurrent" and not group.is_ring
    ]
    # vLLM 0.35 counts too few blocks for a hit that runs past its block's end to an in-pass
    # checkpoint, and dies if its cache is full. Our scheduler class stops the hit at that end.
    if any(alignments) and vllm_version().startswith("0.35."):
        if cache.prefix_match_unit and not can_cut:
            raise UnsupportedError(
                "On vLLM 0.35, prefixstore needs its scheduler class for --prefix-match-unit. "
                "Unset VLLM_KV_CACHE_LAYOUT, leave out that flag, or upgrade vLLM."
            )
        alignments = [0]  # as if it had no in-pass checkpoints
    could_take_unit = is_plain_hybrid and not any(group.skips_block_ends for group in groups)
    # Under the unit, a vLLM with in-pass checkpoints notes each block whose end a chunk runs past,
    # and caches no state for it.
    notes_block_ends = could_take_unit and bool(cache.prefix_match_unit) and all(alignments)
    return Caching(
        block,
        cache.prefix_match_unit or 0,
        withheld_tokens(vllm_config, block),
        could_take_unit=could_take_unit,
        can_checkpoint_branches=hasattr(cache, "enable_mamba_shared_prefix_checkpoint"),
        checkpoint_alignment=math.lcm(*alignments) if alignments else 0,
        chunk_alignment=chunk_alignment(groups),
        can_run_on=can_cut and notes_block_ends and vllm_config.speculative_config is None,
        lookahead=lookahead,
        has_recurrent_states=bool(alignments),
    )


def hashes_lag(vllm_config: Any) -> bool:
    """Whether a request can lack the hash of a whole block, for want of the tokens after it."""
    return int(getattr(vllm_config, "num_hash_lookahead_tokens", 0)) > 1


def withheld_tokens(vllm_config: Any, block: int) -> int:
    """A drafter's cache depends on the tokens after it. Since 0.35 a block's hash covers those,
    and before that vLLM gave up the last block."""
    if hasattr(vllm_config, "num_hash_lookahead_tokens"):
        return int(vllm_config.num_hash_lookahead_tokens)
    speculative = vllm_config.speculative_config
    return block if speculative is not None and speculative.method in DRAFT_METHODS else 0


def scheduled(scheduler_output: Any, allocated: Mapping[str, Any]) -> Step:
    """`allocated` are the requests that have been given blocks, and have not run since."""
    tokens = scheduler_output.num_scheduled_tokens
    admitted = {n: each.num_computed_tokens for n, each in allocated.items() if n in tokens}
    # A new request's block tables come with the step. vLLM has to build those of any other.
    new_tables = {each.req_id: each.block_ids for each in scheduler_output.scheduled_new_reqs}
    build_tables = scheduler_output.kv_connector_block_state.get_block_ids
    return Step(tokens, lambda name: new_tables.get(name) or build_tables(name), admitted)


def ask_for_checkpoint(request: Any, token: int) -> None:
    """Have vLLM cache the recurrent state there, unless it has chosen a place itself."""
    if not request.shared_prefix_boundary:
        request.shared_prefix_boundary = token


class OwnCache:
    """vLLM's own prefix cache."""

    def __init__(self, connector: Any) -> None:
        manager = connector._kv_cache_manager
        # Looked up now, so that one that is gone shows before any hit is promised.
        self._computed, self._evict = manager.get_computed_blocks, manager.block_pool.evict_blocks
        self._pool = manager.block_pool
        # Our scheduler class calls this, so a change in its arguments must show now too.
        inspect.signature(manager.truncate_computed_blocks).bind("blocks", "tokens")

    def local_hit(self, request: Any) -> int:
        """The tokens that it could supply by itself."""
        return int(self._computed(request)[1])

    def forget(self, running: Iterable[Any]) -> None:
        """Unlike `reset_prefix_cache`, this works while requests run. They keep their blocks, but
        each gets a salt of its own, so that no other request finds what it caches from now on."""
        for request in running:
            if request.status.name != "PREEMPTED":  # it then has no blocks
                set_salt(request, secrets.token_hex(16))
        self._evict({block.block_id for block in self._pool.blocks if block.block_hash is not None})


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
