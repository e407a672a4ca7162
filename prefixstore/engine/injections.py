"""Turning a step's hits into copies, and remembering which stored bytes vLLM's cache came from."""

from collections import defaultdict
from collections.abc import Sequence

from prefixstore.engine.admission import Admission
from prefixstore.engine.states.catalog import LEARNED, Entry
from prefixstore.engine.states.copy_plan import CopyPlanner, Injection, Step
from prefixstore.engine.states.loads import Loads
from prefixstore.engine.view import RequestView
from prefixstore.protocol.orders import PageCopy, Slot
from prefixstore.store.records import revised_state


class Injections:
    def __init__(self, planner: CopyPlanner, loads: Loads) -> None:
        self._planner, self._loads = planner, loads
        self._injected: dict[str, str] = {}
        """The revision of each state that blocks in vLLM's own cache may come from."""

    def plan(self, admissions: Sequence[Admission], step: Step) -> list[PageCopy]:
        """Call while these requests still have their claims."""
        hits: dict[Entry, list[RequestView]] = defaultdict(list)
        for each in admissions:
            if each.external_tokens and isinstance(each.decision, Entry):
                hits[each.decision].append(each.view)
        injections = []
        for entry, views in hits.items():
            source = self._source(entry, len(views))
            injections += [
                Injection(
                    source, entry.length, v.local_tokens, step.tokens[v.id], step.tables(v.id)
                )
                for v in views
            ]
        return self._planner.injection(injections)

    def has_replaced_bytes(self, stored: Sequence[Entry]) -> bool:
        """Whether one of these has other bytes than it had when it last hit."""
        for entry in stored:
            if self._injected.get(revised_state(entry.revision), entry.revision) != entry.revision:
                return True
        return False

    def note_cache_is_empty(self) -> None:
        self._injected.clear()

    def _source(self, entry: Entry, hits: int) -> Slot:
        residency = self._loads.residency
        if entry.name != LEARNED:
            self._injected[revised_state(entry.revision)] = entry.revision
            residency.use(entry.revision, hits)
        slot = residency.ready(entry.revision)
        assert slot is not None
        return self._loads.source(slot)
