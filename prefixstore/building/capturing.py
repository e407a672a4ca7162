"""Having an engine compute states, several in one step."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from prefixstore.control import presence, tickets
from prefixstore.control.tickets import Answer, Mailbox, Ticket
from prefixstore.errors import PrefixStoreError
from prefixstore.frontends.frontend import Frontend, Prefill
from prefixstore.runtime.eligibility import ADVICE, Miss
from prefixstore.store.folder import Folder
from prefixstore.store.records import TOKEN_BYTES, ChunkRef, State, pack_tokens, unpack_tokens

_ATTEMPTS = 4
# Prefills that run together take at most this share of a step, so that clients keep the rest and
# an idle engine splits none of them.
_STEP_SHARE = 0.5
_MAX_TOGETHER = 16
# Two tokens, because a prompt of one stops a hybrid on some CPUs.
_PROBE = pack_tokens([0, 0])


class AdapterInDoubtError(PrefixStoreError):
    """The engine cannot tell which weights an adapter has."""


class Wanted(NamedTuple):
    tokens: bytes
    adapter: str
    """Its served name."""


class Captured(NamedTuple):
    """A state whose bytes lie in a mailbox."""

    state: State
    mailbox: Mailbox
    salt: str

    def chunks(self) -> Iterator[tuple[ChunkRef, bytes]]:
        for rank, shard in enumerate(self.state.shards):
            yield from zip(shard.refs(), self.mailbox.chunks(self.salt, rank), strict=True)


class Capturer:
    def __init__(self, folder: Folder, frontend: Frontend) -> None:
        """`folder` is that of the store that the engine runs on."""
        folder.require_writable()
        self.folder, self.frontend = folder, frontend
        self._adapters = {"": ""}
        self.facts = presence.engine_facts(folder) or self._probe("").engine

    def adapter_digest(self, name: str) -> str:
        if name not in self._adapters:
            if name not in self.frontend.adapters():
                raise PrefixStoreError(
                    f"The engine has no adapter called {name!r}. Add the vLLM arguments "
                    "--enable-lora --lora-modules NAME=PATH, or pass its LoRARequest."
                )
            self._adapters[name] = self._probe(name).adapter
        return self._adapters[name]

    def capture(
        self, mailbox: Mailbox, wanted: Sequence[Wanted]
    ) -> Iterator[Captured | PrefixStoreError]:
        """One result for each, in order."""
        for wave in self._waves(wanted):
            try:
                answers = self._ask(mailbox, wave, capture=True)
            except PrefixStoreError as error:
                yield from [error] * len(wave)
                continue
            for each, (salt, answer) in zip(wave, answers, strict=True):
                try:
                    yield self._collect(mailbox, each, salt, answer)
                except PrefixStoreError as error:
                    yield error

    def _waves(self, wanted: Sequence[Wanted]) -> Iterator[list[Wanted]]:
        wave: list[Wanted] = []
        room = self.facts.step_tokens * _STEP_SHARE * TOKEN_BYTES
        for each in wanted:
            full = sum(len(other.tokens) for other in (*wave, each)) > room
            if wave and (full or len(wave) == _MAX_TOGETHER):
                yield wave
                wave = []
            wave.append(each)
        if wave:
            yield wave

    def _collect(self, mailbox: Mailbox, wanted: Wanted, salt: str, answer: Answer) -> Captured:
        for _ in range(_ATTEMPTS - 1):
            if answer.retry:
                ((salt, answer),) = self._ask(mailbox, [wanted], capture=True)
        _raise_error(answer)
        fingerprint, adapter = self.facts.fingerprint.id, self._adapters[wanted.adapter]
        if (answer.engine.fingerprint.id, answer.adapter) != (fingerprint, adapter):
            raise PrefixStoreError("The engine changed during the build. Run the command again.")
        state = State(fingerprint, adapter, wanted.tokens, mailbox.shards(salt, answer))
        return Captured(state, mailbox, salt)

    def _probe(self, adapter: str) -> Answer:
        with tickets.open_mailbox(self.folder) as mailbox:
            ((_, answer),) = self._ask(mailbox, [Wanted(_PROBE, adapter)], capture=False)
        _raise_error(answer)
        return answer

    def _ask(
        self, mailbox: Mailbox, wave: Sequence[Wanted], capture: bool
    ) -> list[tuple[str, Answer]]:
        prefills = [
            Prefill(unpack_tokens(tokens), mailbox.file(Ticket(tokens, capture)), adapter)
            for tokens, adapter in wave
        ]
        self.frontend.prefill(prefills)
        return [(each.salt, mailbox.answer(each.salt)) for each in prefills]


def _raise_error(answer: Answer) -> None:
    if answer.error == ADVICE[Miss.ADAPTER_CHANGED]:
        raise AdapterInDoubtError(answer.error)
    if answer.error:
        advice = " Try again when the server is less busy." if answer.retry else ""
        raise PrefixStoreError(answer.error + advice)
