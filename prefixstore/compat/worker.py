"""A class for --worker-cls that takes the device tier out of vLLM's cache.

vLLM makes connectors only after it has given all free memory to its cache, less what activations
need. Taken here, just as the cache's size is settled, the tier costs the cache its own size and no
more. An extensible cache is settled after warm-up, and any other after profiling.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from vllm.platforms import current_platform

from prefixstore.common.errors import UsageError
from prefixstore.common.log import log
from prefixstore.common.versions import is_tested
from prefixstore.compat import config as settings
from prefixstore.compat.lookup import offered, vllm_version
from prefixstore.protocol.device_tier import NoDeviceTier
from prefixstore.worker import sizing, tiers

SharingRule = Callable[[int], sizing.DeviceShare]
"""From the bytes that vLLM has for its cache, to those that the tier takes."""

_USUAL = {
    "cpu": ("vllm.v1.worker.cpu_worker", "CPUWorker"),
    "cuda": ("vllm.v1.worker.gpu_worker", "Worker"),
}


def __getattr__(name: str) -> type:
    if name != "Worker":
        raise AttributeError(name)
    return _worker_class(offered(*_USUAL.get(current_platform.device_type, _USUAL["cuda"])))


@functools.cache
def _worker_class(usual: Any) -> type:
    class Worker(usual):
        _share_of: SharingRule | None = None

        def determine_available_memory(self, *args: Any, **kwargs: Any) -> int:
            # Asked first, because a startup plan sets the same field. A plan's size leaves no room
            # for the tier, just as a measured one does not.
            has_fixed_size = settings.has_fixed_cache_size(self.vllm_config)
            available: int = super().determine_available_memory(*args, **kwargs)
            if _may_reserve(self) and not has_fixed_size:
                with _or_no_tier(self.device):
                    # Now, as vLLM changes its block size once it has planned the cache.
                    self._share_of = _sharing_rule(self)
                    if not _is_extensible(self):
                        share = self._share_of(available)
                        tiers.reserve(self.device, *share)
                        return available - share.size
            return available

        def compile_or_warm_up_model(self, *args: Any, **kwargs: Any) -> Any:
            result = super().compile_or_warm_up_model(*args, **kwargs)
            if self._share_of is not None and _is_extensible(self):
                with _or_no_tier(self.device):
                    left = _take_blocks(self, result.num_kv_blocks, self._share_of)
                    return result._replace(num_kv_blocks=left)
            return result

    return Worker


def _may_reserve(worker: Any) -> bool:
    return is_tested(vllm_version()) and settings.connector_options(worker.vllm_config) is not None


def _is_extensible(worker: Any) -> bool:
    return bool(getattr(worker.vllm_config.cache_config, "enable_extensible_kv_cache", False))


@contextmanager
def _or_no_tier(device: torch.device) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # an engine can do without it
        log.warning("prefixstore: the device tier could not be reserved: %s", error)
        tiers.reserve(device, 0, NoDeviceTier.FAILED)


def _take_blocks(worker: Any, blocks: int, share_of: SharingRule) -> int:
    """Take the tier from an extensible cache that has room for `blocks`. Returns those left."""
    cache = worker.model_runner.extensible_kv_cache
    mapped = cache.physical_bytes_for(blocks)
    most_rounding = cache.physical_bytes_for(1)  # vLLM maps memory in whole granules
    share = share_of(mapped - most_rounding)
    left = cache.blocks_within(mapped - share.size)
    # vLLM has just limited torch to what activations need. The tier comes on top of that.
    limit = cache.torch_memory_limit
    cache.set_torch_memory_limit(limit + share.size)
    try:
        tiers.reserve(worker.device, *share)
    except torch.OutOfMemoryError:
        cache.set_torch_memory_limit(limit)
        raise
    return int(left)


def _sharing_rule(worker: Any) -> SharingRule:
    from prefixstore.compat.cache_needs import cache_layers, cache_needs, state_bytes

    config, layers = worker.vllm_config, cache_layers(worker)
    options = settings.connector_options(config)
    assert options is not None
    size = functools.partial(state_bytes, layers)
    wanted = sizing.WantedBytes(stored=0, learned=0, one_state=size(sizing.TYPICAL_TOKENS))
    if worker.device.type != "cpu":  # where the host tier is as near
        host_memory = sizing.host_memory(settings.workers_here(config))
        wanted = wanted._replace(
            stored=sizing.wanted_bytes(options, size),
            learned=sizing.learn_budget(options, host_memory),
        )
    needs = cache_needs(config, layers, is_before_capture=not _is_extensible(worker))
    return lambda cache_bytes: sizing.device_share(options, wanted, cache_bytes, needs)
