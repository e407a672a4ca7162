"""Requests that a command sends to see what the engine does with them.

A trial may run cold, and pause where a hit would begin.
"""

from dataclasses import dataclass, field

from msgspec.structs import replace

from prefixstore.engine.admission import Admission
from prefixstore.engine.eligibility import Adapter, Miss, Traits
from prefixstore.engine.tickets.captures import Deliver
from prefixstore.engine.view import RequestView
from prefixstore.protocol.caching import Caching
from prefixstore.protocol.tickets import Answer, Seen, Trial


@dataclass
class _Job:
    trial: Trial
    deliver: Deliver
    seen: Seen
    traits: Traits = field(default_factory=Traits)


class Trials:
    def __init__(self, caching: Caching) -> None:
        self._caching = caching
        self._jobs: dict[str, _Job] = {}

    def is_check(self, request: str) -> bool:
        return request in self._jobs and self._jobs[request].trial.is_check

    def add(self, request: str, trial: Trial, tokens: bytes, deliver: Deliver) -> None:
        self._jobs[request] = _Job(trial, deliver, Seen(tokens))

    def as_asked(self, view: RequestView) -> RequestView:
        """A trial that may hit is looked up with the salt and adapter that its ticket names."""
        job = self._jobs.get(view.id)
        if job is None or view.traits.adapter is Adapter.BEING_READ:
            return view
        job.traits = view.traits
        if not job.trial.may_hit:
            return view
        adapter = job.trial.proof or view.traits.adapter
        return replace(view, traits=replace(view.traits, salt=job.trial.salt, adapter=adapter))

    def pause_for(self, view: RequestView) -> int:
        """The token at which a trial is to end a chunk, or 0."""
        if (job := self._jobs.get(view.id)) is None or not view.can_pause:
            return 0
        return job.trial.pause if self._caching.can_pause_at(job.trial.pause, view.length) else 0

    def admit(self, admission: Admission) -> None:
        if (job := self._jobs.get(admission.view.id)) is not None:
            saved = admission.cached_tokens if admission.external_tokens else 0
            miss = admission.decision if isinstance(admission.decision, Miss) else ""
            job.seen = replace(job.seen, saved=saved, miss=miss)

    def note_pause(self, request: str) -> None:
        if (job := self._jobs.get(request)) is not None:
            job.seen = replace(job.seen, paused=True)

    def finish(self, request: str) -> None:
        if (job := self._jobs.pop(request, None)) is not None:
            adapter, is_in_doubt = job.traits.adapter_digest, job.traits.adapter is Adapter.IN_DOUBT
            job.deliver(Answer(adapter, seen=job.seen, is_adapter_in_doubt=is_in_doubt), [])
