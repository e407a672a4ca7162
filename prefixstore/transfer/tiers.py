"""The device and host tiers' memory: two fixed slabs."""

import mmap
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from prefixstore.display import format_size
from prefixstore.errors import UnsupportedError
from prefixstore.log import log
from prefixstore.transfer.orders import Slot, Tier, footprint

MAX_DEFAULT_HOST_BYTES = 4 * 2**30
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def default_host_budget(workers: int) -> int:
    """A sixteenth of the machine or container, shared between its workers."""
    memory = psutil.virtual_memory().total
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            memory = min(memory, int(Path(path).read_text()))
    return min(MAX_DEFAULT_HOST_BYTES, int(memory) // 16 // workers)


class Tiers:
    def __init__(
        self, device: torch.device, device_bytes: int, host_bytes: int, learned_bytes: int = 0
    ) -> None:
        self.device = device
        self._pinned = False
        apart = footprint(host_bytes)
        total = apart + learned_bytes if learned_bytes else host_bytes
        if total > psutil.virtual_memory().total:
            raise UnsupportedError(
                f"host_budget and learn_budget come to {format_size(total)}, more than this "
                "machine has. Lower them."
            )
        # The loader thread writes to the slabs, which an inference tensor would forbid.
        with torch.inference_mode(False):
            self._host = _host_slab(total)
            self.slabs: dict[Tier, torch.Tensor] = {
                "device": _device_slab(device, device_bytes),
                "host": self._host[:host_bytes],
                "learned": self._host[apart:],
            }
        if device.type == "cuda" and total:
            # torch's own pinned allocator would round the budget up to a power of two.
            if int(torch.cuda.cudart().cudaHostRegister(self._host_address, total, 0)):
                raise UnsupportedError(
                    f"Cannot pin {format_size(total)} of host memory. Lower host_budget."
                )
            self._pinned = True

    @property
    def capacity(self) -> dict[Tier, int]:
        return {tier: len(slab) for tier, slab in self.slabs.items()}

    def memory(self, slot: Slot) -> torch.Tensor:
        return self.slabs[slot.tier][slot.offset : slot.offset + slot.size]

    def promote(self, source: Slot, target: Slot) -> None:
        self.memory(target).copy_(self.memory(source), non_blocking=True)

    def close(self) -> None:
        if self._pinned:
            self._pinned = False
            torch.cuda.synchronize(self.device)
            torch.cuda.cudart().cudaHostUnregister(self._host_address)

    @property
    def _host_address(self) -> int:
        return int(self._host.data_ptr())


def _host_slab(size: int) -> torch.Tensor:
    """Page-aligned, and costing nothing until it is written or pinned."""
    if not size:
        return torch.empty(0, dtype=torch.uint8)
    return torch.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), dtype=torch.uint8)


def _device_slab(device: torch.device, size: int) -> torch.Tensor:
    if device.type == "cpu":
        return _host_slab(size)
    try:
        return torch.empty(size, dtype=torch.uint8, device=device)
    except torch.OutOfMemoryError:
        log.warning(
            "prefixstore: no room for a device tier of %s, so states stay in host memory. Lower "
            "device_budget or --gpu-memory-utilization.",
            format_size(size),
        )
        return torch.empty(0, dtype=torch.uint8, device=device)
