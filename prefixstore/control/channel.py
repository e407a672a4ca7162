"""The socket of an engine's scheduler half. Each connection carries one message and its answer.

It is a file in the store's `run` folder, with the store's permissions, so only those who may write
the store can connect. An engine that cannot write there listens in the abstract namespace instead,
and answers only its own user.
"""

import os
import re
import secrets
import socket
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from prefixstore.control.messages import GetIdentity, Identity, Message
from prefixstore.errors import PrefixStoreError
from prefixstore.log import log, to_report
from prefixstore.store.folder import DRAFT_PREFIX, RUN, Folder
from prefixstore.store.records import digest
from prefixstore.threads import in_thread

_MAX_MESSAGE_BYTES = 64 * 2**20
_SECONDS = 30.0
_LOOK_SECONDS = 0.2
_ABSTRACT = "@"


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
            with self._connected(seconds) as connection:
                connection.sendall(msgspec.msgpack.encode(message))
                connection.shutdown(socket.SHUT_WR)
                with connection.makefile("rb") as file:
                    reply = msgspec.msgpack.decode(file.read(), type=_Reply)
            if reply.error:
                raise PrefixStoreError(reply.error)
            return msgspec.msgpack.decode(reply.value, type=kind)
        except PermissionError:
            raise NoAnswerError(
                "Only a user who may write the store can ask its engines. Run as its owner, or use "
                "--url with the admin key."
            ) from None
        except (OSError, ValueError) as error:
            raise NoAnswerError(f"The engine does not answer ({error}). See its log.") from None

    @contextmanager
    def _connected(self, seconds: float) -> Iterator[socket.socket]:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(seconds)
            if self.name.startswith(_ABSTRACT):
                connection.connect("\0" + self.name.removeprefix(_ABSTRACT))
                _require_own_user(connection)
            else:
                with _short_path(Path(self.name)) as path:
                    connection.connect(path)
            yield connection


def sockets_on(folder: Folder) -> list[Address]:
    """Those of the engines that run on a store. The files of killed ones are removed."""
    names = [str(path) for path in folder.path.glob(f"{RUN}/*.socket") if _is_alive(path)]
    with suppress(OSError):
        listed = Path("/proc/net/unix").read_text(errors="replace")
        names += re.findall(rf"{_ABSTRACT}{_abstract_start(folder)}\w+$", listed, re.MULTILINE)
    return [Address(name) for name in sorted(set(names))]


def identities_on(folder: Folder) -> list[Identity]:
    """Of the engines on a store that answer."""
    found = []
    for address in sockets_on(folder):
        with suppress(PrefixStoreError):
            found.append(address.ask(GetIdentity(), Identity))
    return found


class Listener:
    def __init__(self, folder: Folder, answer: Callable[[Message], object]) -> None:
        self._folder, self._answer = folder, answer
        name = secrets.token_hex(8)
        self._path = folder.path / RUN / f"{name}.socket"
        self._file: os.stat_result | None = None
        try:
            self._socket = self._listen_in_store()
        except OSError:
            self._socket = socket.socket(socket.AF_UNIX)
            self._socket.bind(f"\0{_abstract_start(folder)}{name}")
            self._socket.listen(socket.SOMAXCONN)
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="prefixstore-socket", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self._socket.close()
        with suppress(OSError):
            self._path.unlink()

    def _run(self) -> None:
        is_failing = False
        while not self._closed.is_set():
            try:
                if self._is_lost():
                    old, self._socket = self._socket, self._listen_in_store()
                    old.close()
                self._socket.settimeout(_LOOK_SECONDS)
                with suppress(TimeoutError):
                    connection, _ = self._socket.accept()
                    in_thread(partial(self._serve, connection))
                is_failing = False
            except (OSError, RuntimeError) as error:  # such as no descriptor or thread to spare
                if not is_failing:
                    log.warning("prefixstore: the engine's socket failed, and retries: %s", error)
                is_failing = True
                self._closed.wait(_LOOK_SECONDS)

    def _listen_in_store(self) -> socket.socket:
        """The file appears only once it has its permissions and takes connections."""
        draft = self._folder.subfolder(RUN) / f"{DRAFT_PREFIX}{secrets.token_hex(8)}"
        listening = socket.socket(socket.AF_UNIX)
        try:
            with _short_path(draft) as path:
                listening.bind(path)
            self._folder.adopt(draft)
            listening.listen(socket.SOMAXCONN)
            draft.replace(self._path)
            self._file = self._path.stat()
        except OSError:
            listening.close()
            draft.unlink(missing_ok=True)
            raise
        return listening

    def _is_lost(self) -> bool:
        """Restoring the folder from a backup removes or replaces the file."""
        if self._file is None or not self._folder.is_whole():
            return False
        with suppress(FileNotFoundError):
            return not os.path.samestat(self._path.stat(), self._file)
        return True

    def _serve(self, connection: socket.socket) -> None:
        with connection, connection.makefile("rb") as file, suppress(OSError):
            connection.settimeout(_SECONDS)
            if self._file is None:
                _require_own_user(connection)
            if data := file.read(_MAX_MESSAGE_BYTES):
                connection.sendall(msgspec.msgpack.encode(self._reply(data)))

    def _reply(self, data: bytes) -> dict[str, object]:
        try:
            message: Any = msgspec.msgpack.decode(data, type=Message)
        except ValueError:
            error = "The engine does not know this message. After an upgrade, restart the server."
            return {"value": None, "error": error}
        try:
            return {"value": self._answer(message)}
        except PrefixStoreError as refusal:
            return {"value": None, "error": str(refusal)}
        except Exception as fault:
            log.error("prefixstore: the engine's socket could not answer. %s", to_report(fault))
            return {"value": None, "error": "The engine had an internal error. See its log."}


def _is_alive(path: Path) -> bool:
    try:
        with Address(str(path))._connected(_SECONDS):
            return True
    except (ConnectionRefusedError, FileNotFoundError):
        with suppress(OSError):
            path.unlink()
        return False
    except OSError:  # asking it will say what is wrong
        return True


def _abstract_start(folder: Folder) -> str:
    return f"prefixstore-{digest(os.fsencode(folder.path.resolve()))[:32]}-"


@contextmanager
def _short_path(path: Path) -> Iterator[str]:
    """A socket's path may have only 108 bytes, and a store's may have more."""
    parent = os.open(path.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{parent}/{path.name}"
    finally:
        os.close(parent)


def _require_own_user(connection: socket.socket) -> None:
    peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
    _, user, _ = struct.unpack("3i", peer)
    if user != os.geteuid():
        raise PermissionError
