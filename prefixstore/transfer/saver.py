"""Streaming a captured state from an engine's cache to its builder, off the engine's thread."""

from collections.abc import Callable
from functools import partial

from prefixstore.control import tickets
from prefixstore.errors import PrefixStoreError
from prefixstore.store.folder import Folder
from prefixstore.transfer.background import Background
from prefixstore.transfer.layout import CacheLayout
from prefixstore.transfer.orders import Capture, Captured


class Saver:
    """The scheduler half keeps a capture's blocks from reuse until every worker has reported."""

    def __init__(
        self,
        folder: Folder,
        layout: CacheLayout,
        rank: int,
        check: Callable[[], None] = lambda: None,
    ) -> None:
        """`check` runs before each state is read."""
        self._check = check
        self._folder, self._layout, self._rank = folder, layout, rank
        self._thread: Background[Captured] = Background("capture", layout.device)
        self.finished, self.close = self._thread.finished, self._thread.close

    def start(self, capture: Capture) -> None:
        self._thread.submit(partial(self._save, capture))

    def _save(self, capture: Capture) -> Captured:
        self._check()
        pieces = self._layout.read(capture.pages)
        if self._rank and not tickets.can_reach(self._folder, capture.salt):
            return Captured(capture.request, self._rank, tickets.Saved(shard=b"".join(pieces)))
        try:
            checksum = tickets.file_shard(self._folder, capture.salt, self._rank, pieces)
        except PrefixStoreError as error:
            return Captured(capture.request, self._rank, error=str(error))
        return Captured(capture.request, self._rank, tickets.Saved(checksum))
