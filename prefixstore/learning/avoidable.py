"""Counting the tokens that other settings would have saved. `status` turns them into advice."""

from collections import Counter

from msgspec.structs import replace

from prefixstore.control.caching import Caching
from prefixstore.learning.choosing import MIN_DEEPER, MIN_TOKENS
from prefixstore.learning.recent import Recent
from prefixstore.runtime.catalog import Catalog, Entry
from prefixstore.runtime.eligibility import Miss, Request
from prefixstore.runtime.optional import OptionalPart, optional
from prefixstore.runtime.series import MAX_PROMPT_LABELS, OTHER_PROMPTS, REMEDIES
from prefixstore.transfer.plan import Admitted

ADVISED_UNIT = 64
# A hit that leaves fewer has little more to gain, and is spared the time of a look.
_FEW_TOKENS = 48


class AvoidableTokens(OptionalPart):
    part = "advice"

    def __init__(self, catalog: Catalog, recent: Recent, learns: bool, caching: Caching) -> None:
        self._catalog, self._recent, self._learns = catalog, recent, learns
        self._caching = caching
        self.by_remedy = dict.fromkeys(REMEDIES, 0)
        self.salted: Counter[str] = Counter()
        """Tokens that --common would have saved, by prompt."""
        self._denied: dict[str, tuple[Miss, Entry]] = {}

    @optional
    def observe(self, request: Request, registered: int) -> None:
        """Record a client's request, in an engine that has no learner to do so. `registered` is the
        length of its longest stored prefix."""
        is_served = registered and request.length - registered < _FEW_TOKENS
        if not is_served and request.id not in self._recent.sightings:
            self._recent.record(self._recent.see(request))

    @optional
    def deny(self, request: Request, reason: Miss) -> None:
        """A stored state is out of the request's reach for this reason."""
        traits = replace(request.traits, salt=None) if reason is Miss.SALTED else request.traits
        found = self._catalog.lookup(request.tokens, request.length, traits)
        if not isinstance(found, Miss):
            self._denied[request.id] = (reason, found[0])

    @optional
    def count(self, admitted: dict[str, Admitted]) -> None:
        sightings = self._recent.sightings
        for request, each in admitted.items():
            if request in self._denied or (request in sightings and sightings[request].shared):
                self._count(request, each)

    def _count(self, request: str, admitted: Admitted) -> None:
        has, avoidable = admitted.computed, self.by_remedy
        if (denied := self._denied.get(request)) is not None:
            reason, entry = denied
            if reason is not Miss.SALTED:
                avoidable["host_budget"] += max(0, entry.length - has)
            elif entry.length > has:
                has_label = entry.name in self.salted or len(self.salted) < MAX_PROMPT_LABELS
                self.salted[entry.name if has_label else OTHER_PROMPTS] += entry.length - has
        sighting = self._recent.sightings.get(request)
        if sighting is None or (shared := min(sighting.shared, admitted.prompt - 1)) <= has:
            return
        if self._learns:
            avoidable["any"] += shared - has
            avoidable["learn_budget"] += max(0, sighting.crowded_out - has)
        if has < self._caching.whole_blocks(sighting.branch):  # vLLM has evicted it
            return
        if not self._learns and sighting.branch >= max(MIN_TOKENS, has + MIN_DEEPER):
            avoidable["learn"] += sighting.branch - has
        if sighting.is_next_turn and has >= self._caching.whole_blocks(shared):
            avoidable["unit"] += max(0, shared - shared % ADVISED_UNIT - has)

    def finish(self, request: str) -> None:
        self._denied.pop(request, None)
