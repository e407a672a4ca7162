"""The tiers' memory: fixed slabs on the device and the host."""

import mmap

import torch

from prefixstore.common.display import format_size
from prefixstore.common.errors import UnsupportedError
from prefixstore.common.log import log
from prefixstore.protocol.device_tier import NoDeviceTier
from prefixstore.protocol.orders import Slot, Tier, footprint
from prefixstore.worker.pinning import pin, unpin

_LEAST_PINNED_BYTES = 16 * 2**20
_reserved: list[tuple[torch.Tensor, NoDeviceTier | None]] = []


def reserve(device: torch.device, size: int, why_none: NoDeviceTier | None = None) -> None:
    """Take device memory now, for this process's next `Tiers`."""
    _reserved[:] = [(_slab(device, size), why_none)]


def is_reserved() -> bool:
    return bool(_reserved)


class Tiers:
    def __init__(
        self,
        device: torch.device,
        device_bytes: int,
        host_bytes: int,
        learned_bytes: int = 0,
        may_shrink: bool = False,
        may_pin: bool = True,
    ) -> None:
        """`may_shrink` lets the host's slabs be smaller, if that much cannot be pinned."""
        self.device, self._pinned = device, False
        self.pins_memory = may_pin and device.type != "cpu"
        """If so, the device can read the host's slabs where they lie."""
        on_device, self.why_no_device_tier = (
            _reserved.pop() if _reserved else _slab_if_room(device, device_bytes)
        )
        while (address := self._allocate(footprint(host_bytes) + learned_bytes)) is None:
            size = format_size(len(self._host))
            if not may_shrink:
                raise UnsupportedError(f"Cannot pin {size} of host memory. Lower host_budget.")
            log.warning("prefixstore: cannot pin %s of host memory, so it tries half.", size)
            if len(self._host) > _LEAST_PINNED_BYTES:
                host_bytes, learned_bytes = host_bytes // 2, learned_bytes // 2
            else:
                host_bytes = learned_bytes = 0
        apart = footprint(host_bytes)
        self.slabs: dict[Tier, torch.Tensor] = {
            "device": on_device,
            "host": self._host[:host_bytes],
            "learned": self._host[apart:],
        }
        self.addresses: dict[Tier, int] = {
            "device": on_device.data_ptr(),
            "host": address,
            "learned": address + apart,
        }
        """Where the device finds each slab."""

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
            unpin(self._host, self.device)

    def _allocate(self, size: int) -> int | None:
        self._host = _slab(torch.device("cpu"), size)
        if not (self.pins_memory and size):
            return int(self._host.data_ptr())
        address = pin(self._host, self.device)
        self._pinned = address is not None
        return address


def _slab(device: torch.device, size: int) -> torch.Tensor:
    """On the host it is page-aligned, and costs nothing until it is written or pinned."""
    # The loader thread writes to the slabs, which an inference tensor would forbid.
    with torch.inference_mode(False):
        if device.type == "cpu" and size:
            return torch.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), dtype=torch.uint8)
        return torch.empty(size, dtype=torch.uint8, device=device)


def _slab_if_room(device: torch.device, size: int) -> tuple[torch.Tensor, NoDeviceTier | None]:
    try:
        return _slab(device, size), None
    except torch.OutOfMemoryError:
        log.warning(
            "prefixstore: no room for a device tier of %s, so states stay in host memory. Lower "
            "device_budget or --gpu-memory-utilization.",
            format_size(size),
        )
        return _slab(device, 0), NoDeviceTier.FAILED
