"""Asking an engine's scheduler half over its socket, and finding the engines on a store.

The socket is a file in the store's `run` folder, with the store's permissions, so only those who
may write the store can connect. An engine that cannot write there listens in the abstract namespace
instead, and answers only its own user.
"""

import os
import re
import select
import socket
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgspec

from prefixstore.common.errors import PrefixStoreError
from prefixstore.protocol.messages import GetIdentity, Identity, Message
from prefixstore.store.folder import RUN, Folder
from prefixstore.store.records import digest

_LENGTH = struct.Struct("!I")
_MAX_BYTES = 2**28
_SECONDS = 30.0
_ABSTRACT = "@"
_idle: dict[str, socket.socket] = {}
"""By address, a connection that is kept for the next message."""
os.register_at_fork(after_in_child=_idle.clear)


class _Reply(msgspec.Struct, frozen=True):
    value: msgspec.Raw
    error: str = ""


class NoAnswerError(PrefixStoreError):
    """The engine has gone, is stopped, or is not this user's to ask."""


class Address(NamedTuple):
    name: str
    """A path, or `@` and an abstract name."""

    def ask(self, message: Message, kind: Any = None, seconds: float = _SECONDS) -> Any:
        try:
            with _connection(self.name, seconds) as connection:
                send(connection, message)
                reply = msgspec.msgpack.decode(receive(connection), type=_Reply)
            if reply.error:
                raise PrefixStoreError(reply.error)
            return msgspec.msgpack.decode(reply.value, type=kind)
        except PermissionError:
            raise NoAnswerError(
                "Only a user who may write the store can ask its engines. Run as its owner, or use "
                "--url with the admin key."
            ) from None
        except (OSError, ValueError) as error:
            raise NoAnswerError(
                f"The engine does not answer ({error}). See its log. After an upgrade, restart it."
            ) from None


def sockets_on(folder: Folder) -> list[Address]:
    """Those of the engines that run on a store. The files of killed ones are removed."""
    _close_dead_connections()
    names = [str(path) for path in folder.path.glob(f"{RUN}/*.socket") if _is_alive(path)]
    with suppress(OSError):
        listed = Path("/proc/net/unix").read_text(errors="replace")
        abstract = re.findall(rf"{_ABSTRACT}{abstract_start(folder)}\w+$", listed, re.MULTILINE)
        names += filter(_is_ours, set(abstract))
    return [Address(name) for name in sorted(names)]


def engines_on(folder: Folder) -> dict[Address, Identity]:
    """Those that answer."""
    found = {}
    for address in sockets_on(folder):
        with suppress(PrefixStoreError):
            found[address] = address.ask(GetIdentity(), Identity)
    return found


def send(connection: socket.socket, value: object) -> None:
    data = msgspec.msgpack.encode(value)
    connection.sendall(_LENGTH.pack(len(data)) + data)


def receive(connection: socket.socket) -> bytes:
    """Each side waits for the other's turn, so no read can run into a second message."""
    with connection.makefile("rb") as file:
        (length,) = _LENGTH.unpack(_read(file, _LENGTH.size))
        if length > _MAX_BYTES:
            raise ConnectionError("the message is too long")
        return _read(file, length)


def _read(file: BinaryIO, size: int) -> bytes:
    if len(data := file.read(size)) < size:
        raise ConnectionError("the connection was closed")
    return data


def abstract_start(folder: Folder) -> str:
    return f"prefixstore-{digest(os.fsencode(folder.path.resolve()))[:32]}-"


@contextmanager
def short_path(path: Path) -> Iterator[str]:
    """A socket's path may have only 108 bytes, and a store's may have more."""
    parent = os.open(path.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{parent}/{path.name}"
    finally:
        os.close(parent)


def is_own_user(connection: socket.socket) -> bool:
    peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
    _, user, _ = struct.unpack("3i", peer)
    return bool(user == os.geteuid())


@contextmanager
def _connection(name: str, seconds: float) -> Iterator[socket.socket]:
    """After an error it is closed, as an answer may still be on its way."""
    idle = _take_idle(name)
    with ExitStack() as closing:
        connection = closing.enter_context(idle or socket.socket(socket.AF_UNIX))
        connection.settimeout(seconds)
        if idle is None:
            _connect(connection, name)
        yield connection
        closing.pop_all()
    _keep(name, connection)


def _connect(connection: socket.socket, name: str) -> None:
    if name.startswith(_ABSTRACT):
        connection.connect("\0" + name.removeprefix(_ABSTRACT))
        if not is_own_user(connection):
            raise PermissionError
    else:
        with short_path(Path(name)) as path:
            connection.connect(path)


def _take_idle(name: str) -> socket.socket | None:
    """An idle connection has something to read only if its engine has gone."""
    if (connection := _idle.pop(name, None)) is None:
        return None
    events = select.poll()
    events.register(connection, select.POLLIN)
    if events.poll(0):
        connection.close()
        return None
    return connection


def _close_dead_connections() -> None:
    for name in list(_idle):
        if (connection := _take_idle(name)) is not None:
            _keep(name, connection)


def _keep(name: str, connection: socket.socket) -> None:
    if _idle.setdefault(name, connection) is not connection:
        connection.close()


def _is_alive(path: Path) -> bool:
    try:
        with _connection(str(path), _SECONDS):
            return True
    except (ConnectionRefusedError, FileNotFoundError):
        with suppress(OSError):
            path.unlink()
        return False
    except OSError:  # asking it will say what is wrong
        return True


def _is_ours(abstract_name: str) -> bool:
    """Any user can take such a name, so another's is no sign of an engine."""
    with suppress(OSError), _connection(abstract_name, _SECONDS):
        return True
    return False
