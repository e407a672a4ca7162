"""A thread for copies that no engine step should wait for."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Generic, TypeVar

import torch

T = TypeVar("T")


class Background(Generic[T]):
    def __init__(self, name: str, device: torch.device) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix=f"prefixstore-{name}")
        self._pending: deque[Future[T]] = deque()
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def submit(self, job: Callable[[], T]) -> None:
        """On CUDA it runs on a stream of its own, after all work that is queued so far."""
        if self._stream is None:
            self._pending.append(self._thread.submit(job))
        else:
            fence = torch.cuda.current_stream(self._device).record_event()
            self._pending.append(self._thread.submit(self._after, fence, job))

    def finished(self, max_wait: float | None = 0) -> list[T]:
        """The results that are ready, after waiting up to `max_wait` seconds for all of them."""
        if self._pending and max_wait != 0:
            wait([self._pending[-1]], max_wait)
        done = []
        while self._pending and self._pending[0].done():
            done.append(self._pending.popleft().result())
        return done

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _after(self, fence: "torch.cuda.Event", job: Callable[[], T]) -> T:
        # A new thread starts on GPU 0, where it would create a context of its own.
        torch.cuda.set_device(self._device)
        fence.synchronize()
        with torch.cuda.stream(self._stream):
            return job()
