"""Following a ticketed request until the workers have saved its state.

A capture is cold: one unbroken prefill into zeroed blocks, so that its bytes depend on the prefix
alone.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from prefixstore.engine.eligibility import ADVICE, Adapter, Miss, Traits
from prefixstore.engine.states.copy_plan import CopyPlanner, Step
from prefixstore.protocol.orders import Capture, Captured, Orders, Slot
from prefixstore.protocol.tickets import Answer, Saved, Ticket
from prefixstore.store.records import TOKEN_BYTES

Deliver = Callable[[Answer, list[Saved]], None]


@dataclass
class _Job:
    ticket: Ticket
    target: Slot | str
    deliver: Deliver
    adapter: str = ""
    begun: bool = False
    admitted: bool = False
    computed: int = 0
    table_lengths: list[int] | None = None
    is_ordered: bool = False
    """Once it is, nothing that happens to the request can spoil the state."""
    shards: list[Captured] = field(default_factory=list)
    error: str = ""
    retry: bool = False


class Captures:
    def __init__(self, planner: CopyPlanner, ranks: int) -> None:
        self._planner, self._ranks = planner, ranks
        self._jobs: dict[str, _Job] = {}

    def __contains__(self, request: str) -> bool:
        return request in self._jobs

    @property
    def awaits_workers(self) -> bool:
        return any(job.is_ordered for job in self._jobs.values())

    def add(self, request: str, ticket: Ticket, target: Slot | str, deliver: Deliver) -> None:
        self._jobs[request] = _Job(ticket, target, deliver)

    def begin(self, request: str, traits: Traits) -> None:
        job = self._jobs[request]
        job.begun, job.adapter = True, traits.adapter_digest
        if traits.adapter is Adapter.IN_DOUBT:
            self._spoil(request, ADVICE[Miss.ADAPTER_CHANGED])

    def admit(self, request: str) -> None:
        if (job := self._jobs.get(request)) is not None and not job.is_ordered:
            if job.admitted or not job.begun:
                self._spoil(request, "The prefill was interrupted.", retry=True)
            job.admitted = True

    def order(self, step: Step, orders: Orders) -> None:
        for request, job in list(self._jobs.items()):
            if job.is_ordered or request not in step.tokens:
                continue
            if step.admitted.get(request):
                self._spoil(request, "Another connector served the build, which must be cold.")
                continue
            tables, length = step.tables(request), len(job.ticket.tokens) // TOKEN_BYTES
            # New blocks still hold other requests' data, and only whole pages can be copied.
            orders.zero += self._planner.fresh_blocks(tables, job.table_lengths)
            job.table_lengths = [len(table) for table in tables]
            job.computed += step.tokens[request]
            if job.computed < length:
                continue
            pages = self._planner.capture(length, tables) if job.computed == length else None
            if pages is None:
                self._spoil(request, "vLLM did not keep the prefix's state whole.")
            else:
                job.is_ordered = True
                orders.capture.append(Capture(request, job.ticket.salt, pages, job.target))

    def receive(self, shard: Captured) -> None:
        job = self._jobs[shard.request]
        job.shards.append(shard)
        job.error = job.error or shard.error
        if len(job.shards) == self._ranks:
            self._answer(shard.request)

    def finish(self, request: str) -> None:
        self.interrupt(request, "The request ended before its prefill.")

    def interrupt(self, request: str, why: str) -> None:
        """If the request is a build whose prefill is not over, its builder is to try again."""
        if (job := self._jobs.get(request)) is not None and not job.is_ordered:
            self._spoil(request, why, retry=True)

    def refuse_all(self, why: str) -> None:
        for request in list(self._jobs):
            self._spoil(request, why)

    def _spoil(self, request: str, error: str, retry: bool = False) -> None:
        job = self._jobs[request]
        job.error, job.retry = error, retry
        if not job.is_ordered:  # or else workers are still to report
            self._answer(request)

    def _answer(self, request: str) -> None:
        job = self._jobs.pop(request)
        shards = [] if job.error else sorted(job.shards, key=lambda shard: shard.rank)
        job.deliver(Answer(job.adapter, job.error, job.retry), [shard.saved for shard in shards])
