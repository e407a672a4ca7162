"""How much of a GPU to take from vLLM's cache, and how much host memory to hold."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from prefixstore.errors import PrefixStoreError
from prefixstore.options import ConnectorOptions
from prefixstore.store.store import Store
from prefixstore.transfer.orders import footprint

MAX_DEFAULT_DEVICE_BYTES = 2 * 2**30
MAX_DEFAULT_HOST_BYTES = 4 * 2**30
_SHARE_OF_CACHE = 0.1
# vLLM's estimate may turn out too high after warm-up, and it pads a hybrid's groups of layers.
_NEEDED_MARGIN, _ESTIMATE_MARGIN_BYTES = 1.25, 2 * 2**30
_SAMPLED_PROMPTS = 512
_TYPICAL_TOKENS, _CHARACTERS_PER_TOKEN = 500, 3
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def device_share(
    options: ConnectorOptions, states: int, learned: int, available: int, needed: int, peak: int
) -> int:
    """Out of `available` bytes of cache, of which vLLM cannot start without `needed`.

    `states` and `learned` are what could be used. A default never takes what vLLM might need,
    which after warm-up includes a margin that grows with the `peak` of its activations.
    """
    floor = int(needed * _NEEDED_MARGIN) + max(_ESTIMATE_MARGIN_BYTES, peak)
    spare = max(0, min(int(available * _SHARE_OF_CACHE), available - floor))
    stored = options.device_budget
    if stored is None:
        stored = min(states, MAX_DEFAULT_DEVICE_BYTES, spare)
    return max(stored, min(stored + learned, spare))


def wanted_bytes(options: ConnectorOptions, size: Callable[[int], int]) -> int:
    """For the store's states, given the `size` of one of some length, and for one more prompt."""
    lengths = list(_lengths(Store(options.store)))
    if lengths or options.follow or not options.learn:
        lengths += [_TYPICAL_TOKENS] * 2
    return sum(footprint(size(each)) for each in lengths)


def host_memory(workers: int) -> int:
    """One worker's share of the machine or container."""
    memory = psutil.virtual_memory().total
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            memory = min(memory, int(Path(path).read_text()))
    return int(memory) // workers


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


def _lengths(store: Store) -> Iterator[int]:
    """The engine has no fingerprint yet, so any binding will do, or else a guess from the text."""
    with suppress(PrefixStoreError), store.read() as txn:
        for prompt in txn.prompts(txn.names(limit=_SAMPLED_PROMPTS)):
            binding = max(txn.bindings(prompt.name), key=lambda b: b.created, default=None)
            if binding is None:
                yield from [len(prompt.body) // _CHARACTERS_PER_TOKEN] * 2
            else:
                yield from (state.length for s in binding.states if (state := txn.state(s)))
