"""How a builder asks an engine for a state.

The builder files a ticket under a random nonce and sends the prefix with that nonce in its
`cache_salt`. The engine takes the ticket and files an answer. Only someone who can write the store
can file a ticket, and only the builder commits anything.
"""

import mmap
import re
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from prefixstore.errors import DamageError, PrefixStoreError
from prefixstore.store.folder import Folder
from prefixstore.store.records import Fingerprint, Shard, seal, unseal

# A request whose salt starts like this is never offered a state, with or without a ticket.
SALT_PREFIX = "prefixstore-"
_SALT = re.compile(SALT_PREFIX + "[0-9a-f]{32}")
_ANSWER_SECONDS = 300
_LENGTH_BYTES = 8


class Ticket(msgspec.Struct, frozen=True):
    tokens: bytes
    capture: bool


class Answer(msgspec.Struct, frozen=True):
    fingerprint: Fingerprint
    max_model_len: int
    adapter: str = ""
    error: str = ""
    retry: bool = False
    shards: tuple[Shard, ...] = ()


def cold_salt() -> str:
    return SALT_PREFIX + secrets.token_hex(16)


def _path(folder: Folder, salt: str, suffix: str) -> Path:
    return folder.path / "run" / f"{salt}.{suffix}"


def file_ticket(folder: Folder, ticket: Ticket) -> str:
    salt = cold_salt()
    with folder.explained():
        folder.subfolder("run")
        folder.write(_path(folder, salt, "ticket"), seal(salt.encode(), ticket))
    return salt


def withdraw(folder: Folder, salt: str) -> None:
    for suffix in ("ticket", "answer"):
        _path(folder, salt, suffix).unlink(missing_ok=True)


def take_ticket(folder: Folder, salt: str, tokens: bytes) -> Ticket | None:
    """The ticket for this request, at most once."""
    if _SALT.fullmatch(salt):
        path = _path(folder, salt, "ticket")
        with suppress(OSError, DamageError):
            ticket = unseal(salt.encode(), path.read_bytes(), Ticket)
            if ticket.tokens == tokens:
                path.unlink()
                return ticket
    return None


def file_answer(folder: Folder, salt: str, answer: Answer, shards: Sequence[bytes] = ()) -> None:
    head = seal(salt.encode(), msgspec.structs.replace(answer, shards=tuple(map(Shard.of, shards))))
    with folder.explained():
        folder.write(
            _path(folder, salt, "answer"), len(head).to_bytes(_LENGTH_BYTES), head, *shards
        )


def await_answer(folder: Folder, salt: str) -> tuple[Answer, list[memoryview]]:
    """Call once the request has returned."""
    if _path(folder, salt, "ticket").exists():
        raise PrefixStoreError(
            f"That server does not share the store at {folder.path}: it runs without the "
            "connector, on another store, or as a user who cannot write this one. Give the "
            "server's own store with --store, on the server's machine."
        )
    path = _path(folder, salt, "answer")
    deadline = time.monotonic() + _ANSWER_SECONDS
    while not path.exists():
        if time.monotonic() > deadline:
            raise PrefixStoreError("The engine never delivered the state. See its log.")
        time.sleep(0.002)
    with folder.explained(), path.open("rb") as file:
        data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    at = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES])
    answer = unseal(salt.encode(), data[_LENGTH_BYTES:at], Answer)
    shards = []
    for shard in answer.shards:
        shards.append(data[at : at + shard.size])
        at += shard.size
        if not all(r.matches(shards[-1][r.offset : r.offset + r.size]) for r in shard.refs()):
            raise DamageError(f"A state was damaged on its way through {path.parent}. Try again.")
    return answer, shards
