"""Counting the tokens that other settings would have saved. `status` turns them into advice."""

from collections import Counter

from msgspec.structs import replace

from prefixstore.control.caching import Caching
from prefixstore.learning.choosing import MIN_DEEPER, MIN_TOKENS
from prefixstore.learning.recent import Recent, Sighting
from prefixstore.runtime.catalog import Catalog
from prefixstore.runtime.eligibility import Miss
from prefixstore.runtime.optional import OptionalPart, optional
from prefixstore.runtime.request import Request
from prefixstore.runtime.series import REMEDIES, prompt_label

ADVISED_UNIT = 64
# With these, a stored state is there, and another setting would let the request use it.
_REMEDIABLE = (Miss.SALTED, Miss.OVER_BUDGET, Miss.LOAD_TIMEOUT)


class AvoidableTokens(OptionalPart):
    part = "advice"

    def __init__(self, catalog: Catalog, recent: Recent, learns: bool, caching: Caching) -> None:
        self._catalog, self._recent, self._learns = catalog, recent, learns
        self._caching = caching
        self.by_remedy = dict.fromkeys(REMEDIES, 0)
        self.salted: Counter[str] = Counter()
        """Tokens that --common would have saved, by prompt."""

    @optional
    def observe(self, request: Request) -> None:
        """Record a client's request, in an engine that has no learner to do so."""
        if request.sighting is None:
            request.sighting = self._recent.see(request.tokens, request.traits)
            self._recent.record(request.sighting)

    @optional
    def count(self, clients: list[Request]) -> None:
        for request in clients:
            if isinstance(request.verdict, Miss) and request.verdict in _REMEDIABLE:
                self._count_denied(request)
            if request.sighting is not None and request.sighting.shared > request.cached:
                self._count_repeated(request.sighting, request.cached)

    def _count_denied(self, request: Request) -> None:
        is_salted = request.verdict is Miss.SALTED
        traits = replace(request.traits, salt=None) if is_salted else request.traits
        found = self._catalog.lookup(request.tokens, request.length, traits)
        if isinstance(found, Miss) or (lost := found[0].length - request.cached) <= 0:
            return
        if is_salted:
            self.salted[prompt_label(found[0].name, self.salted)] += lost
        else:
            self.by_remedy["host_budget"] += lost

    def _count_repeated(self, sighting: Sighting, has: int) -> None:
        shared, avoidable = sighting.shared, self.by_remedy
        if self._learns:
            avoidable["any"] += shared - has
            avoidable["learn_budget"] += max(0, sighting.crowded_out - has)
        if has < self._caching.whole_blocks(sighting.branch):  # vLLM has evicted it
            return
        if not self._learns and sighting.branch >= max(MIN_TOKENS, has + MIN_DEEPER):
            avoidable["learn"] += sighting.branch - has
        if sighting.is_next_turn and has >= self._caching.whole_blocks(shared):
            avoidable["unit"] += max(0, shared - shared % ADVISED_UNIT - has)
