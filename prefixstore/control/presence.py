"""What running processes tell each other through the store's `run` folder."""

import fcntl
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

import msgspec

from prefixstore.errors import DamageError
from prefixstore.store.folder import Folder
from prefixstore.store.records import Fingerprint, seal, unseal


class Server(msgspec.Struct, frozen=True):
    """`prefixstore serve` knows the URL, and the engine knows the fingerprint."""

    pid: int
    url: str = ""
    fingerprint: Fingerprint | None = None


class Presence:
    """Tells others of this server until it is closed or the process dies, however it dies."""

    def __init__(self, folder: Folder, url: str = "", fingerprint: Fingerprint | None = None):
        self._path = folder.path / "run" / f"{secrets.token_hex(8)}.server"
        self._file: BinaryIO | None = None
        with suppress(OSError):  # nobody can register into a read-only store anyway
            draft = folder.draft(folder.subfolder("run") / "server")
            self._file = draft.open("xb", buffering=0)
            fcntl.flock(self._file, fcntl.LOCK_EX)
            self._file.write(seal(b"server", Server(os.getpid(), url, fingerprint)))
            folder.install(draft, self._path, durable=False)

    def close(self) -> None:
        if self._file is not None:
            with suppress(OSError):
                self._path.unlink()
            self._file.close()


def servers(folder: Folder) -> list[Server]:
    found = []
    for path in folder.path.glob("run/*.server"):
        with suppress(OSError, DamageError), path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                found.append(unseal(b"server", file.read(), Server))
            else:
                path.unlink()
    return found


@contextmanager
def sole_builder(folder: Folder) -> Iterator[None]:
    """Servers that start together take turns, so that each state is built once."""
    with folder.explained():
        held = os.open(folder.subfolder("run"), os.O_RDONLY)
    try:
        fcntl.flock(held, fcntl.LOCK_EX)
        yield
    finally:
        os.close(held)


def report_suspect(folder: Folder, state_id: str) -> None:
    """Note a state that failed to load, so that the next build reads it through."""
    with suppress(OSError):
        folder.write(folder.subfolder("run") / f"{state_id}.suspect")


def suspects(folder: Folder) -> set[str]:
    return {path.stem for path in folder.path.glob("run/*.suspect")}


def clear_suspect(folder: Folder, state_id: str) -> None:
    with suppress(OSError):
        (folder.path / "run" / f"{state_id}.suspect").unlink()
