"""The API server's own series, on vLLM's /metrics."""

import time

from prometheus_client import Counter, Gauge

from prefixstore.store.origins import Origin


def _gauge(name: str, text: str) -> Gauge:
    return Gauge(f"vllm:prefixstore_follow_{name}", text, multiprocess_mode="mostrecent")


class FollowMetrics:
    def __init__(self) -> None:
        self._version = _gauge("version", "The version of the source that is in use.")
        self._age = _gauge("age_seconds", "Time since that version was published.")
        self._up = _gauge("up", "1 if the last poll left the store up with the source.")
        self._failures = Counter("vllm:prefixstore_follow_failures", "Polls that did not.")
        self._created = 0

    def polled(self, origin: Origin, failed: bool) -> None:
        version, self._created = origin.version()
        self._version.set(version)
        self._up.set(not failed)
        self._failures.inc(failed)
        self.age()

    def age(self) -> None:
        if self._created:
            self._age.set(max(0, time.time() - self._created))
