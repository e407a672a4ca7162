"""A store's three locks, which are always taken in this order: filling, turn, data.

A writer keeps other writers out with `turn` and prepares its transaction beside the readers, as
LMDB leaves the last commit's pages alone. It shuts readers out of `data` only while it commits.
"""

import fcntl
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from prefixstore.common.errors import PrefixStoreError
from prefixstore.common.progress import Progress
from prefixstore.store.folder import CHANGES, SPARES, Folder

NOTICE_SECONDS = 1.0
_RETRY_SECONDS = 0.002

# LMDB allows a process one handle to a file, and a forked child must inherit none.
_in_use = threading.RLock()
os.register_at_fork(
    before=_in_use.acquire,
    after_in_parent=_in_use.release,
    after_in_child=_in_use._at_fork_reinit,  # type: ignore[attr-defined]
)


class Lock:
    """`flock` on a file or folder. The system releases it however the process dies."""

    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)

    def __enter__(self) -> "Lock":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def attempt(self, exclusive: bool) -> bool:
        try:
            fcntl.flock(self.descriptor, _mode(exclusive) | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def take(
        self, exclusive: bool, waiting: Callable[[str], None], max_wait: float | None = None
    ) -> bool:
        """False if `max_wait` runs out. `waiting` is told who holds the lock, after a while."""
        if self.attempt(exclusive):
            return True
        notice = threading.Timer(NOTICE_SECONDS, lambda: waiting(self.holder()))
        notice.daemon = True
        notice.start()
        try:
            if max_wait is None:
                fcntl.flock(self.descriptor, _mode(exclusive))
                return True
            deadline = time.monotonic() + max_wait
            while not self.attempt(exclusive):
                if time.monotonic() > deadline:
                    return False
                time.sleep(_RETRY_SECONDS)
            return True
        finally:
            notice.cancel()

    def holder(self) -> str:
        with suppress(OSError):
            inode = f":{os.fstat(self.descriptor).st_ino}"
            for row in map(str.split, Path("/proc/locks").read_text().splitlines()):
                if row[1] == "FLOCK" and row[5].endswith(inode) and int(row[4]) > 0:
                    return f"process {row[4]}"
        return "another process"

    def release(self) -> None:
        fcntl.flock(self.descriptor, fcntl.LOCK_UN)

    def close(self) -> None:
        self.release()  # closing alone would leave it with a forked child
        os.close(self.descriptor)


class Locks:
    def __init__(self, folder: Folder, progress: Progress, max_wait: float | None = None) -> None:
        self._folder, self._progress, self._max_wait = folder, progress, max_wait
        self._our_turn = False

    def filling(self) -> AbstractContextManager[None]:
        """Held while chunks are added ahead of the records that use them."""
        return self._on_subfolder(CHANGES, exclusive=False, create=True)

    def collecting(self) -> AbstractContextManager[None]:
        """Keeps out everyone who is `filling`, so that what looks unused is unused."""
        return self._on_subfolder(CHANGES, exclusive=True, create=True)

    @contextmanager
    def collecting_if_free(self) -> Iterator[bool]:
        with self._folder.explained(), Lock(self._folder.subfolder(CHANGES)) as lock:
            yield lock.attempt(exclusive=True)

    @contextmanager
    def turn(self, exclusive: bool) -> Iterator[None]:
        """Exclusive for a writer. Shared for a long read, which a writer then waits for here,
        instead of at `data`, where it would hold up every short read behind it."""
        with self._on_subfolder(SPARES, exclusive, create=exclusive):
            self._our_turn = exclusive
            try:
                yield
            finally:
                self._our_turn = False

    def other_writer_is_active(self) -> bool:
        with suppress(OSError), Lock(self._folder.path / SPARES) as lock:
            return not (self._our_turn or lock.attempt(exclusive=False))
        return False

    @contextmanager
    def data(self, exclusive: bool) -> Iterator[Callable[[], None]]:
        """Yields a function that lets go, and then takes the lock exclusively."""
        with _in_use, self._folder.explained(), Lock(self._folder.path) as lock:

            def take(exclusive: bool = True) -> None:
                lock.release()
                with Lock(self._folder.marker) as gate:  # so that readers cannot starve a writer
                    self._take(gate, exclusive=True)
                    self._take(lock, exclusive)

            take(exclusive)
            yield take

    @contextmanager
    def _on_subfolder(self, name: str, exclusive: bool, create: bool) -> Iterator[None]:
        with ExitStack() as stack:
            with self._folder.explained():
                path = self._folder.subfolder(name) if create else self._folder.path / name
                if path.is_dir():
                    self._take(stack.enter_context(Lock(path)), exclusive)
            yield

    def _take(self, lock: Lock, exclusive: bool) -> None:
        if not lock.take(exclusive, self._say_waiting, self._max_wait):
            raise PrefixStoreError(
                f"The store at {self._folder.path} stays locked by {lock.holder()}. Check that "
                "it is not stopped."
            )

    def _say_waiting(self, holder: str) -> None:
        self._progress.note(f"Waiting for {holder}, which has locked {self._folder.path}.")


@contextmanager
def leased(path: Path) -> Iterator[None]:
    """Make any program that opens this file for writing, as `cp` does, wait for us.

    Cutting short a mapped file kills its reader. Linux grants a lease only to the file's owner, and
    only while no one has it open for writing; without one, the read goes on unprotected.
    """
    with ExitStack() as stack:
        with suppress(OSError):
            file = stack.enter_context(path.open("rb", buffering=0))
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # the usual SIGIO would kill us
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        yield


def _mode(exclusive: bool) -> int:
    return fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH
