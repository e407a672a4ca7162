"""Taking a captured state out of an engine's cache, and writing it to its builder's spool.

The pages are copied in the step that completes them, so no block is held for the write. A held
block would make `reset_prefix_cache` fail. On CUDA they go to pinned memory, since a copy to any
other makes the engine's thread wait for the device.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial

import torch

from prefixstore.common.errors import PrefixStoreError
from prefixstore.protocol.orders import Capture, Captured, footprint
from prefixstore.protocol.spool import Spool
from prefixstore.protocol.tickets import Saved
from prefixstore.store.folder import Folder
from prefixstore.worker.background import Background
from prefixstore.worker.layout import CacheLayout

# As much as one wave of builds takes. A state that finds no room here goes to pageable memory.
STAGING_BYTES = 256 * 2**20


class Saver:
    def __init__(
        self,
        folder: Folder,
        layout: CacheLayout,
        rank: int,
        check: Callable[[], None] = lambda: None,
        may_pin: bool = True,
    ) -> None:
        """`check` runs before each state is written."""
        self._check, self._pins_memory = check, may_pin and layout.device.type == "cuda"
        self._folder, self._layout, self._rank = folder, layout, rank
        self._thread: Background[Captured] = Background("capture", layout.device)
        self.close = self._thread.close
        self._staged_bytes = self._unfinished = 0

    @cached_property
    def _staging(self) -> torch.Tensor:
        """Taken at the first build, since many servers never build."""
        return _pinned(STAGING_BYTES if self._pins_memory else 0)

    def finished(self, max_wait: float | None = 0) -> list[Captured]:
        """The saves that have ended, after waiting up to `max_wait` seconds for all of them."""
        done = self._thread.finished(max_wait)
        self._unfinished -= len(done)
        if not self._unfinished:
            self._staged_bytes = 0
        return done

    def start(self, capture: Capture, spool: str) -> None:
        size = sum(self._layout.page_bytes[group] for group, _ in capture.pages)
        self._unfinished += 1
        try:
            shard = self._room(size)
            self._layout.gather(capture.pages, shard)
        except RuntimeError as error:
            cause = f"The engine has no memory to copy the state into: {error}"
            self._thread.submit(partial(Captured, capture.request, self._rank, error=cause))
        else:
            self._thread.submit(partial(self._save, capture, Spool(self._folder, spool), shard))

    def _room(self, size: int) -> torch.Tensor:
        start = self._staged_bytes
        if start + size > len(self._staging):
            return torch.empty(size, dtype=torch.uint8, device="cpu")
        self._staged_bytes += footprint(size)
        return self._staging[start : start + size]

    def _save(self, capture: Capture, spool: Spool, shard: torch.Tensor) -> Captured:
        self._check()
        data = shard.numpy().data
        if self._rank and not spool.is_here():
            return Captured(capture.request, self._rank, Saved(shard=bytes(data)))
        try:
            checksum = spool.write(capture.salt, self._rank, data)
        except PrefixStoreError as error:
            return Captured(capture.request, self._rank, error=str(error))
        return Captured(capture.request, self._rank, Saved(checksum))


def _pinned(size: int) -> torch.Tensor:
    """Empty if that much cannot be pinned."""
    with suppress(RuntimeError):
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=size > 0)
    return torch.empty(0, dtype=torch.uint8, device="cpu")
