"""Pinning host memory where it lies. torch's own allocator would round it up to a power of two.

This goes through the driver, because a failure in the runtime's call would stay behind as its last
error, for torch to raise at the next kernel.
"""

import ctypes
import functools
from typing import Any

import torch

_PORTABLE_AND_MAPPED = 3


def pin(memory: torch.Tensor, device: torch.device) -> int | None:
    """The address that the device knows it by, or None if it cannot be pinned."""
    register, device_pointer, unregister = _driver()
    host, address = ctypes.c_void_p(memory.data_ptr()), ctypes.c_uint64()
    torch.cuda.synchronize(device)  # which makes the device's context this thread's
    if register(host, ctypes.c_size_t(len(memory)), _PORTABLE_AND_MAPPED):
        return None
    if device_pointer(ctypes.byref(address), host, 0):
        unregister(host)
        return None
    return address.value


def unpin(memory: torch.Tensor, device: torch.device) -> None:
    torch.cuda.synchronize(device)
    _driver()[2](ctypes.c_void_p(memory.data_ptr()))


@functools.cache
def _driver() -> list[Any]:
    if torch.version.hip:
        library = ctypes.CDLL(f"libamdhip64.so.{torch.version.hip.partition('.')[0]}")
        names = ("hipHostRegister", "hipHostGetDevicePointer", "hipHostUnregister")
    else:
        library = ctypes.CDLL("libcuda.so.1")
        names = ("cuMemHostRegister_v2", "cuMemHostGetDevicePointer_v2", "cuMemHostUnregister")
    return [getattr(library, name) for name in names]
