"""Telling running servers what a commit changed, and waiting until they have seen it.

`generation` describes the last commit and names the one before, whose file is in `changes/`. A
server locks the file of the last commit that it has seen, which needs no write access. So a writer
knows that every server has caught up once no earlier file is locked, and then deletes those.
"""

import os
import secrets
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from prefixstore.common.errors import DamageError
from prefixstore.common.progress import Progress
from prefixstore.store.folder import CHANGES, GENERATION_BYTES, Folder
from prefixstore.store.locks import NOTICE_SECONDS, Lock
from prefixstore.store.records import seal, unseal

MAX_WAIT_SECONDS = 60.0


class Change(msgspec.Struct):
    names: set[str] = set()
    """Prompts that were added, edited, removed or bound to other states."""
    states: set[str] = set()
    """States that were given other bytes."""
    everything: bool = False


class _Link(msgspec.Struct, frozen=True):
    previous: bytes
    change: Change


def announce(folder: Folder, change: Change) -> None:
    """Call with the data lock held exclusively, before the commit, so that no kill can hide it."""
    previous, generation = b"", secrets.token_bytes(GENERATION_BYTES)
    with suppress(FileNotFoundError), folder.generation.open("rb") as file:
        previous = file.read(GENERATION_BYTES)
    link = seal(generation, _Link(previous, change))
    with folder.drafted(folder.generation, generation, link) as draft:
        if previous:
            folder.generation.rename(folder.subfolder(CHANGES) / previous.hex())
        folder.install(draft, folder.generation, durable=False)


def await_servers(folder: Folder, progress: Progress, max_wait: float) -> None:
    """Return once every running server has seen all commits so far, or has had ample time to."""
    started, said = time.monotonic(), False
    earlier = list(folder.path.glob(f"{CHANGES}/*"))
    for path in earlier:
        with suppress(OSError), Lock(path) as lock:
            while not lock.attempt(exclusive=True):
                waited = time.monotonic() - started
                if waited > max_wait:
                    progress.note(
                        f"The change is stored, but a server ({lock.holder()}) has not seen it "
                        "yet. Check that it is not stopped, and see its log."
                    )
                    return
                if waited > NOTICE_SECONDS and not said:
                    progress.note(f"Waiting for a server ({lock.holder()}) to see the change.")
                    said = True
                time.sleep(0.002)
    for path in earlier:
        with suppress(OSError):
            path.unlink()


class Position:
    """How far one server has followed the store."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self.generation = b""
        self._locks: list[Lock] = []

    def look(self) -> tuple[bytes, Change]:
        """The latest generation and all that changed up to it. Call with the data lock held."""
        try:
            lock = Lock(self._folder.generation)
        except FileNotFoundError:
            return b"", Change(everything=True)
        self._locks.append(lock)
        lock.attempt(exclusive=False)
        data = os.pread(lock.descriptor, os.fstat(lock.descriptor).st_size, 0)
        total = Change()
        try:
            for change in self._changes(data):
                total.names |= change.names
                total.states |= change.states
                total.everything |= change.everything
        except (OSError, DamageError):  # as in a restored folder
            total.everything = True
        return data[:GENERATION_BYTES], total

    def reach(self, generation: bytes) -> None:
        """Let writers know that all that `look` returned is now being served."""
        self.generation = generation
        while len(self._locks) > 1:
            self._locks.pop(0).close()

    def leave(self) -> None:
        """Keep no writer waiting. The next `look` finds that everything has changed."""
        self.generation = b""
        while self._locks:
            self._locks.pop().close()

    def _changes(self, data: bytes) -> Iterator[Change]:
        if not self.generation:
            raise DamageError("Nothing has been seen yet.")
        generation, visited = data[:GENERATION_BYTES], set[bytes]()
        while generation != self.generation:
            if generation in visited:
                raise DamageError("The changes form a loop.")
            if visited:
                data = self._path(generation).read_bytes()
            visited.add(generation)
            link = unseal(generation, data[GENERATION_BYTES:], _Link)
            yield link.change
            generation = link.previous

    def _path(self, generation: bytes) -> Path:
        return self._folder.path / CHANGES / generation.hex()
