"""The LMDB file, opened for one transaction at a time.

No handle outlives its transaction. So no reader can make the file grow, mapped pages never pile up
in a server's memory, forks are safe, and the file can be swapped for a compacted copy at any time.
"""

import errno
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import lmdb

from prefixstore.common.errors import PrefixStoreError
from prefixstore.common.progress import SILENT, Progress
from prefixstore.store import changes, space, spares
from prefixstore.store.changes import Change
from prefixstore.store.folder import Folder, sync
from prefixstore.store.locks import Locks, leased
from prefixstore.store.stamp import Stamp
from prefixstore.store.transaction import Transaction

T = TypeVar("T")
R = TypeVar("R")

# Long jobs read this many records in one transaction, which bounds their memory and others' waits.
BATCH_RECORDS = 256
# Room to grow, in the order tried. The smaller ones are for processes under `ulimit -v`.
_HEADROOM = (2**40, 2**33, 2**31, 2**29, 2**27, 2**25)
_DAMAGE = (
    lmdb.CorruptedError,
    lmdb.PageNotFoundError,
    lmdb.InvalidError,
    lmdb.VersionMismatchError,
    lmdb.IncompatibleError,
    lmdb.BadTxnError,
    lmdb.PanicError,
)
_SYSTEM_ERRORS = (
    *(errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO),
    *(errno.ENOMEM, errno.EROFS, errno.EACCES, errno.EPERM),
)


class Database:
    def __init__(
        self, folder: Folder, progress: Progress = SILENT, max_wait: float | None = None
    ) -> None:
        """`progress` hears of long waits. `max_wait` is the most seconds that one may take."""
        self._max_wait = max_wait
        self.folder, self.progress = folder, progress
        self.locks = Locks(folder, progress, max_wait)
        self.stamp = Stamp(folder, self.locks)

    @contextmanager
    def read(self, walk: bool = False) -> Iterator[Transaction]:
        """For short reads. `walk` checks the tree even if nothing seems to have touched it."""
        if not self.folder.exists():
            yield Transaction(self.folder, None)
            return
        with self.locks.data(exclusive=False), leased(self.folder.data):
            if not self.stamp.check(walk):
                yield Transaction(self.folder, None)
                return
            with self._open(self.folder.data, write=False) as env, env.begin(buffers=True) as txn:
                yield Transaction(self.folder, txn)

    @contextmanager
    def long_read(self, walk: bool = False) -> Iterator[Transaction]:
        with self.locks.turn(exclusive=False), self.read(walk) as txn:
            yield txn

    def in_batches(
        self, items: Sequence[T], read: Callable[[Transaction, Sequence[T]], R]
    ) -> Iterator[R]:
        """No lock is held between batches, so each sees the latest commit."""
        for at in range(0, len(items), BATCH_RECORDS):
            with self.read() as txn:
                result = read(txn, items[at : at + BATCH_RECORDS])
            yield result

    @contextmanager
    def write(self) -> Iterator[Transaction]:
        """Servers see the commit soon after. `await_servers` waits for that."""
        self.folder.require_writable()
        self.folder.create()
        with self.locks.turn(exclusive=True):
            if not self.folder.data.exists():
                with self.locks.data(exclusive=True):
                    if not self.stamp.check():
                        with self.replacement(Change()):
                            pass
            with self._preparing() as publishing, self._open(self.folder.data, write=True) as env:
                txn = env.begin(write=True, buffers=True)  # closing the file aborts it
                transaction = Transaction(self.folder, txn)
                spares.settle(self.folder, transaction.raw)
                yield transaction
                if transaction.dirty:
                    spares.expect(self.folder, transaction.spares)
                    with publishing(transaction.change):
                        txn.commit()
            with suppress(OSError):  # the commit stands, and the next one settles the spares
                spares.write(self.folder, transaction.spares)
                space.add_garbage(self.folder, transaction.garbage_bytes)

    def await_servers(self) -> None:
        changes.await_servers(
            self.folder, self.progress, self._max_wait or changes.MAX_WAIT_SECONDS
        )

    @contextmanager
    def replacement(self, change: Change) -> Iterator[Transaction]:
        """Fill a new file, which then takes the old one's place. Needs both exclusive locks."""
        with self.folder.drafted(self.folder.data) as draft:
            with self._open(draft, write=True) as env, env.begin(write=True) as txn:
                yield Transaction(self.folder, txn)
            changes.announce(self.folder, change)
            self.stamp.remove()
            self.folder.install(draft, self.folder.data, durable=True)
            self.stamp.renew()

    @contextmanager
    def salvage(self) -> Iterator[Transaction]:
        """The file whatever its stamp says, or nothing if LMDB could crash on it. Needs a lock."""
        if not self.folder.data.exists() or self.stamp.walk():
            yield Transaction(self.folder, None)
            return
        with self._open(self.folder.data, write=False) as env, env.begin() as txn:
            yield Transaction(self.folder, txn)

    def compact(self) -> None:
        """Give free pages back to the file system, by swapping in a copy without them."""
        with (
            self.locks.turn(exclusive=True),
            self.folder.explained(),
            self.folder.data.open("rb"),  # so that the old file is freed after readers are let in
            self._preparing(walk=True) as publishing,
            self.folder.drafted(self.folder.data) as draft,
        ):
            with self._open(self.folder.data, write=False) as env, draft.open("wb") as file:
                env.copyfd(file.fileno(), compact=True)
            sync(draft)
            with publishing(None):
                self.folder.install(draft, self.folder.data, durable=True)

    def punch_free_pages(self) -> None:
        """Give free pages back where there is no room for a copy. The file keeps its length."""
        with self.locks.turn(exclusive=True), self._preparing(walk=True) as publishing:
            holes = space.free_ranges(self.folder.data)
            with publishing(None):
                space.punch(self.folder.data, holes)

    @contextmanager
    def _preparing(self, walk: bool = False) -> Iterator[Callable[[Change | None], Any]]:
        """Work beside the readers. Yields the context in which the file may then be changed."""
        with self.locks.data(exclusive=False) as shut_out_readers:
            self.stamp.check(walk)
            self.stamp.renew()
            before, header = self.stamp.identity(), self.stamp.header()

            def unchanged() -> bool:
                return (self.stamp.identity().inode, self.stamp.header()) == (before.inode, header)

            @contextmanager
            def publishing(change: Change | None) -> Iterator[None]:
                shut_out_readers()
                if not unchanged():
                    raise PrefixStoreError(
                        f"Another program wrote to {self.folder.path} "
                        "at the same moment. Nothing was lost. Run the command again."
                    )
                if change is not None:
                    changes.announce(self.folder, change)
                self.stamp.remove()
                try:
                    yield
                except (OSError, lmdb.Error):
                    if unchanged():  # give back what the failed commit took of a full disk
                        os.truncate(self.folder.data, before.size)
                        self.stamp.renew()
                    raise
                self.stamp.renew()

            yield publishing

    @contextmanager
    def _open(self, path: Path, write: bool) -> Iterator[Any]:
        try:
            with _map(path, write) as env:
                yield env
        except _DAMAGE as error:
            raise self.folder.damaged(str(error)) from None
        except (lmdb.MapFullError, lmdb.MemoryError):
            raise self.folder.explain(errno.ENOMEM, "") from None
        except lmdb.Error as error:
            raise self._explain(str(error)) from None

    def _explain(self, message: str) -> PrefixStoreError:
        """py-lmdb passes on the system's message but not its number."""
        for code in _SYSTEM_ERRORS:
            if os.strerror(code) in message:
                return self.folder.explain(code, message)
        if "MDB_SHORT_WRITE" in message:  # how a full disk first shows
            return self.folder.explain(errno.ENOSPC, message)
        if "MDB_" in message or "data format" in message or os.strerror(errno.EINVAL) in message:
            return self.folder.damaged(message)
        return self.folder.explain(None, message)


def _map(path: Path, write: bool) -> Any:
    size = path.stat().st_size if path.exists() else 0
    options = {"subdir": False, "lock": False, "mode": 0o600, "lib_version": 1, "max_spare_txns": 0}
    for headroom in _HEADROOM[:-1] if write else ():
        with suppress(lmdb.MemoryError):
            return lmdb.open(str(path), map_size=size + headroom, **options)
    return lmdb.open(str(path), map_size=size + _HEADROOM[-1], readonly=not write, **options)
