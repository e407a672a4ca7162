"""Requests that a command sends to see what the engine does with them.

A trial may run cold, and pause where a hit would begin.
"""

from dataclasses import dataclass, field

from msgspec.structs import replace

from prefixstore.control.tickets import Answer, Seen, Trial
from prefixstore.runtime.captures import Deliver
from prefixstore.runtime.eligibility import Adapter, Miss, Traits
from prefixstore.runtime.prefills import Prefills
from prefixstore.runtime.request import Request
from prefixstore.transfer.plan import Step


@dataclass
class _Job:
    trial: Trial
    deliver: Deliver
    seen: Seen
    traits: Traits = field(default_factory=Traits)


class Trials:
    def __init__(self, prefills: Prefills) -> None:
        self._prefills = prefills
        self._jobs: dict[str, _Job] = {}

    def is_check(self, request: str) -> bool:
        return request in self._jobs and self._jobs[request].trial.is_check

    def add(self, request: str, trial: Trial, tokens: bytes, deliver: Deliver) -> None:
        self._jobs[request] = _Job(trial, deliver, Seen(tokens))

    def begin(self, request: Request) -> None:
        """Give a trial that may hit the traits that it is to be looked up with."""
        if (job := self._jobs.get(request.id)) is not None:
            trial, job.traits = job.trial, request.traits
            if trial.may_hit:
                adapter = trial.proof or job.traits.adapter
                request.traits = replace(job.traits, salt=trial.salt, adapter=adapter)
            can_pause_there = self._prefills.caching.can_pause_at(trial.pause, request.length)
            request.pause = trial.pause if request.can_pause and can_pause_there else 0

    def admit(self, request: Request) -> None:
        if (job := self._jobs.get(request.id)) is not None:
            saved = request.local + request.supplied if request.supplied else 0
            miss = request.verdict if isinstance(request.verdict, Miss) else ""
            job.seen = replace(job.seen, saved=saved, miss=miss)

    def order(self, step: Step) -> None:
        for request, job in self._jobs.items():
            if self._prefills.reached(request, step) == job.trial.pause:
                job.seen = replace(job.seen, paused=True)

    def finish(self, request: str) -> None:
        if (job := self._jobs.pop(request, None)) is not None:
            adapter, is_in_doubt = job.traits.adapter_digest, job.traits.adapter is Adapter.IN_DOUBT
            job.deliver(Answer(adapter, seen=job.seen, is_adapter_in_doubt=is_in_doubt), [])
