"""How `serve` and `attach` tell commands where their server is, and how it was started."""

import os
import secrets
import threading
from contextlib import suppress

import msgspec

from prefixstore.common.errors import DamageError
from prefixstore.store.folder import RUN, Folder
from prefixstore.store.locks import Lock
from prefixstore.store.records import seal, unseal

_LOOK_SECONDS = 0.2


class Server(msgspec.Struct, frozen=True):
    """Nothing here is secret."""

    url: str = ""
    certificate: str = ""
    """The file of its TLS certificate."""
    config: str = ""
    """Its --config file, which may hold its API key."""
    model: str = ""
    vllm_args: tuple[str, ...] = ()
    """As a store would remember them. `attach` knows neither."""

    def is_replica_of(self, other: "Server") -> bool:
        return bool(self.model) and (self.model, self.vllm_args) == (other.model, other.vllm_args)

    def is_at(self, url: str) -> bool:
        return _usual_form(self.url) == _usual_form(url)


class Presence:
    """Tells others of this server until it is closed or the process dies, however it dies.

    It tells them again if the folder is restored from a backup.
    """

    def __init__(self, folder: Folder, server: Server) -> None:
        self._folder = folder
        self._path = folder.path / RUN / f"{secrets.token_hex(8)}.server"
        self._record = seal(b"server", server)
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
            if self._folder.is_whole() and not self._is_seen():
                self._withdraw()
                self._announce()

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


def _usual_form(url: str) -> str:
    return url.rstrip("/").removesuffix("/v1").replace("://localhost:", "://127.0.0.1:")
