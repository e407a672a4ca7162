"""Taking a captured state out of an engine's cache, and writing it to its builder's spool.

The pages are copied in the step that completes them, so no block is held for the write. A held
block would make `reset_prefix_cache` fail.
"""

from collections.abc import Callable
from functools import partial

import torch

from prefixstore.control.spool import Spool
from prefixstore.control.tickets import Saved
from prefixstore.errors import PrefixStoreError
from prefixstore.store.folder import Folder
from prefixstore.transfer.background import Background
from prefixstore.transfer.layout import CacheLayout
from prefixstore.transfer.orders import Capture, Captured


class Saver:
    def __init__(
        self,
        folder: Folder,
        layout: CacheLayout,
        rank: int,
        check: Callable[[], None] = lambda: None,
    ) -> None:
        """`check` runs before each state is written."""
        self._check = check
        self._folder, self._layout, self._rank = folder, layout, rank
        self._thread: Background[Captured] = Background("capture", layout.device)
        self.finished, self.close = self._thread.finished, self._thread.close

    def start(self, capture: Capture, spool: str) -> None:
        size = sum(self._layout.page_bytes[group] for group, _ in capture.pages)
        try:
            shard = torch.empty(size, dtype=torch.uint8, device="cpu")
            self._layout.gather(capture.pages, shard)
        except RuntimeError as error:
            cause = f"The engine has no memory to copy the state into: {error}"
            self._thread.submit(partial(Captured, capture.request, self._rank, error=cause))
        else:
            self._thread.submit(partial(self._save, capture, Spool(self._folder, spool), shard))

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
