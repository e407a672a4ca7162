"""A class for --worker-cls that takes the device tier out of vLLM's cache.

vLLM makes connectors only after it has given all free memory to its cache, less what activations
need. Taken here, before the cache is sized, the tier costs the cache its own size and no more.
"""

import functools
from typing import Any

import torch
from vllm.platforms import current_platform

from prefixstore.compat.config import connector_options, workers_here
from prefixstore.compat.lookup import offered
from prefixstore.compat.plugging import vllm_version
from prefixstore.display import format_size
from prefixstore.errors import UsageError
from prefixstore.log import log
from prefixstore.runtime import sizing
from prefixstore.transfer import tiers
from prefixstore.versions import is_tested

_USUAL = {
    "cpu": ("vllm.v1.worker.cpu_worker", "CPUWorker"),
    "cuda": ("vllm.v1.worker.gpu_worker", "Worker"),
}


def __getattr__(name: str) -> type:
    if name != "Worker":
        raise AttributeError(name)
    return _worker_class()


@functools.cache
def _worker_class() -> type:
    usual: Any = offered(*_USUAL.get(current_platform.device_type, _USUAL["cuda"]))

    class Worker(usual):
        def determine_available_memory(self, *args: Any, **kwargs: Any) -> int:
            # Asked first, because a startup plan sets the same field. A plan's size leaves no room
            # for the tier, just as a measured one does not.
            is_sized_by_user = bool(self.vllm_config.cache_config.kv_cache_memory_bytes)
            available: int = super().determine_available_memory(*args, **kwargs)
            if is_sized_by_user or not is_tested(vllm_version()):
                return available
            try:
                return available - _reserve(self, available)
            except (AttributeError, TypeError, torch.OutOfMemoryError) as error:
                log.warning("prefixstore: no device tier, as it could not be reserved: %s", error)
                return available

    return Worker


def _reserve(worker: Any, available: int) -> int:
    config = worker.vllm_config
    if (options := connector_options(config)) is None:
        return 0
    if hasattr(worker, "get_kv_cache_layer_configs"):
        layers = list(worker.get_kv_cache_layer_configs().values())
        specs = [each.spec for each in layers]
    else:
        layers = specs = list(worker.get_kv_cache_spec().values())

    def size(tokens: int) -> int:
        pages = (1 if hasattr(s, "shapes") else -(-tokens // s.block_size) for s in specs)
        return sum(count * spec.page_size_bytes for count, spec in zip(pages, specs, strict=True))

    needed = sum(each.max_memory_usage_bytes(config) for each in layers)
    states, learned = sizing.wanted_bytes(options, size), 0
    if worker.device.type == "cpu":  # where the host tier is as near
        states = 0
    else:
        learned = sizing.learn_budget(options, sizing.host_memory(workers_here(config)))
    peak = int(getattr(worker, "peak_activation_memory", 0))
    share = sizing.device_share(options, states, learned, available, needed, peak)
    if share and share > available - needed:
        raise UsageError(
            f"The device budget of {format_size(share)} leaves vLLM too little of its "
            f"{format_size(available)} of cache. Lower --device-budget."
        )
    tiers.reserve(worker.device, share)
    return share
