"""Requests that a command sends to see what the engine does with them.

A trial may run cold and pause where a hit would begin. vLLM can cut a prefill short only while
another request waits, so such a trial has a partner, which waits for it to end.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from prefixstore.control.tickets import Answer, EngineFacts, Seen, Trial
from prefixstore.runtime.captures import Deliver
from prefixstore.runtime.eligibility import ADVICE, Adapter, Miss, Traits
from prefixstore.store.records import pack_tokens
from prefixstore.transfer.plan import Step

# How long a trial waits for its partner, or tries for a pause that vLLM does not schedule.
_PATIENCE_SECONDS = 5.0
# The limit applies to every request in the step, and one under this would slow their decoding.
MIN_CHUNK = 8


@dataclass
class _Job:
    trial: Trial
    deliver: Deliver
    tokens: bytes
    deadline: float
    traits: Traits = field(default_factory=Traits)
    computed: int = 0
    saved: int = 0
    miss: Miss | None = None
    paused: bool = False


class Trials:
    def __init__(self, engine: EngineFacts, clock: Callable[[], float]) -> None:
        self._engine, self._clock = engine, clock
        self._jobs: dict[str, _Job] = {}
        self._pausing: _Job | None = None

    def __contains__(self, request: str) -> bool:
        return request in self._jobs

    def disguise(self, request: str, traits: Traits) -> None:
        """Give a trial that may hit the traits that it is to be looked up with."""
        if (job := self._jobs.get(request)) is not None:
            job.traits = replace(traits)
            if job.trial.may_hit:
                traits.salt = job.trial.salt
                traits.adapter = job.trial.proof or traits.adapter

    @property
    def chunk_limit(self) -> int:
        """The most tokens that a request may compute in the next step, or 0 for no limit."""
        return 0 if (job := self._pausing) is None else job.trial.pause - job.computed

    def add(self, request: str, trial: Trial, tokens: Sequence[int], deliver: Deliver) -> None:
        deadline = self._clock() + _PATIENCE_SECONDS
        self._jobs[request] = _Job(trial, deliver, pack_tokens(tokens), deadline)

    def must_wait(self, request: str) -> bool:
        if (job := self._jobs.get(request)) is None:
            # On CPU, vLLM's engine dies if a request that samples with a seed is cut short.
            return self._pausing is not None and self._engine.fingerprint.is_on_cpu
        if not job.trial.pair or job is self._pausing or job.computed:
            return False
        return self._clock() < job.deadline or (not job.trial.pause and self._has_partner(job))

    def admit(self, request: str, saved: int, miss: Miss | None) -> None:
        if (job := self._jobs.get(request)) is not None and not job.computed:
            job.saved, job.miss = saved, miss

    def order(self, step: Step) -> None:
        self._pausing = None
        for request, job in self._jobs.items():
            if request in step.tokens:
                job.computed += step.tokens[request]
                job.deadline = self._clock() + _PATIENCE_SECONDS
            job.paused |= 0 < job.computed <= job.trial.pause
            is_to_pause = job.trial.pause - job.computed >= MIN_CHUNK and self._has_partner(job)
            if is_to_pause and self._clock() < job.deadline:
                self._pausing = self._pausing or job

    def finish(self, request: str) -> None:
        if (job := self._jobs.pop(request, None)) is None:
            return
        for other in self._jobs.values():
            if other.trial.pair == job.trial.pair:
                other.deadline = 0
        seen = Seen(job.tokens, job.saved, job.miss or "", job.paused)
        error = ADVICE[Miss.ADAPTER_CHANGED] if job.traits.adapter is Adapter.IN_DOUBT else ""
        job.deliver(Answer(job.traits.adapter_digest, error, seen=seen), [])

    def _has_partner(self, job: _Job) -> bool:
        return any(o is not job and o.trial.pair == job.trial.pair for o in self._jobs.values())
