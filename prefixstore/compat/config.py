"""Reading vLLM's configuration, in any of its processes."""

import re
from pathlib import Path
from typing import Any

import psutil
from vllm.platforms import current_platform

from prefixstore.common import arguments
from prefixstore.common.options import CONNECTOR, ConnectorOptions
from prefixstore.protocol.caching import Caching
from prefixstore.protocol.messages import Identity, Ranks
from prefixstore.protocol.tickets import EngineFacts
from prefixstore.store.records import Fingerprint

WHOLE_SEQUENCE_TASKS = ("classify", "embed")


def server_id(vllm_config: Any) -> str:
    """Random, unless the user chose it, and the same in all of one server's processes."""
    config = vllm_config.kv_transfer_config
    return re.sub(r"(_dp\d+)+$", "", config.engine_id) if config else ""


def connector_options(vllm_config: Any) -> ConnectorOptions | None:
    """Ours, alone or inside a MultiConnector."""
    if (config := vllm_config.kv_transfer_config) is None:
        return None
    if config.kv_connector == CONNECTOR:
        return ConnectorOptions.parse(config.kv_connector_extra_config)
    for each in config.kv_connector_extra_config.get("connectors", ()):
        if each.get("kv_connector") == CONNECTOR:
            return ConnectorOptions.parse(each.get("kv_connector_extra_config", {}))
    return None


def workers_here(vllm_config: Any) -> int:
    """Those that share this machine's memory.

    vLLM tells each data-parallel engine of a dense model that it is alone, so those are counted by
    the titles of their processes.
    """
    parallel = vllm_config.parallel_config
    engines = max(parallel.data_parallel_size_local, (parallel.data_parallel_rank_local or 0) + 1)
    if server_id(vllm_config) != vllm_config.kv_transfer_config.engine_id:
        titles = (each.info["cmdline"] or [""] for each in psutil.process_iter(["cmdline"]))
        engines = max(engines, sum("::EngineCore_DP" in title[0] for title in titles))
    return int(engines * parallel.local_world_size)


def has_our_worker(vllm_config: Any) -> bool:
    """`serve` and `config --args` add it, along with the middleware."""
    return str(vllm_config.parallel_config.worker_cls).startswith("prefixstore.")


def has_fixed_cache_size(vllm_config: Any) -> bool:
    cache = vllm_config.cache_config
    return bool(cache.kv_cache_memory_bytes or cache.num_gpu_blocks_override)


def takes_all_memory(vllm_config: Any) -> bool:
    """Whether vLLM leaves free only what its activations need."""
    is_unlimited = vllm_config.cache_config.gpu_memory_utilization in (None, 1)
    return is_unlimited and not has_fixed_cache_size(vllm_config)


def may_pin_memory() -> bool:
    """vLLM turns pinning off where it is unreliable, as on WSL."""
    return bool(current_platform.is_pin_memory_available())


def engine_facts(
    vllm_config: Any,
    fingerprint: Fingerprint,
    room: int,
    caching: Caching,
    has_other_connector: bool,
) -> EngineFacts:
    model = vllm_config.model_config
    step = vllm_config.scheduler_config.max_num_batched_tokens
    page_bytes = max(group.page_bytes for group in fingerprint.groups)
    cache_bytes = (vllm_config.cache_config.num_gpu_blocks or 0) * page_bytes * fingerprint.ranks
    return EngineFacts(
        fingerprint,
        model.max_model_len,
        step,
        pools_every_token(model),
        room,
        caching,
        cache_bytes,
        has_other_connector,
    )


def pools_every_token(model_config: Any) -> bool:
    pooler = model_config.pooler_config
    return pooler is not None and (
        pooler.seq_pooling_type != "LAST" or pooler.task not in (None, *WHOLE_SEQUENCE_TASKS)
    )


def identity(vllm_config: Any, facts: EngineFacts, options: ConnectorOptions) -> Identity:
    model, parallel = vllm_config.model_config, vllm_config.parallel_config
    server, ranks = server_id(vllm_config), None
    # A dense model's engines have data_parallel_size 1, so only the suffix of their id tells.
    if server != vllm_config.kv_transfer_config.engine_id:
        ranks = Ranks(parallel.data_parallel_index, parallel.data_parallel_rank_local or 0)
    return Identity(
        facts,
        server,
        model=arguments.located(model.model_weights or model.model, Path.cwd()),
        served_name=model.served_model_name,
        pools=model.runner_type != "generate",
        ranks=ranks,
        follow=options.follow,
        follow_interval=options.follow_interval,
    )


def weights_stay_put(vllm_config: Any) -> bool:
    """Prefetch offloading streams different layers' weights through the same buffers."""
    return not vllm_config.offload_config.prefetch.offload_group_size
