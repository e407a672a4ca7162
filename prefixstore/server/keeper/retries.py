"""How the keeper bears with what keeps failing: it tries less often, and says each thing once."""

import re
import time
from collections.abc import Callable, Collection, Hashable

from prefixstore.common.display import printable
from prefixstore.common.log import log
from prefixstore.common.progress import Progress

# The longest wait for one of the store's locks, or for another server to see a change.
STORE_SECONDS = 5.0
ADMIN_STORE_SECONDS = 60.0
_FIRST_DELAY = 1.0
# Times, counts and ids differ between two messages about one fault.
_VARYING = re.compile(r"\d\S*")


class Logged(Progress):
    def note(self, message: str) -> None:
        log.info("prefixstore: %s", printable(message, keep=""))

    def warn(self, message: str) -> None:
        log.warning("prefixstore: %s", printable(message, keep=""))


class Backoff:
    """Each attempt at a thing doubles the wait before the next, until it has long been quiet."""

    def __init__(self, longest: float = 300.0, clock: Callable[[], float] = time.monotonic) -> None:
        self._longest, self._clock = longest, clock
        self._waits: dict[Hashable, tuple[float, float]] = {}
        """The last delay, and when it ends."""
        self._tidy_at = 0.0

    def __len__(self) -> int:
        return len(self._waits)

    def is_due(self, thing: Hashable) -> bool:
        return thing not in self._waits or self._clock() >= self._waits[thing][1]

    def attempted(self, thing: Hashable) -> None:
        now = self._clock()
        if now >= self._tidy_at:
            self._tidy_at = now + self._longest
            self._waits = {k: v for k, v in self._waits.items() if now < v[1] + self._longest}
        delay = _FIRST_DELAY
        if thing in self._waits:
            delay = min(2 * self._waits[thing][0], self._longest)
        self._waits[thing] = (delay, now + delay)


class Complaints:
    """Each topic's fault is logged when it begins, and again only if it becomes another."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._said: dict[str, str] = {}

    def say(self, topic: str, message: str) -> None:
        if self._said.get(topic) != (gist := _VARYING.sub("", message)):
            self._said[topic] = gist
            self._progress.warn(message)

    def clear(self, topic: str) -> bool:
        """Whether there was a fault."""
        return self._said.pop(topic, None) is not None

    def keep_only(self, topics: Collection[str]) -> None:
        self._said = {topic: gist for topic, gist in self._said.items() if topic in topics}
