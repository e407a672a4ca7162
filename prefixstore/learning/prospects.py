"""Counting the tokens that other settings would have saved. `status` turns them into advice."""

from collections import Counter
from dataclasses import replace

from prefixstore.control.caching import Caching
from prefixstore.learning.learned import LearnedStates
from prefixstore.learning.learner import MIN_DEEPER, MIN_TOKENS
from prefixstore.learning.recent import Recent
from prefixstore.runtime.catalog import Catalog, Entry
from prefixstore.runtime.eligibility import Miss, Request
from prefixstore.runtime.optional import OptionalPart, optional
from prefixstore.runtime.series import MAX_PROMPT_LABELS, OTHER_PROMPTS, REMEDIES
from prefixstore.store.records import TOKEN_BYTES
from prefixstore.transfer.plan import Admitted

ADVISED_UNIT = 64
# A hit that leaves fewer has little more to gain, and is spared the time of a look.
_FEW_TOKENS = 48


class Prospects(OptionalPart):
    part = "advice"

    def __init__(
        self, catalog: Catalog, recent: Recent, learned: LearnedStates | None, caching: Caching
    ) -> None:
        self._catalog, self._recent, self._learned = catalog, recent, learned
        self._caching = caching
        self.avoidable = dict.fromkeys(REMEDIES, 0)
        self.salted: Counter[str] = Counter()
        """Tokens that --common would have saved, by prompt."""
        self._denied: dict[str, tuple[Miss, Entry]] = {}
        self._crowded_out: dict[str, int] = {}

    def needs_to_observe(self, request: Request, registered: int) -> bool:
        """`registered` is the length of its longest stored prefix."""
        if self._learned is None:
            is_served = registered and request.length - registered < _FEW_TOKENS
            return not is_served and request.id not in self._recent.sightings
        return self._learned.is_crowded and request.id not in self._crowded_out

    @optional
    def observe(self, request: Request) -> None:
        """Before a client's request is first offered anything."""
        if self._learned is None:
            self._recent.add(request)
            return
        wanted = filter(self._learned.wanted_room, self._recent.find(request))
        length = max((node.end // TOKEN_BYTES for node in wanted), default=0)
        would_hit = request.local >= self._caching.whole_blocks(length - 1)
        self._crowded_out[request.id] = length if would_hit else 0

    @optional
    def deny(self, request: Request, reason: Miss) -> None:
        """A stored state is out of the request's reach for this reason."""
        traits = replace(request.traits, salt=None) if reason is Miss.SALTED else request.traits
        found = self._catalog.lookup(request.tokens, request.length, traits)
        if not isinstance(found, Miss):
            self._denied[request.id] = (reason, found[0])

    @optional
    def count(self, request: str, admitted: Admitted) -> None:
        has, avoidable = admitted.computed, self.avoidable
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
        if self._learned is not None:
            avoidable["any"] += shared - has
            avoidable["learn_budget"] += max(0, self._crowded_out.get(request, 0) - has)
        if has < self._caching.whole_blocks(sighting.branch):  # vLLM has evicted it
            return
        if self._learned is None and sighting.branch >= max(MIN_TOKENS, has + MIN_DEEPER):
            avoidable["learn"] += sighting.branch - has
        if sighting.is_next_turn and has >= self._caching.whole_blocks(shared):
            avoidable["unit"] += max(0, shared - shared % ADVISED_UNIT - has)

    def finish(self, request: str) -> None:
        self._denied.pop(request, None)
        self._crowded_out.pop(request, None)
