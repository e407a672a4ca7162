"""Counting the tokens that other settings would have saved. `status` turns them into advice."""

from collections.abc import Sequence

from msgspec.structs import replace

from prefixstore.engine.admission import Admission
from prefixstore.engine.counters import Counters
from prefixstore.engine.eligibility import Miss
from prefixstore.engine.learning.choosing import MIN_DEEPER, MIN_TOKENS
from prefixstore.engine.learning.request_history import HistoryEntry, RequestHistory
from prefixstore.engine.optional import OptionalPart, optional
from prefixstore.engine.states.catalog import Catalog
from prefixstore.engine.view import RequestView
from prefixstore.protocol.caching import Caching

ADVISED_UNIT = 64
# A hit that leaves fewer has little more to gain, so no time is spent on advice for it.
_FEW_TOKENS = 48
# With these, a stored state is there, and another setting would let the request use it.
_REMEDIABLE = (Miss.SALTED, Miss.OVER_BUDGET, Miss.LOAD_TIMEOUT)


class AvoidableTokens(OptionalPart):
    part = "advice"

    def __init__(
        self,
        catalog: Catalog,
        history: RequestHistory,
        learns: bool,
        caching: Caching,
        counters: Counters,
    ) -> None:
        self._catalog, self._history, self._learns = catalog, history, learns
        self._caching, self._counters = caching, counters

    @optional
    def record(self, view: RequestView, longest_stored: int) -> HistoryEntry | None:
        """Record a client's request, in an engine that has no learner to do so."""
        if longest_stored and view.length - longest_stored < _FEW_TOKENS:
            return None
        history_entry = self._history.see(view)
        self._history.record(history_entry)
        return history_entry

    @optional
    def count(self, clients: Sequence[tuple[Admission, HistoryEntry | None]]) -> None:
        for admission, history_entry in clients:
            if isinstance(admission.decision, Miss) and admission.decision in _REMEDIABLE:
                self._count_denied(admission)
            if history_entry is not None and history_entry.shared > admission.cached_tokens:
                self._count_repeated(history_entry, admission.cached_tokens)

    def _count_denied(self, admission: Admission) -> None:
        view, is_salted = admission.view, admission.decision is Miss.SALTED
        traits = replace(view.traits, salt=None) if is_salted else view.traits
        found = self._catalog.lookup(view.tokens, view.length, traits)
        if isinstance(found, Miss) or (lost := found[0].length - admission.cached_tokens) <= 0:
            return
        if is_salted:
            label = self._counters.prompt_label("salted_tokens", found[0].name)
            self._counters.add("salted_tokens", label, lost)
        else:
            self._add("host_budget", lost)

    def _count_repeated(self, history_entry: HistoryEntry, cached: int) -> None:
        shared = history_entry.shared
        if self._learns:
            self._add("any", shared - cached)
            self._add("learn_budget", history_entry.crowded_out - cached)
        self._add("offloading", self._once_cached(history_entry) - cached)
        if cached < self._caching.whole_blocks(history_entry.branch):  # vLLM has evicted it
            return
        if not self._learns and history_entry.branch >= max(MIN_TOKENS, cached + MIN_DEEPER):
            self._add("learn", history_entry.branch - cached)
        if history_entry.is_next_turn and cached >= self._caching.whole_blocks(shared):
            self._add("unit", shared - shared % ADVISED_UNIT - cached)

    def _once_cached(self, history_entry: HistoryEntry) -> int:
        """The tokens that vLLM's cache is sure to have held. It keeps a recurrent state where
        requests have parted, and at the end of a request's last whole block."""
        at_branch = self._caching.whole_blocks(history_entry.branch)
        near_an_end = self._caching.whole_blocks(history_entry.earlier_end)
        return max(at_branch, near_an_end if near_an_end <= history_entry.shared else 0)

    def _add(self, remedy: str, tokens: int) -> None:
        self._counters.add("avoidable_tokens", remedy, max(0, tokens))
