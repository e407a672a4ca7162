"""The LMDB file, opened for one transaction at a time under the folder's lock.

No handle outlives its transaction. So no reader can make the file grow, mapped pages never pile up
in a server's memory, forks are safe, and the file can be swapped for a compacted copy at any time.
"""

import errno
import json
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import lmdb
from lmdb import verify as lmdb_verify
from xxhash import xxh3_64_intdigest

from prefixstore.errors import PrefixStoreError
from prefixstore.store.folder import Folder
from prefixstore.store.transaction import Transaction

# Walking the tree costs time in proportion to the file. A larger file is walked only when
# something other than prefixstore has touched it, or when asked.
ALWAYS_WALK_BYTES = 256 * 2**20
_HEADER_BYTES = 8192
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

Identity = list[int]


class Database:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self._stamp = folder.path / "stamp"
        self._verdict: tuple[Identity, str | None] | None = None

    @contextmanager
    def read(self, walk: bool = False) -> Iterator[Transaction]:
        """`walk` checks the file's structure even if nothing seems to have touched it."""
        if not self.folder.exists():
            yield Transaction(self.folder, None)
            return
        with self.folder.locked(exclusive=False):
            if not self._check(walk):
                yield Transaction(self.folder, None)
                return
            with self._open(self.folder.data, write=False) as env, env.begin(buffers=True) as txn:
                yield Transaction(self.folder, txn)

    @contextmanager
    def write(self) -> Iterator[Transaction]:
        self.folder.require_writable()
        self.folder.create()
        with self.folder.locked(exclusive=True):
            if not self._check(walk=False):
                with self.replacement():
                    pass
            with (
                self._open(self.folder.data, write=True) as env,
                env.begin(write=True, buffers=True) as txn,
            ):
                transaction = Transaction(self.folder, txn)
                yield transaction
                self._before_commit(transaction.changed)
            with suppress(OSError):  # the commit stands; `gc` and repair restore what is lost here
                transaction.write_spares()
                self._write_stamp()

    @contextmanager
    def replacement(self) -> Iterator[Transaction]:
        """Fill a new file, which then takes the old one's place. Needs the exclusive lock."""
        draft = self.folder.draft(self.folder.data)
        try:
            with self._open(draft, write=True) as env, env.begin(write=True) as txn:
                yield Transaction(self.folder, txn)
            self._swap(draft)
        finally:
            draft.unlink(missing_ok=True)

    @contextmanager
    def salvage(self) -> Iterator[Transaction]:
        """The file whatever its stamp says, or nothing if LMDB could crash on it. Needs a lock."""
        if not self.folder.data.exists() or self._find_fault(header=None):
            yield Transaction(self.folder, None)
            return
        with self._open(self.folder.data, write=False) as env, env.begin() as txn:
            yield Transaction(self.folder, txn)

    def compact(self) -> None:
        """Give free pages back to the file system."""
        with self.folder.locked(exclusive=True):
            if not self._check(walk=True):
                return
            draft = self.folder.draft(self.folder.data)
            try:
                draft.touch(mode=0o600)
                with self._open(self.folder.data, write=False) as env, draft.open("wb") as file:
                    env.copyfd(file.fileno(), compact=True)
                self._swap(draft)
            finally:
                draft.unlink(missing_ok=True)

    def file_bytes(self) -> int:
        return self.folder.data.stat().st_size if self.folder.data.exists() else 0

    def _before_commit(self, changed: bool) -> None:
        """So that a kill can neither hide the change from servers nor make it look like damage."""
        if changed:
            self.folder.announce_change()
        self.folder.remove(self._stamp)

    def _swap(self, draft: Path) -> None:
        self._before_commit(changed=True)
        self.folder.install(draft, self.folder.data, durable=True)
        self._write_stamp()

    def _identity(self) -> Identity:
        status = self.folder.data.stat()
        return [status.st_ino, status.st_size, status.st_ctime_ns]

    def _header(self) -> int:
        with self.folder.data.open("rb") as file:
            return xxh3_64_intdigest(file.read(_HEADER_BYTES))

    def _write_stamp(self) -> None:
        identity = self._identity()
        self._verdict = (identity, None)
        self.folder.write(self._stamp, json.dumps([*identity, self._header()]).encode())

    def _read_stamp(self) -> tuple[Identity, int | None]:
        try:
            *identity, header = map(int, json.loads(self._stamp.read_bytes()))
        except (OSError, ValueError, TypeError, OverflowError):
            return [], None
        return identity, header

    def _check(self, walk: bool) -> bool:
        """Whether there is a file. Raises if LMDB could crash on it or has lost commits."""
        if not self.folder.data.exists():
            if any(self.folder.path.glob("spare/[0-9a-f]*")):
                raise self.folder.damaged("data.mdb is missing")
            return False
        identity = self._identity()
        if walk or self._verdict is None or self._verdict[0] != identity:
            stamped, header = self._read_stamp()
            first_look = self._verdict is None and identity[1] <= ALWAYS_WALK_BYTES
            trusted = stamped == identity and not (walk or first_look)
            self._verdict = (identity, None if trusted else self._find_fault(header))
        if fault := self._verdict[1]:
            raise self.folder.damaged(f"data.mdb: {fault}")
        return True

    def _find_fault(self, header: int | None) -> str | None:
        # A damaged header can point LMDB at an earlier commit, which then looks perfectly sound.
        if header not in (None, self._header()):
            return "its header is not that of the last commit"
        try:
            if faults := lmdb_verify.verify(str(self.folder.data), subdir=False):
                return str(faults[0])
        # The walker trusts the header's numbers, so a damaged header can derail it.
        except (lmdb_verify.VerifyError, struct.error, ValueError, OverflowError) as error:
            return str(error)
        except (MemoryError, IndexError, RecursionError):
            return "its header or tree is malformed"
        return None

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
