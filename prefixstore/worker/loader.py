"""Reading states from disk into a tier, and verifying them, off the engine's thread."""

import mmap
from collections.abc import Callable
from functools import partial
from time import perf_counter

import numpy as np
import torch

from prefixstore.common.errors import DamageError, SupersededError
from prefixstore.protocol import suspects
from prefixstore.protocol.orders import Fetch, Loaded, Orders, Outcome, Slot
from prefixstore.store.records import CHUNK_BYTES, Buffer, revised_state
from prefixstore.store.store import Store
from prefixstore.worker.background import Background
from prefixstore.worker.tiers import Tiers

_PLACE_BYTES = 16 * CHUNK_BYTES


class Loader:
    def __init__(self, store: Store, tiers: Tiers, rank: int) -> None:
        self._store, self._tiers, self._rank = store, tiers, rank
        # Apart, so that a state that was fetched never waits behind a stalled disk.
        self._disk: Background[Loaded] = Background("load", tiers.device)
        self._memory: Background[Loaded] = Background("place", tiers.device)
        self._fetched: dict[str, mmap.mmap] = {}

    def start(self, orders: Orders) -> None:
        """A slot's last tenant may still be read by queued kernels, so loads wait for those."""
        for revision in orders.discard:
            self._fetched.pop(revision, None)
        for fetch in orders.fetch:
            self._disk.submit(partial(self._attempt, fetch.revision, partial(self._fetch, fetch)))
        for slot in orders.load:
            if (buffer := self._fetched.pop(slot.revision, None)) is not None:
                self._memory.submit(partial(self._place, slot, buffer))
            else:
                self._disk.submit(partial(self._attempt, slot.revision, partial(self._load, slot)))

    def finished(self, max_wait: float | None = 0) -> list[Loaded]:
        """The loads that have ended, after waiting up to `max_wait` seconds for all of them."""
        placed = self._memory.finished(max_wait)
        return placed + self._disk.finished(0 if placed else max_wait)

    def close(self) -> None:
        self._disk.close()
        self._memory.close()

    def _attempt(self, revision: str, read: Callable[[], None]) -> Loaded:
        started, outcome, error = perf_counter(), Outcome.DONE, ""
        try:
            read()
        except SupersededError:
            outcome = Outcome.SUPERSEDED
        except Exception as fault:  # no fault of the store may stop the engine
            outcome, error = Outcome.FAILED, str(fault) or type(fault).__name__
            if isinstance(fault, DamageError):
                suspects.report(self._store.folder, revised_state(revision))
        return Loaded(revision, outcome, error, perf_counter() - started)

    def _fetch(self, fetch: Fetch) -> None:
        buffer = mmap.mmap(-1, fetch.size, flags=mmap.MAP_PRIVATE)
        sink = partial(_copy, torch.frombuffer(buffer, dtype=torch.uint8))
        self._store.read_shard(fetch.revision, self._rank, fetch.size, sink)
        self._fetched[fetch.revision] = buffer

    def _load(self, slot: Slot) -> None:
        sink = partial(_copy, self._tiers.memory(slot))
        self._store.read_shard(slot.revision, self._rank, slot.size, sink)

    def _place(self, slot: Slot, buffer: mmap.mmap) -> Loaded:
        memory, source = self._tiers.memory(slot), memoryview(buffer)
        for offset in range(0, slot.size, _PLACE_BYTES):
            _copy(memory, offset, source[offset : offset + _PLACE_BYTES])
        return Loaded(slot.revision)


def _copy(memory: torch.Tensor, offset: int, chunk: Buffer) -> None:
    source = np.frombuffer(chunk, dtype=np.uint8)
    target = memory[offset : offset + len(source)]
    if target.is_cuda:
        target.copy_(torch.from_numpy(source.copy()))  # returns when it has arrived
    else:
        np.copyto(target.numpy(), source)  # torch would start a second thread pool
