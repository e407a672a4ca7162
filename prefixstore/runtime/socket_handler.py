"""Answering the channel. This runs on its threads, and hands all decisions to the scheduler's."""

import queue
import secrets
import time
from concurrent.futures import Future
from contextlib import suppress

from prefixstore.control import channel
from prefixstore.control.tickets import Answer, EngineFacts
from prefixstore.runtime.catalog import Entry
from prefixstore.runtime.learner import Learner
from prefixstore.runtime.listings import Listing, Stored, Update
from prefixstore.runtime.memory_builds import Expected
from prefixstore.runtime.scheduler import Scheduler
from prefixstore.runtime.watcher import Watcher
from prefixstore.store.records import TOKEN_BYTES, digest
from prefixstore.transfer.orders import Slot
from prefixstore.transfer.pages import shard_bytes

_POLL_SECONDS = 2.0
_REPORT_SECONDS = 10.0
_NO_ROOM = "There is no free room for it in memory. Raise host_budget."


class Answering:
    def __init__(self, runtime: Scheduler, watcher: Watcher, facts: EngineFacts) -> None:
        self._runtime, self._watcher, self._facts = runtime, watcher, facts
        self._captures: dict[str, Future[Stored | str]] = {}
        self._trials: dict[str, Future[Answer]] = {}
        self._batch: set[str] = set()

    def __call__(self, message: channel.Message) -> object:
        match message:
            case channel.Facts():
                return self._facts
            case channel.Expect(tokens, serves):
                return self._expect(tokens, serves)
            case channel.Try(trial):
                result: Future[Answer] = Future()
                expected = Expected(b"", lambda: None, result.set_result, trial)
                self._trials[salt := self._runtime.memory_builds.expect(expected)] = result
                return salt
            case channel.Outcome(salt):
                return self._trials.pop(salt).result(_REPORT_SECONDS).seen
            case channel.Trust():
                return self._runtime.trust.doubt
            case channel.Proved(fault):
                return self._runtime.trust.proved(fault)
            case channel.Hold():
                return self._hold(message)
            case channel.Held():
                return {name: held.source for name, held in self._watcher.in_memory.copy().items()}
            case channel.Release(start):
                names = {name for name in self._batch.copy() if name.startswith(start)}
                self._watcher.catalog.apply(Update(dict.fromkeys(names)))
                self._batch -= names
                return None
        return self._runtime.learner and _about_learning(self._runtime.learner, message)

    def _expect(self, tokens: bytes, serves: bytes) -> str:
        residency, length = self._runtime.residency, len(tokens) // TOKEN_BYTES
        size = shard_bytes(self._facts.fingerprint.groups, length)
        entry = Entry(f"{secrets.token_hex(16)}/memory", "", tokens, length, size)
        result: Future[Stored | str] = Future()

        def place() -> Slot | None:
            if (slot := self._runtime.reserve(entry, evict=bool(serves))) is None:
                result.set_result(_NO_ROOM)
            else:
                residency.pin(entry.revision, True)  # there is no copy on disk
            return slot

        def done(answer: Answer) -> None:
            residency.finish_load(entry.revision, not answer.error)
            result.set_result(
                answer.error or Stored(entry.revision, serves or tokens, size, answer.adapter)
            )

        salt = self._runtime.memory_builds.expect(Expected(tokens, place, done))
        self._captures[salt] = result
        return salt

    def _hold(self, message: channel.Hold) -> str:
        results: list[Stored | str] = []
        for salt in message.salts:
            result, arrived = (
                self._captures.pop(salt),
                not self._runtime.memory_builds.withdraw(salt),
            )
            results.append(result.result(_REPORT_SECONDS) if arrived else "Its prefill never ran.")
        states = {s.revision.partition("/")[0]: s for s in results if isinstance(s, Stored)}
        if states and message.source:
            self._watcher.hold(message.name, message.source, message.renderer, states)
        elif states:
            self._batch.add(message.name)
            listing = Listing(tuple(states), pin=True)
            self._watcher.catalog.apply(Update({message.name: listing}, dict(states)))
        return next((each for each in results if isinstance(each, str)), "")


def _about_learning(learner: Learner, message: channel.Message) -> object:
    match message:
        case channel.NextBuild():
            learner.builder_until = time.monotonic() + 3 * _POLL_SECONDS
            with suppress(queue.Empty):
                return learner.orders.get(timeout=_POLL_SECONDS)
        case channel.BuildReturned(name, salt, start):
            if (state := learner.states.get(name)) is not None:
                state.start = start
                if not state.arrived:
                    learner.returned.put(salt)
        case channel.ListLearned():
            return [
                channel.LearnedState(
                    each.id,
                    each.entry.tokens,
                    each.scope.salt and digest(each.scope.salt.encode(errors="replace")),
                    each.scope.adapter_name,
                    each.entry.size,
                    each.hits,
                    each.tokens_saved,
                    each.start,
                )
                for each in learner.states.copy().values()
                if each.ready and not learner.is_off
            ]
    return None
