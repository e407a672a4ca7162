"""Noticing traffic that keeps missing, or that leaves a prompt early, and warning in the log."""

from collections import Counter
from collections.abc import Sequence

from prefixstore.common.log import log
from prefixstore.engine.admission import Admission
from prefixstore.engine.counters import Counters
from prefixstore.engine.eligibility import Miss, remedy
from prefixstore.engine.metrics.left_early import PromptPieces
from prefixstore.engine.optional import OptionalPart, optional
from prefixstore.engine.states.catalog import Catalog, Entry

MISSES_IN_A_ROW = 50
# It warns once so many more requests have left a prompt early than have hit it.
LEAST_LEFT_EARLY = 10
_EXPECTED = (Miss.OPTED_OUT, Miss.UNTESTED_VLLM, Miss.OTHER_CONNECTOR, Miss.EXTRA_PASS)


class LogAdvice(OptionalPart):
    """Each warning is given once, until the store changes."""

    part = "advice"

    def __init__(self, catalog: Catalog, learns: bool, counters: Counters) -> None:
        self._catalog, self._learns, self._counters = catalog, learns, counters
        self._version, self._pieces = catalog.version, PromptPieces(catalog)
        self._misses: Counter[Miss] = Counter()
        """Since the last hit."""
        self._has_warned_of_misses = False
        self._left_early: Counter[str] = Counter()
        """By prompt, less its hits. A count stays once it has been warned of."""

    @optional
    def count(self, clients: Sequence[Admission]) -> None:
        if self._version != self._catalog.version:
            self._version, self._has_warned_of_misses = self._catalog.version, False
            self._pieces = PromptPieces(self._catalog)
            self._misses.clear()
            self._left_early.clear()
        for each in clients:
            decision = each.decision
            if (prompt := self._pieces.prompt_left_early(each)) is not None:
                self._count_left_early(prompt)
            elif isinstance(decision, Miss) and not each.is_served_by_vllm:
                self._count_miss(decision)
            elif self._misses or self._left_early:
                self._count_hit(decision.name if isinstance(decision, Entry) else "")

    def _count_hit(self, prompt: str) -> None:
        self._misses.clear()
        if 0 < self._left_early[prompt] < LEAST_LEFT_EARLY:
            self._left_early[prompt] -= 1

    def _count_left_early(self, prompt: str) -> None:
        self._counters.add("left_early", self._counters.prompt_label("left_early", prompt), 1)
        self._left_early[prompt] += 1
        if self._left_early[prompt] == LEAST_LEFT_EARLY:
            log.warning(
                "prefixstore: requests leave the prompt %r early, and so compute the rest of it. "
                "Run `prefixstore explain` on one, to see where.",
                prompt,
            )

    def _count_miss(self, reason: Miss) -> None:
        census = self._catalog.census
        has_nothing_to_match = self._learns and reason is Miss.NO_MATCH and not census.ready
        if reason in _EXPECTED or has_nothing_to_match or self._has_warned_of_misses:
            return
        self._misses[reason] += 1
        if self._misses.total() == MISSES_IN_A_ROW:
            self._has_warned_of_misses = True
            ((commonest, _),) = self._misses.most_common(1)
            log.warning(
                "prefixstore: none of the last %d requests hit (%s). %s `prefixstore explain` "
                "shows why for any one request.",
                MISSES_IN_A_ROW,
                commonest.value,
                remedy(commonest, self._learns, has_prompts=census.ready + census.stale > 0),
            )
