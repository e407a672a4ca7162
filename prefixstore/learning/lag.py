"""How late a request may be because of what we did to those ahead of it.

The rest of a chunk that we shorten comes back in a later step, and takes room from the queue there.
"""

from collections.abc import Collection

from prefixstore.runtime.prefills import Chunk
from prefixstore.runtime.request import Request

# In a backlog, other requests take any room that we leave. So after this many steps of one, the
# engine counts as having caught up. Otherwise a busy engine would never learn again.
LONG_BACKLOG = 8


class Lag:
    def __init__(self) -> None:
        self._step = self._backlog_steps = 0
        self._steps_behind = 0
        """The steps in which we put work off despite having room. Catching up clears them."""
        self._newest: Request | None = None

    def arrive(self, request: Request) -> None:
        request.arrived, self._newest = self._step, request

    def of(self, request: Request) -> int:
        """The steps that it may have lost to us, which are at most those since it arrived."""
        return min(request.delay + self._steps_behind, self._step - request.arrived)

    def end_step(self, unfinished: Collection[Chunk]) -> None:
        self._step += 1
        # There is a backlog if vLLM has not yet looked up the newest request.
        has_backlog = self._newest is not None and self._newest.verdict is None
        self._backlog_steps = self._backlog_steps + 1 if has_backlog else 0
        has_caught_up = not (has_backlog or unfinished)
        if has_caught_up or self._backlog_steps > LONG_BACKLOG:
            self._steps_behind = 0
        elif not has_backlog and any(chunk.is_ours for chunk in unfinished):
            self._steps_behind += 1
