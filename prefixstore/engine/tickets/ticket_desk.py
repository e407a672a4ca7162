"""The tickets that an engine holds, from when they are filed until they are collected or expire.

The socket's threads file, collect and withdraw. All else is for the scheduler's thread.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from prefixstore.common.errors import PrefixStoreError
from prefixstore.engine.tickets.captures import Captures
from prefixstore.engine.tickets.memory_states import MemoryState
from prefixstore.engine.tickets.trials import Trials
from prefixstore.protocol.tickets import TICKET_SECONDS, Answer, Saved, Ticket, ToSpool, Trial

MAX_TICKETS = 4096
_NO_ROOM = "There is no free room for it in memory. Raise host_budget."


class Finished(NamedTuple):
    ticket: Ticket
    owner: MemoryState | None
    answer: Answer
    shards: list[Saved]


@dataclass
class _Job:
    ticket: Ticket
    owner: MemoryState | None
    expires: float
    has_arrived: bool = False
    finished: Future[Finished] = field(default_factory=Future)


class TicketDesk:
    def __init__(self, captures: Captures, trials: Trials, clock: Callable[[], float]) -> None:
        self._captures, self._trials, self._clock = captures, trials, clock
        self._lock = threading.Lock()
        self._jobs: OrderedDict[str, _Job] = OrderedDict()
        """By salt, the first to expire first."""

    def __contains__(self, salt: str) -> bool:
        return salt in self._jobs

    def file(self, ticket: Ticket, owner: MemoryState | None = None) -> None:
        with self._lock:
            if len(self._jobs) >= MAX_TICKETS or ticket.salt in self._jobs:
                raise PrefixStoreError("The engine has too many builds under way. Try again later.")
            self._jobs[ticket.salt] = _Job(ticket, owner, self._clock() + TICKET_SECONDS)

    def is_awaited(self, salt: str) -> bool:
        job = self._jobs.get(salt)
        return job is not None and not job.has_arrived

    def wait(self, salt: str, seconds: float) -> Finished | None:
        """None if it takes longer, or there is no such ticket."""
        if (job := self._jobs.get(salt)) is None:
            return None
        try:
            return job.finished.result(seconds)
        except TimeoutError:
            return None

    def close(self, salt: str) -> bool:
        """Forget a finished ticket, whose slot is now the caller's. False if it has expired."""
        with self._lock:
            return self._jobs.pop(salt, None) is not None

    def withdraw(self, salt: str) -> None:
        """If it has a slot, that is freed before the next step."""
        with self._lock:
            if (job := self._jobs.get(salt)) is None:
                return
            if job.has_arrived and job.owner is not None:
                job.expires = float("-inf")
                self._jobs.move_to_end(salt, last=False)
            else:
                del self._jobs[salt]

    def expire(self) -> None:
        while (job := self._take_expired()) is not None:
            if job.has_arrived and job.owner is not None:
                job.finished.add_done_callback(partial(_abandon, job.owner))

    def arrive(self, request: str, salt: str, tokens: bytes, is_text: bool) -> None:
        self.expire()
        if (job := self._redeem(salt, tokens, is_text)) is None:
            return
        ticket, deliver = job.ticket, partial(self._deliver, job)
        if isinstance(ticket.to, Trial):
            self._trials.add(request, ticket.to, tokens, deliver)
        elif isinstance(ticket.to, ToSpool):
            self._captures.add(request, ticket, ticket.to.folder, deliver)
        elif job.owner is not None and (slot := job.owner.place()) is not None:
            self._captures.add(request, ticket, slot, deliver)
        else:
            job.finished.set_result(Finished(ticket, None, Answer(error=_NO_ROOM), []))

    def _redeem(self, salt: str, tokens: bytes, is_text: bool) -> _Job | None:
        """A ticket is good for one request, which must have its tokens unless it is a trial."""
        with self._lock:
            if (job := self._jobs.get(salt)) is None or job.has_arrived:
                return None
            is_trial = isinstance(job.ticket.to, Trial)
            job.has_arrived = is_trial or (is_text and tokens == job.ticket.tokens)
            return job if job.has_arrived else None

    def _deliver(self, job: _Job, answer: Answer, shards: list[Saved]) -> None:
        if job.owner is not None:
            job.owner.built(answer)
        job.finished.set_result(Finished(job.ticket, job.owner, answer, shards))

    def _take_expired(self) -> _Job | None:
        if not self._jobs:
            return None
        with self._lock:
            first = next(iter(self._jobs.values()), None)
            if first is None or first.expires > self._clock():
                return None
            return self._jobs.pop(first.ticket.salt)


def _abandon(owner: MemoryState, _: object) -> None:
    owner.abandon()
