"""Which servers are running on a store."""

import os
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import msgspec

from prefixstore.control import tickets
from prefixstore.errors import DamageError
from prefixstore.store.folder import RUN, Folder
from prefixstore.store.locks import Lock
from prefixstore.store.records import Fingerprint, seal, unseal

_LOOK_SECONDS = 0.2
_WANTED = "wanted"


class Server(msgspec.Struct, frozen=True):
    """`prefixstore serve` knows the URL, and the engine knows the fingerprint."""

    pid: int
    url: str = ""
    fingerprint: Fingerprint | None = None
    facts: tickets.EngineFacts | None = None
    certificate: str = ""
    """The file of its TLS certificate."""
    config: str = ""
    """Its --config file, which may hold its API key."""
    channel: tuple[str, str] | None = None
    """The engine's socket and its token."""

    def is_at(self, url: str) -> bool:
        return self.url == url.rstrip("/").removesuffix("/v1")


class Presence:
    """Tells others of this server until it is closed or the process dies, however it dies.

    It tells them again if the folder is restored from a backup, and tidies up after killed builds.
    """

    def __init__(self, folder: Folder, **fields: Any) -> None:
        """`fields` are those of `Server`."""
        self._folder = folder
        self._path = folder.path / RUN / f"{secrets.token_hex(8)}.server"
        self._record = seal(b"server", Server(os.getpid(), **fields))
        self._lock: Lock | None = None
        self._closed = threading.Event()
        self._announce()
        self._thread = threading.Thread(target=self._keep, name="prefixstore-presence", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self._withdraw()

    def _keep(self) -> None:
        while not self._closed.wait(_LOOK_SECONDS):
            # Not into a folder that is being deleted, or is half restored.
            whole = all(map(os.path.exists, (self._folder.marker, self._folder.data)))
            if whole and not self._is_seen():
                self._withdraw()
                self._announce()
            tickets.clear_abandoned(self._folder)

    def _is_seen(self) -> bool:
        with suppress(OSError):
            if self._lock is not None:
                return os.path.samestat(self._path.stat(), os.fstat(self._lock.descriptor))
        return False

    def _announce(self) -> None:
        # Nobody can register into a read-only store anyway.
        with suppress(OSError):
            self._folder.subfolder(RUN)
            with self._folder.drafted(self._path, self._record) as draft:
                self._lock = Lock(draft)
                self._lock.attempt(exclusive=True)
                self._folder.install(draft, self._path, durable=False)

    def _withdraw(self) -> None:
        if self._lock is not None:
            with suppress(OSError):
                self._path.unlink()
            self._lock.close()
            self._lock = None


def servers(folder: Folder) -> list[Server]:
    found = []
    for path in folder.path.glob(f"{RUN}/*.server"):
        with suppress(OSError, DamageError), Lock(path) as lock:
            if lock.attempt(exclusive=False):
                path.unlink()
            else:
                found.append(unseal(b"server", path.read_bytes(), Server))
    return found


def engine_facts(folder: Folder) -> tickets.EngineFacts | None:
    """Those of the engines on this store, if they all have the same."""
    found = [server.facts for server in servers(folder) if server.fingerprint is not None]
    return found[0] if found and found.count(found[0]) == len(found) else None


def want_builds(folder: Folder) -> None:
    """Tell running servers that some prompts lack states."""
    with suppress(OSError):
        folder.write(folder.subfolder(RUN) / _WANTED, secrets.token_bytes(8))


def builds_wanted(folder: Folder) -> bytes:
    """Changes with each `want_builds`."""
    with suppress(OSError):
        return (folder.path / RUN / _WANTED).read_bytes()
    return b""


@contextmanager
def sole_builder(folder: Folder, waiting: Callable[[str], None]) -> Iterator[None]:
    """Servers that start together take turns, so that each state is built once."""
    with folder.explained():
        lock = Lock(folder.subfolder(RUN))
    with lock:
        lock.take(True, lambda holder: waiting(f"Waiting for {holder} to finish its builds."))
        yield
