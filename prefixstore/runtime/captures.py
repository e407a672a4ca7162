"""Answering builders' tickets: following a ticketed request until its state has been saved.

Workers save a state while later steps run, so the request's blocks are held until all have done.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from prefixstore.control.tickets import Answer, EngineFacts, Saved, Ticket
from prefixstore.runtime.eligibility import ADVICE, Adapter, Miss, Traits
from prefixstore.store.records import TOKEN_BYTES
from prefixstore.transfer.orders import NULL_BLOCK, Capture, Captured, Orders, Pages, Slot
from prefixstore.transfer.plan import BlockTables, Planner, Step

_INTERRUPTED = "The prefill was interrupted."


class Delivery(NamedTuple):
    salt: str
    answer: Answer
    shards: list[Saved]


@dataclass
class _Job:
    salt: str
    ticket: Ticket
    slot: Slot | None
    adapter: str = ""
    begun: bool = False
    admitted: bool = False
    computed: int = 0
    table_lengths: list[int] | None = None
    pages: Pages | None = None
    """Set once the workers have been ordered to save them."""
    finished: bool = False
    shards: list[Captured] = field(default_factory=list)
    error: str = ""
    retry: bool = False


class Captures:
    def __init__(self, planner: Planner, engine: EngineFacts) -> None:
        self._planner, self._engine = planner, engine
        self._jobs: dict[str, _Job] = {}
        self._released: list[str] = []
        self.deliveries: list[Delivery] = []

    def __contains__(self, request: str) -> bool:
        return request in self._jobs

    def add(self, request: str, salt: str, ticket: Ticket, slot: Slot | None = None) -> None:
        self._jobs[request] = _Job(salt, ticket, slot)

    def begin(self, request: str, traits: Traits) -> None:
        job = self._jobs[request]
        job.begun = True
        job.adapter = traits.adapter if isinstance(traits.adapter, str) else ""
        if traits.adapter is Adapter.IN_DOUBT:
            self._spoil(request, ADVICE[Miss.ADAPTER_CHANGED])
        elif not job.ticket.capture:
            self._answer(request)

    def admit(self, request: str) -> None:
        if (job := self._jobs.get(request)) is not None:
            again, job.admitted = job.admitted, True
            if again or not job.begun:
                self._spoil(request, _INTERRUPTED, retry=True)

    def order(self, step: Step, orders: Orders) -> None:
        orders.release, self._released = self._released, []
        for request, job in list(self._jobs.items()):
            if request not in step.tokens:
                continue
            if job.pages is not None:  # it would write to the blocks that are being saved
                self._spoil(request, _INTERRUPTED, retry=True)
                continue
            tables, length = step.tables(request), len(job.ticket.tokens) // TOKEN_BYTES
            # New blocks still hold other requests' data, and only whole pages can be copied.
            orders.zero += self._planner.fresh_blocks(tables, job.table_lengths)
            job.table_lengths = [len(table) for table in tables]
            job.computed += step.tokens[request]
            if job.computed >= length:
                job.pages = (
                    self._planner.capture(length, tables) if job.computed == length else None
                )
                if job.pages is None:
                    self._spoil(request, "vLLM did not keep the prefix's state whole.")
                else:
                    orders.capture.append(Capture(request, job.salt, job.pages, job.slot))

    def receive(self, shard: Captured) -> None:
        job = self._jobs[shard.request]
        job.shards.append(shard)
        job.error = job.error or shard.error
        if job.finished and self._is_saved(job):
            self._released.append(shard.request)
            self._answer(shard.request)

    def finish(self, request: str, tables: BlockTables) -> bool:
        """Whether the request's blocks must be held until an order releases them."""
        if (job := self._jobs.get(request)) is None:
            return False
        if job.pages is None:
            self._spoil(request, "The request ended before its prefill.", retry=True)
            return False
        if not all(block == NULL_BLOCK or block in tables[group] for group, block in job.pages):
            self._spoil(request, _INTERRUPTED, retry=True)
        job.finished = True
        if self._is_saved(job):
            self._answer(request)
        return request in self._jobs

    def refuse_all(self, why: str) -> None:
        for request in list(self._jobs):
            self._spoil(request, why)

    def _is_saved(self, job: _Job) -> bool:
        return len(job.shards) == self._engine.fingerprint.ranks

    def _spoil(self, request: str, error: str, retry: bool = False) -> None:
        job = self._jobs[request]
        job.error, job.retry = error, retry
        if job.pages is None:  # or else workers are still to report
            self._answer(request)

    def _answer(self, request: str) -> None:
        job = self._jobs.pop(request)
        shards = [] if job.error else sorted(job.shards, key=lambda shard: shard.rank)
        answer = Answer(self._engine, job.adapter, job.error, job.retry)
        self.deliveries.append(Delivery(job.salt, answer, [shard.saved for shard in shards]))
