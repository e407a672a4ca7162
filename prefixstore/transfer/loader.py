"""Reading states from disk into a tier, and verifying them, off the engine's thread."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from time import perf_counter
from typing import NamedTuple

import numpy as np
import torch

from prefixstore.control import presence
from prefixstore.errors import DamageError
from prefixstore.runtime.residency import Slot
from prefixstore.store.records import Buffer
from prefixstore.store.store import Store
from prefixstore.transfer.tiers import Tiers


class Loaded(NamedTuple):
    state: str
    error: str
    seconds: float


class Loader:
    def __init__(self, store: Store, tiers: Tiers, rank: int) -> None:
        self._store, self._tiers, self._rank = store, tiers, rank
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="prefixstore-load")
        self._pending: deque[Future[Loaded]] = deque()
        self._stream = torch.cuda.Stream(tiers.device) if tiers.device.type == "cuda" else None

    def start(self, slots: list[Slot]) -> None:
        """A slot's last tenant may still be read by queued kernels, so loads wait for those."""
        fence = self._tiers.fence()
        self._pending.extend(self._thread.submit(self._load, slot, fence) for slot in slots)

    def finished(self, patience: float | None = 0) -> list[Loaded]:
        """The loads that have ended, after waiting up to `patience` seconds for all of them."""
        if self._pending and patience != 0:
            wait([self._pending[-1]], patience)
        done = []
        while self._pending and self._pending[0].done():
            done.append(self._pending.popleft().result())
        return done

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _load(self, slot: Slot, fence: "torch.cuda.Event | None") -> Loaded:
        started, error = perf_counter(), ""
        try:
            if fence is not None:
                # A new thread starts on GPU 0, where it would create a context of its own.
                torch.cuda.set_device(self._tiers.device)
                fence.synchronize()
            self._read(slot)
        except Exception as fault:  # no fault of the store may stop the engine
            error = str(fault) or type(fault).__name__
            if isinstance(fault, DamageError):
                presence.report_suspect(self._store.folder, slot.state)
        return Loaded(slot.state, error, perf_counter() - started)

    def _read(self, slot: Slot) -> None:
        memory = self._tiers.memory(slot)

        def sink(offset: int, chunk: Buffer) -> None:
            source = np.frombuffer(chunk, dtype=np.uint8)
            target = memory[offset : offset + len(source)]
            if target.is_cuda:
                with torch.cuda.stream(self._stream):
                    target.copy_(torch.from_numpy(source.copy()))  # returns when it has arrived
            else:
                np.copyto(target.numpy(), source)  # torch would start a second thread pool

        self._store.read_shard(slot.state, self._rank, slot.size, sink)
