"""Requests that a command sends to see what the engine does with them.

A trial may run cold, and pause where a hit would begin.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from prefixstore.control.tickets import Answer, Seen, Trial
from prefixstore.runtime.captures import Deliver
from prefixstore.runtime.eligibility import Adapter, Miss, Traits
from prefixstore.runtime.prefills import Prefills
from prefixstore.store.records import pack_tokens
from prefixstore.transfer.plan import Step


@dataclass
class _Job:
    trial: Trial
    deliver: Deliver
    tokens: bytes
    traits: Traits = field(default_factory=Traits)
    saved: int = 0
    miss: Miss | None = None
    paused: bool = False


class Trials:
    def __init__(self, prefills: Prefills) -> None:
        self._prefills = prefills
        self._jobs: dict[str, _Job] = {}

    def __contains__(self, request: str) -> bool:
        return request in self._jobs

    def is_check(self, request: str) -> bool:
        return request in self._jobs and self._jobs[request].trial.is_check

    def add(self, request: str, trial: Trial, tokens: Sequence[int], deliver: Deliver) -> None:
        self._jobs[request] = _Job(trial, deliver, pack_tokens(tokens))

    def begin(self, request: str, traits: Traits, can_pause: bool) -> None:
        """Give a trial that may hit the traits that it is to be looked up with."""
        if (job := self._jobs.get(request)) is not None:
            job.traits = replace(traits)
            if job.trial.may_hit:
                traits.salt = job.trial.salt
                traits.adapter = job.trial.proof or traits.adapter
            if job.trial.pause and can_pause:
                self._prefills.pauses[request] = job.trial.pause

    def admit(self, request: str, saved: int, miss: Miss | None) -> None:
        if (job := self._jobs.get(request)) is not None:
            job.saved, job.miss = saved, miss

    def order(self, step: Step) -> None:
        for request, job in self._jobs.items():
            job.paused |= self._prefills.reached(request, step) == job.trial.pause

    def finish(self, request: str) -> None:
        if (job := self._jobs.pop(request, None)) is None:
            return
        self._prefills.pauses.pop(request, None)
        seen = Seen(job.tokens, job.saved, job.miss or "", job.paused)
        is_in_doubt = job.traits.adapter is Adapter.IN_DOUBT
        job.deliver(
            Answer(job.traits.adapter_digest, seen=seen, is_adapter_in_doubt=is_in_doubt), []
        )
