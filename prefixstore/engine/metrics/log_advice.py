"""Warnings in the log when traffic keeps missing."""

from collections import Counter, deque
from collections.abc import Sequence

from prefixstore.common.log import log
from prefixstore.engine.admission import Admission
from prefixstore.engine.eligibility import ADVICE, Miss
from prefixstore.engine.optional import OptionalPart, optional
from prefixstore.engine.states.catalog import Catalog, Entry

# Warn once when this many requests in a row miss, or when a fifth of this many nearly match.
WINDOW = 50
_EXPECTED = (Miss.OPTED_OUT, Miss.UNTESTED_VLLM, Miss.OTHER_CONNECTOR, Miss.EXTRA_PASS)
_LEARN = " `prefixstore serve --learn` finds the prefixes that requests share by itself."


class LogAdvice(OptionalPart):
    part = "advice"

    def __init__(self, catalog: Catalog, learns: bool) -> None:
        self._catalog, self._learns = catalog, learns
        self._recent: deque[Miss] = deque(maxlen=WINDOW)
        self._near: deque[bool] = deque(maxlen=WINDOW)
        self._warned_at_version: int | None = None

    @optional
    def count(self, clients: Sequence[Admission]) -> None:
        for each in clients:
            if isinstance(each.decision, Miss):
                self._miss(each.decision)
            elif isinstance(each.decision, Entry):
                self._recent.clear()
                self._near.append(False)

    def _miss(self, reason: Miss) -> None:
        is_expected = reason in _EXPECTED
        is_expected |= self._learns and reason is Miss.NO_MATCH and not self._catalog.census.ready
        if is_expected or self._warned_at_version == self._catalog.version:
            return
        self._recent.append(reason)
        self._near.append(reason is Miss.NEAR_MISS)
        if reason is Miss.NEAR_MISS and sum(self._near) >= WINDOW // 5:
            self._warn("requests keep diverging just short of a prefix's end", reason)
        elif len(self._recent) == WINDOW:
            commonest = Counter(self._recent).most_common(1)[0][0]
            self._warn(f"none of the last {WINDOW} requests hit", commonest)

    def _warn(self, what: str, reason: Miss) -> None:
        self._warned_at_version = self._catalog.version
        self._recent.clear()
        self._near.clear()
        log.warning(
            "prefixstore: %s (%s). %s `prefixstore explain` shows why for any one request.%s",
            what,
            reason.value,
            ADVICE[reason],
            "" if self._learns else _LEARN,
        )
