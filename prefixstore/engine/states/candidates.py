"""The states that a request starts with. Looking them up changes nothing."""

from collections.abc import Sequence
from typing import Protocol

import msgspec

from prefixstore.engine.eligibility import Miss, bar
from prefixstore.engine.states.catalog import Catalog, Entry, schedulable
from prefixstore.engine.view import RequestView
from prefixstore.protocol.caching import Caching

_NOT_EVEN_NEAR = (Miss.NO_STATES, Miss.NO_MATCH)


class Candidates(msgspec.Struct, frozen=True, gc=False):
    states: Sequence[Entry]
    """Those that vLLM can go on from, stored and learned, longest first."""
    why_none: Miss
    """The reason to give if none of them can be used."""
    stored: Sequence[Entry] = ()
    """All the stored ones that match, longest first, even if vLLM cannot go on from them."""

    @property
    def longest_stored(self) -> int:
        return self.stored[0].length if self.stored else 0

    def usable(self, local_tokens: int) -> list[Entry] | Miss:
        """If vLLM's own cache supplies so many tokens, which a learned state may depend on."""
        if found := [each for each in self.states if each.start <= local_tokens]:
            return found
        return (
            Miss.BLOCKS_EVICTED
            if self.states and self.why_none in _NOT_EVEN_NEAR
            else self.why_none
        )


class HasLearnedStates(Protocol):
    def matches(self, view: RequestView, /) -> list[Entry] | None: ...


def find_candidates(
    view: RequestView, catalog: Catalog, learner: HasLearnedStates | None, caching: Caching
) -> Candidates:
    if reason := bar(view.traits):
        return Candidates((), reason)
    found = catalog.lookup(view.tokens, view.length, view.traits)
    stored = () if isinstance(found, Miss) else found
    if stored and caching.restricts_starts:
        found = schedulable(list(stored), view.length, caching)
    states, why_none = ([], found) if isinstance(found, Miss) else (found, Miss.NO_MATCH)
    if learner is None:
        return Candidates(states, why_none, stored)

    longer, is_unmatched = [], why_none in _NOT_EVEN_NEAR
    why_none = Miss.NO_MATCH if is_unmatched else why_none  # a learner needs no stored state
    for entry in learner.matches(view) or ():
        if stored and entry.length <= stored[0].length:
            break
        if (obstacle := _obstacle(entry.length, view, caching)) is None:
            longer.append(entry)
        elif is_unmatched:
            why_none = obstacle
    return Candidates([*longer, *states], why_none, stored)


def _obstacle(start: int, view: RequestView, caching: Caching) -> Miss | None:
    if not caching.restricts_starts:
        return None
    if not caching.can_resume(start, view.length):
        return Miss.UNSCHEDULABLE
    earlier = caching.quicker_start(start, view.length, view.traits.media)
    return None if earlier is None else Miss.EXTRA_PASS
