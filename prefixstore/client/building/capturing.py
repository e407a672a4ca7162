"""Having an engine compute states into a spool, several in one step."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from prefixstore.client.frontends.frontend import Frontend
from prefixstore.client.frontends.live_engine import LiveEngine, checked
from prefixstore.common.errors import PrefixStoreError, RefusedError
from prefixstore.protocol.spool import Spool
from prefixstore.protocol.tickets import EngineFacts, Ticket, ToSpool
from prefixstore.store.pages import shard_bytes
from prefixstore.store.records import TOKEN_BYTES, ChunkRef, State

_ATTEMPTS = 4
# Prefills that run together take at most this share of a step, so that clients keep the rest and
# an idle engine splits none of them.
_STEP_SHARE = 0.5
_MAX_TOGETHER = 16
# A worker holds a wave's states in host memory until they are written.
_MAX_WAVE_BYTES = 256 * 2**20


class Wanted(NamedTuple):
    tokens: bytes
    adapter_name: str
    adapter_digest: str


class Spooled(NamedTuple):
    """A state whose bytes lie in a spool."""

    state: State
    spool: Spool
    salt: str

    def chunks(self) -> Iterator[tuple[ChunkRef, bytes]]:
        for rank, shard in enumerate(self.state.shards):
            yield from zip(shard.refs(), self.spool.chunks(self.salt, rank), strict=True)


Outcome = Spooled | PrefixStoreError


def capture(engine: LiveEngine[Frontend], spool: Spool, wanted: Sequence[Wanted]) -> list[Outcome]:
    """One outcome for each, in order."""
    waves = _waves(engine.facts, wanted)
    return [each for wave in waves for each in _capture_wave(engine, spool, wave, _ATTEMPTS)]


def _capture_wave(
    engine: LiveEngine[Frontend], spool: Spool, wave: Sequence[Wanted], attempts: int
) -> list[Outcome]:
    tickets = [Ticket(ToSpool(spool.name), each.tokens) for each in wave]
    try:
        answers = engine.prefill(tickets, [each.adapter_name for each in wave])
    except PrefixStoreError as error:
        is_about_one = isinstance(error, RefusedError) and not error.is_passing
        if is_about_one and len(wave) > 1:  # alone, the others may be taken
            return [_capture_wave(engine, spool, [each], attempts)[0] for each in wave]
        return [error] * len(wave)
    outcomes: list[Outcome] = []
    for wanted, ticket, answer in zip(wave, tickets, answers, strict=True):
        if answer.retry and attempts > 1:
            outcomes += _capture_wave(engine, spool, [wanted], attempts - 1)
            continue
        try:
            if checked(answer).adapter != wanted.adapter_digest:
                raise PrefixStoreError("The adapter changed during the build. Try again.")
            shards = spool.shards(ticket.salt, answer.checksums)
            state = State(engine.facts.fingerprint.id, answer.adapter, wanted.tokens, shards)
            outcomes.append(Spooled(state, spool, ticket.salt))
        except PrefixStoreError as error:
            outcomes.append(error)
    return outcomes


def _waves(facts: EngineFacts, wanted: Sequence[Wanted]) -> Iterator[list[Wanted]]:
    def fits(wave: list[Wanted]) -> bool:
        lengths = [len(each.tokens) // TOKEN_BYTES for each in wave]
        size = sum(shard_bytes(facts.fingerprint.groups, length) for length in lengths)
        return (
            len(wave) <= _MAX_TOGETHER
            and sum(lengths) <= facts.step_tokens * _STEP_SHARE
            and size <= _MAX_WAVE_BYTES
        )

    wave: list[Wanted] = []
    for each in wanted:
        if wave and not fits([*wave, each]):
            yield wave
            wave = []
        wave.append(each)
    if wave:
        yield wave
