"""How much of a GPU to take from vLLM's cache, and how much host memory to hold."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from prefixstore.common.display import format_size
from prefixstore.common.errors import PrefixStoreError, UsageError
from prefixstore.common.options import ConnectorOptions
from prefixstore.protocol.device_tier import NoDeviceTier
from prefixstore.protocol.orders import footprint
from prefixstore.store.store import Store

MAX_DEFAULT_DEVICE_BYTES = 2 * 2**30
MAX_DEFAULT_HOST_BYTES = 4 * 2**30
_SHARE_OF_CACHE = 0.1
_SAMPLED_PROMPTS = 512
TYPICAL_TOKENS, _CHARACTERS_PER_TOKEN = 500, 3
_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


class CacheNeeds(NamedTuple):
    """The bytes of cache that vLLM must keep."""

    longest_request: int
    required_request: int
    """The same, unless --max-model-len is -1. vLLM then shortens that request until it fits."""
    sequences: int
    """For one block for each of --max-num-seqs, where vLLM insists on that."""


class WantedBytes(NamedTuple):
    """The bytes of device tier that states could use."""

    stored: int
    learned: int
    one_state: int
    """Of a typical length. A tier of less would be of no use."""


class DeviceShare(NamedTuple):
    size: int
    why_none: NoDeviceTier | None = None


def device_share(
    options: ConnectorOptions, wanted: WantedBytes, cache: int, needs: CacheNeeds
) -> DeviceShare:
    """Out of `cache` bytes. A default never stops vLLM's start, nor shortens its requests."""
    if options.device_budget is not None:
        _check_device_budget(options.device_budget, cache, needs)
        return DeviceShare(options.device_budget)
    limits = {
        NoDeviceTier.MAX_MODEL_LEN: cache - needs.longest_request,
        NoDeviceTier.MAX_NUM_SEQS: cache - needs.sequences,
        NoDeviceTier.SMALL_CACHE: int(cache * _SHARE_OF_CACHE),
    }
    tightest = min(limits, key=lambda reason: limits[reason])
    if limits[tightest] < wanted.one_state:
        return DeviceShare(0, tightest)
    useful = min(wanted.stored, MAX_DEFAULT_DEVICE_BYTES) + wanted.learned
    if not useful:
        return DeviceShare(0, NoDeviceTier.ZERO_BUDGET)
    return DeviceShare(min(useful, limits[tightest]))


def _check_device_budget(budget: int, cache: int, needs: CacheNeeds) -> None:
    most = max(0, cache - max(needs.required_request, needs.sequences))
    if budget > most:
        raise UsageError(
            f"The device budget of {format_size(budget)} leaves vLLM too little of its "
            f"{format_size(cache)} of cache. Lower --device-budget to {most // 2**20}MiB or less."
        )


def wanted_bytes(options: ConnectorOptions, size: Callable[[int], int]) -> int:
    """For the store's states, given the `size` of one of some length, and for one more prompt."""
    lengths = list(_lengths(Store(options.store)))
    if lengths or options.follow or not options.learn:
        lengths += [TYPICAL_TOKENS] * 2
    return sum(footprint(size(each)) for each in lengths)


def host_memory(workers: int) -> int:
    """One worker's share of the machine's memory, or of its container's if that is less."""
    memory = psutil.virtual_memory().total
    for path in _memory_limit_files():
        with suppress(OSError, ValueError):
            memory = min(memory, int(path.read_text()))
    return int(memory) // workers


def host_budgets(
    options: ConnectorOptions, memory: int, size: Callable[[int], int]
) -> tuple[int, int]:
    """For stored states and for learned ones, in a worker that may have `memory`."""
    stored, learned = host_budget(options, memory, size), learn_budget(options, memory)
    if stored + learned > memory:
        raise UsageError(
            f"host_budget and learn_budget come to {format_size(stored + learned)} for each "
            f"worker, but this machine or container has {format_size(memory)} for each. Lower them."
        )
    return stored, learned


def host_budget(options: ConnectorOptions, memory: int, size: Callable[[int], int]) -> int:
    """The default grows to hold the largest state, as far as a quarter of `memory`."""
    if options.host_budget is not None:
        return options.host_budget
    sizes = (footprint(size(each)) for each in set(_lengths(Store(options.store))))
    return max([_usual(memory), *(each for each in sizes if each <= memory // 4)])


def learn_budget(options: ConnectorOptions, memory: int) -> int:
    usual = _usual(memory) // 2
    return options.learn * (usual if options.learn_budget is None else options.learn_budget)


def _usual(memory: int) -> int:
    return min(MAX_DEFAULT_HOST_BYTES, memory // 16)


def _memory_limit_files() -> Iterator[Path]:
    """Those of this process's control groups, in version 1 or 2, and of all the groups above."""
    groups = {Path()}
    with suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers in ("", "memory"):
                group = Path(name.lstrip("/"))
                groups |= {group, *group.parents}
    for group in groups:
        yield _CGROUPS / group / "memory.max"
        yield _CGROUPS / "memory" / group / "memory.limit_in_bytes"


def _lengths(store: Store) -> Iterator[int]:
    """The engine has no fingerprint yet, so any binding will do, or else a guess from the text."""
    with suppress(PrefixStoreError), store.read() as txn:
        for prompt in txn.prompts(txn.names(limit=_SAMPLED_PROMPTS)):
            binding = max(txn.bindings(prompt.name), key=lambda b: b.created, default=None)
            if binding is None:
                yield from [len(prompt.body) // _CHARACTERS_PER_TOKEN] * 2
            else:
                yield from (state.length for s in binding.states if (state := txn.state(s)))
