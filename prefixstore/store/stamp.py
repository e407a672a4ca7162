"""Whether data.mdb is safe to map. A broken tree can crash LMDB, so it is walked before use,
unless the stamp shows that only prefixstore has touched the file."""

import json
import struct
from contextlib import suppress
from typing import NamedTuple

from lmdb import verify as lmdb_verify
from xxhash import xxh3_64_intdigest

from prefixstore.store.folder import SPARES, Folder
from prefixstore.store.locks import Locks

# Walking costs time in proportion to the file. One this small is walked at first use regardless.
ALWAYS_WALK_BYTES = 16 * 2**20
_HEADER_BYTES = 8192


class FileIdentity(NamedTuple):
    inode: int
    size: int
    changed_ns: int


class _Stamped(NamedTuple):
    identity: FileIdentity
    header: int


class _Verdict(NamedTuple):
    identity: FileIdentity
    fault: str


class Stamp:
    def __init__(self, folder: Folder, locks: Locks) -> None:
        self._folder, self._locks = folder, locks
        self._path = folder.path / "stamp"
        self._verdict: _Verdict | None = None
        self.outside_changes = 0
        """How often the file was found changed by something that left no stamp."""

    def check(self, walk: bool = False) -> bool:
        """Whether there is a file. Raises if LMDB could crash on it or has lost commits."""
        if not self._folder.data.exists():
            if any(self._folder.path.glob(f"{SPARES}/[0-9a-f]*")):
                raise self._folder.damaged("data.mdb is missing")
            return False
        identity = self.identity()
        if walk or self._verdict is None or self._verdict.identity != identity:
            stamped = self._read()
            vouched = stamped is not None and self._vouches(stamped, identity)
            self.outside_changes += not vouched
            first_look = self._verdict is None and identity.size <= ALWAYS_WALK_BYTES
            if vouched and not (walk or first_look):
                fault = ""
            elif stamped is not None and stamped.header != self.header():
                # A damaged header can point LMDB at an earlier commit, which then looks sound.
                fault = "its header is not that of the last commit"
            else:
                fault = self.walk()
            self._verdict = _Verdict(identity, fault)
        if self._verdict.fault:
            raise self._folder.damaged(f"data.mdb: {self._verdict.fault}")
        return True

    def walk(self) -> str:
        """The first fault in the tree, or nothing."""
        try:
            return str(next(iter(lmdb_verify.verify(str(self._folder.data), subdir=False)), ""))
        # The walker trusts the header's numbers, so a damaged header can derail it.
        except (lmdb_verify.VerifyError, struct.error, ValueError, OverflowError) as error:
            return str(error) or type(error).__name__
        except (MemoryError, IndexError, RecursionError):
            return "its header or tree is malformed"

    def identity(self) -> FileIdentity:
        status = self._folder.data.stat()
        return FileIdentity(status.st_ino, status.st_size, status.st_ctime_ns)

    def header(self) -> int:
        with self._folder.data.open("rb") as file:
            return xxh3_64_intdigest(file.read(_HEADER_BYTES))

    def remove(self) -> None:
        """Before a commit, so that a kill just after it does not look like damage."""
        self._folder.remove(self._path)

    def renew(self) -> None:
        """Vouch for the file as it is. If that fails, the next reader walks the tree."""
        stamped = _Stamped(self.identity(), self.header())
        self._verdict = _Verdict(stamped.identity, "")
        if stamped != self._read():
            with suppress(OSError):
                text = json.dumps([*stamped.identity, stamped.header])
                self._folder.write(self._path, text.encode())

    def _vouches(self, stamped: _Stamped, now: FileIdentity) -> bool:
        # A very large transaction writes some of its new pages before it commits.
        grown = now.inode == stamped.identity.inode and now.size >= stamped.identity.size
        return stamped.identity == now or (
            grown and stamped.header == self.header() and self._locks.other_writer_is_active()
        )

    def _read(self) -> _Stamped | None:
        try:
            inode, size, changed_ns, header = map(int, json.loads(self._path.read_bytes()))
        except (OSError, ValueError, TypeError, OverflowError):
            return None
        return _Stamped(FileIdentity(inode, size, changed_ns), header)
