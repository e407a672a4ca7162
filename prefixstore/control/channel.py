"""A socket to an engine's scheduler half, for what must not touch the disk.

It has a name and no file. The engine answers its own user, and whoever has its presence's token.
"""

import os
import secrets
import socket
import socketserver
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from prefixstore.control.tickets import Trial
from prefixstore.errors import PrefixStoreError
from prefixstore.store.records import digest

_MAX_MESSAGE_BYTES = 64 * 2**20
_SECONDS = 60
_TOKEN_BYTES = 32


class _Message(msgspec.Struct, frozen=True, tag=True):
    pass


class Build(msgspec.Struct, frozen=True):
    """A prefix that the learner wants sent through the engine."""

    id: str
    tokens: bytes
    salt: str
    adapter: str


class NextBuild(_Message, frozen=True):
    """Answered with a `Build`, or with nothing after a while."""


class BuildReturned(_Message, frozen=True):
    id: str
    salt: str
    start: str


class ListLearned(_Message, frozen=True):
    """Answered with a `LearnedState` for each, or with nothing if the engine does not learn."""


class LearnedState(msgspec.Struct, frozen=True):
    id: str
    tokens: bytes
    salt: str
    """A digest of its `cache_salt`, if it has one."""
    adapter: str
    size: int
    hits: int
    tokens_saved: int
    start: str


class Facts(_Message, frozen=True):
    """Answered with `EngineFacts`."""


class Expect(_Message, frozen=True):
    """Answered with the salt that has these tokens captured into the host tier."""

    tokens: bytes
    serves: bytes = b""
    """Other tokens to serve the state for, which makes a proof's negative control."""


class Hold(_Message, frozen=True):
    """Serve what was captured under these salts. Answered with why not all of it, if not."""

    name: str
    source: str
    """That of the stored prompt that the states are for, or empty if they are for a batch."""
    salts: list[str]
    renderer: str = ""


class Held(_Message, frozen=True):
    """Answered with the source of each prompt that is held."""


class Release(_Message, frozen=True):
    """Let go of the states that were held, for no stored prompt, under names that start so."""

    start: str


class Try(_Message, frozen=True):
    """Answered with the salt that makes a request this trial."""

    trial: Trial


class Outcome(_Message, frozen=True):
    """Answered with what was `Seen` of a trial."""

    salt: str


class Trust(_Message, frozen=True):
    """Answered with why clients get no hits on this vLLM, if they get none."""


class Proved(_Message, frozen=True):
    """Answered with an error, if a `fault` is to stop the server."""

    fault: str


_AboutLearning = NextBuild | BuildReturned | ListLearned
_AboutProof = Try | Outcome | Trust | Proved
Message = _AboutLearning | _AboutProof | Facts | Expect | Hold | Held | Release


class Address(NamedTuple):
    name: str
    token: str = ""

    @classmethod
    def of(cls, instance: str, rank: int) -> "Address":
        """What an engine and its API servers both know."""
        return cls("prefixstore-" + digest(f"{instance}/{rank}".encode())[:32])

    def is_there(self) -> bool:
        with socket.socket(socket.AF_UNIX) as connection:
            return not connection.connect_ex("\0" + self.name)

    def ask(self, message: Message, kind: Any = None) -> Any:
        try:
            with socket.socket(socket.AF_UNIX) as connection:
                connection.settimeout(_SECONDS)
                connection.connect("\0" + self.name)
                if not (self.token or _is_own(connection)):
                    raise PermissionError("another user's process answered")
                token = self.token.encode().ljust(_TOKEN_BYTES)
                connection.sendall(token + msgspec.msgpack.encode(message))
                connection.shutdown(socket.SHUT_WR)
                with connection.makefile("rb") as reply:
                    return msgspec.msgpack.decode(reply.read(), type=kind)
        except (OSError, ValueError) as error:
            raise PrefixStoreError(
                f"The engine does not answer here ({error}). From outside its container, use --url "
                "with the admin key."
            ) from None


class Listener:
    def __init__(self, address: Address, answer: Callable[[Message], object]) -> None:
        self.address = address = address._replace(token=secrets.token_hex(_TOKEN_BYTES // 2))

        class Handler(socketserver.StreamRequestHandler):
            timeout = _SECONDS

            def handle(self) -> None:
                with suppress(OSError, ValueError):
                    token = self.rfile.read(_TOKEN_BYTES)
                    if _is_own(self.connection) or secrets.compare_digest(
                        token, address.token.encode()
                    ):
                        data = self.rfile.read(_MAX_MESSAGE_BYTES)
                        message: Any = msgspec.msgpack.decode(data, type=Message)
                        self.wfile.write(msgspec.msgpack.encode(answer(message)))

        if address.is_there():  # another server here was given the same engine_id
            self.address = address._replace(name=f"{address.name}-{secrets.token_hex(8)}")
        self._server = _Server("\0" + self.address.name, Handler)
        threading.Thread(target=self._accept, name="prefixstore-channel", daemon=True).start()

    def close(self) -> None:
        self._server.socket.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        with suppress(OSError), self._server:
            while True:
                self._server.process_request(*self._server.get_request())


class _Server(socketserver.ThreadingUnixStreamServer):
    daemon_threads, request_queue_size = True, 64


def _is_own(connection: socket.socket) -> bool:
    peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
    return bool(struct.unpack("3i", peer)[1] == os.geteuid())
