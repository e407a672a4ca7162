"""The counters as they stood during the last hour, so that `status` can show recent minutes."""

from collections import deque
from collections.abc import Callable

from prefixstore.engine.series import Amounts

MOST_MINUTES = 60
_STEP_SECONDS = 10


class CounterHistory:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._notes: deque[tuple[float, Amounts]] = deque(
            maxlen=MOST_MINUTES * 60 // _STEP_SECONDS + 1
        )
        self._note_at = float("-inf")

    def note_if_due(self, amounts: Callable[[], Amounts]) -> None:
        """Call before a step counts anything."""
        if (now := self._clock()) >= self._note_at:
            self._note_at = now + _STEP_SECONDS
            self._notes.append((now, amounts()))

    def in_last(self, minutes: int, amounts: Amounts) -> Amounts:
        """Up to ten seconds at the start may be left out. Any thread may ask."""
        start = self._clock() - 60 * minutes
        then = next((each for time, each in self._notes.copy() if time >= start), amounts)
        return {name: _increases(then[name], now) for name, now in amounts.items()}


def _increases(before: dict[str, int], now: dict[str, int]) -> dict[str, int]:
    return {label: amount - before.get(label, 0) for label, amount in now.items()}
