"""How a builder asks an engine for a state.

The builder files a ticket under a random nonce, in a mailbox of its own, and sends the prefix with
that nonce in its `cache_salt`. The engine takes the ticket, each worker writes its shard there,
and the engine files an answer. Only someone who can write the store can file a ticket, and only
the builder commits anything.
"""

import re
import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace
from xxhash import xxh3_128

from prefixstore.control import scratch
from prefixstore.errors import DamageError, PrefixStoreError
from prefixstore.store.folder import RUN, Folder
from prefixstore.store.records import CHUNK_BYTES, Buffer, Fingerprint, Shard, seal, unseal

# A request whose salt starts like this counts as neither hit nor miss, and is offered a state
# only if its ticket says so.
SALT_PREFIX = "prefixstore-"
# The first half names the mailbox, and the second is the nonce.
_SALT = re.compile(SALT_PREFIX + "[0-9a-f]{32}")
_MAILBOX_PREFIX = "build-"
_ANSWER_SECONDS = 300


class Trial(msgspec.Struct, frozen=True):
    """How to treat a request whose tokens the sender need not know."""

    may_hit: bool = False
    salt: str | None = None
    """The `cache_salt` that its client would have sent."""
    pause: int = 0
    """The token at which a cold prefill is to pause."""
    pair: str = ""
    """Shared by a trial that pauses and its partner."""


class Seen(msgspec.Struct, frozen=True):
    """What became of a trial."""

    tokens: bytes = b""
    saved: int = 0
    miss: str = ""
    paused: bool = False


class Ticket(msgspec.Struct, frozen=True):
    tokens: bytes
    capture: bool
    trial: Trial | None = None


def trial_ticket(trial: Trial) -> Ticket:
    return Ticket(b"", False, trial)


class EngineFacts(msgspec.Struct, frozen=True):
    fingerprint: Fingerprint
    max_model_len: int
    step_tokens: int
    """The most tokens that one step computes."""
    pools_every_token: bool = False
    room: int = 0
    """The size of its largest tier for stored states, or 0 if it only builds."""


class Answer(msgspec.Struct, frozen=True):
    engine: EngineFacts
    adapter: str = ""
    error: str = ""
    retry: bool = False
    checksums: tuple[bytes, ...] = ()
    """Of each rank's shard."""
    seen: Seen = Seen()


class Saved(NamedTuple):
    """One worker's shard."""

    checksum: bytes = b""
    shard: bytes | None = None
    """The bytes themselves, only from a worker that cannot reach the builder's mailbox."""


def cold_salt() -> str:
    return SALT_PREFIX + secrets.token_hex(16)


class Mailbox:
    """The builder's side."""

    def __init__(self, folder: Folder, path: Path) -> None:
        self._folder, self._path = folder, path

    def file(self, ticket: Ticket) -> str:
        """Returns the salt to send the tokens with."""
        salt = SALT_PREFIX + self._path.name.removeprefix(_MAILBOX_PREFIX) + secrets.token_hex(8)
        with self._folder.explained():
            self._folder.write(_path(self._folder, salt, "ticket"), seal(salt.encode(), ticket))
        return salt

    def answer(self, salt: str) -> Answer:
        """Call once the request has returned."""
        if _path(self._folder, salt, "ticket").exists():
            raise PrefixStoreError(
                f"That server does not share the store at {self._folder.path}: it runs without "
                "the connector, on another store, as a user who cannot write this one, on an "
                "earlier prefixstore, or as stock on an untested vLLM. Give the server's own store "
                "with --store, on the server's machine, and restart a server after an upgrade."
            )
        path = _path(self._folder, salt, "answer")
        deadline = time.monotonic() + _ANSWER_SECONDS
        while not path.exists():
            if time.monotonic() > deadline or not self._path.exists():
                raise PrefixStoreError(
                    "The engine never delivered the state. See its log, and check that the disk "
                    f"that holds {self._folder.path} has room."
                )
            time.sleep(0.002)
        with self._folder.explained():
            return unseal(salt.encode(), path.read_bytes(), Answer)

    def shards(self, salt: str, answer: Answer) -> tuple[Shard, ...]:
        found = []
        for rank, checksum in enumerate(answer.checksums):
            whole = xxh3_128()
            found.append(Shard.of(_passing(self.chunks(salt, rank), whole)))
            if whole.digest() != checksum:
                raise PrefixStoreError(
                    f"A state was damaged on its way through {self._path}. Try again."
                )
        return tuple(found)

    def chunks(self, salt: str, rank: int) -> Iterator[bytes]:
        with self._folder.explained(), _path(self._folder, salt, str(rank)).open("rb") as file:
            while chunk := file.read(CHUNK_BYTES):
                yield chunk


@contextmanager
def open_mailbox(folder: Folder) -> Iterator[Mailbox]:
    with ExitStack() as stack:
        with folder.explained():
            made = scratch.scratch_folder(folder.subfolder(RUN), _MAILBOX_PREFIX)
            folder.adopt(path := stack.enter_context(made))
        yield Mailbox(folder, path)


def clear_abandoned(folder: Folder) -> None:
    scratch.clear_abandoned(folder.path / RUN, _MAILBOX_PREFIX)


def take_ticket(folder: Folder, salt: str, tokens: bytes | None) -> Ticket | None:
    """The ticket for this request, at most once. A request with media has no `tokens`."""
    if _SALT.fullmatch(salt):
        path = _path(folder, salt, "ticket")
        with suppress(OSError, DamageError):
            ticket = unseal(salt.encode(), path.read_bytes(), Ticket)
            if ticket.tokens == tokens or ticket.trial is not None:
                path.unlink()
                return ticket
    return None


def can_reach(folder: Folder, salt: str) -> bool:
    """A worker on another machine cannot."""
    return _path(folder, salt, "").parent.is_dir()


def file_shard(folder: Folder, salt: str, rank: int, pieces: Iterable[Buffer]) -> bytes:
    """Returns its checksum."""
    path, whole = _path(folder, salt, str(rank)), xxh3_128()
    with folder.explained():
        try:
            with path.open("wb") as file:
                folder.adopt(path)
                file.writelines(_passing(pieces, whole))
        except OSError:
            path.unlink(missing_ok=True)  # leave room for the answer that says so
            raise
    return whole.digest()


def deliver(folder: Folder, salt: str, answer: Answer, shards: Sequence[Saved]) -> None:
    """File the answer, after any shards that their workers could not file themselves."""
    try:
        checksums = tuple(
            each.checksum if each.shard is None else file_shard(folder, salt, rank, [each.shard])
            for rank, each in enumerate(shards)
        )
        answer = replace(answer, checksums=checksums)
    except PrefixStoreError as error:
        answer = replace(answer, error=str(error))
    with suppress(OSError):  # the builder has gone, or will say that no answer came
        folder.write(_path(folder, salt, "answer"), seal(salt.encode(), answer))


def _path(folder: Folder, salt: str, suffix: str) -> Path:
    mailbox = salt.removeprefix(SALT_PREFIX)[: scratch.ID_DIGITS]
    return folder.path / RUN / f"{_MAILBOX_PREFIX}{mailbox}" / f"{salt}.{suffix}"


def _passing(pieces: Iterable[Buffer], checksum: xxh3_128) -> Iterator[Buffer]:
    for piece in pieces:
        checksum.update(piece)
        yield piece
