"""Noticing an offer that vLLM never takes, so that it can be withdrawn and the request run.

vLLM does not say why it leaves a request waiting. But if it merely lacks room, it stops at that
request and runs others. If it goes on to the next in the queue, or runs nothing at all, then the
offer itself may be in the way.
"""

from collections.abc import Callable
from dataclasses import dataclass

# An offer is withdrawn once it has been passed over in this many steps in a row, and for this long.
STEPS, SECONDS = 16, 1.0


@dataclass
class _Streak:
    since: float
    steps: int = 0


class Stalls:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._streaks: dict[str, _Streak] = {}
        self.last_offer: str | None = None
        """The request that was looked up last, if it has an offer and has not been admitted."""
        self.withdrawn: set[str] = set()

    def pass_over(self) -> None:
        """vLLM has gone on to another request."""
        request, self.last_offer = self.last_offer, None
        if request is not None:
            now = self._clock()
            streak = self._streaks.setdefault(request, _Streak(now))
            streak.steps += 1
            if streak.steps >= STEPS and now >= streak.since + SECONDS:
                self.withdrawn.add(request)

    def end_step(self, is_idle: bool) -> None:
        if is_idle:
            self.pass_over()
        elif self.last_offer is not None:
            self.forget(self.last_offer)

    def forget(self, request: str) -> None:
        if request == self.last_offer:
            self.last_offer = None
        self._streaks.pop(request, None)
        self.withdrawn.discard(request)
