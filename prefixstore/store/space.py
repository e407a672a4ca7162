"""Disk space: what the file takes, how much of it may be garbage, and getting out of a full disk.

Even a deletion writes new pages, so a store keeps a reserve that `remove` and `gc` can spend.
"""

import ctypes
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from blake3 import blake3
from lmdb import verify as lmdb_verify

from prefixstore.store.folder import Folder

_RESERVE_STEP = 512 * 1024
_MAX_RESERVE = 16 * 2**20
_PUNCH_HOLE_AND_KEEP_SIZE = 3


def file_bytes(folder: Folder) -> int:
    """What data.mdb takes of the disk, which is less than its length if it has holes."""
    with suppress(FileNotFoundError):
        status = folder.data.stat()
        return min(status.st_size, status.st_blocks * 512)
    return 0


def has_room(folder: Folder, size: int) -> bool:
    """Asked before a large copy, so as not to fill a disk that others write to."""
    return shutil.disk_usage(folder.path).free > size


def garbage_bytes(folder: Folder) -> int:
    """An estimate that costs no scan. It only decides when a collection is due."""
    with suppress(OSError, ValueError):
        return int((folder.path / "garbage").read_bytes())
    return 0


def add_garbage(folder: Folder, size: int) -> None:
    if size:
        folder.write(folder.path / "garbage", b"%d" % (garbage_bytes(folder) + size))


def clear_garbage(folder: Folder) -> None:
    (folder.path / "garbage").unlink(missing_ok=True)


def keep_reserve(folder: Folder) -> None:
    """Grow the reserve to an eighth of the file, or as far as the disk allows."""
    wanted = min(_MAX_RESERVE, (1 + file_bytes(folder) // 8 // _RESERVE_STEP) * _RESERVE_STEP)
    with suppress(OSError), (folder.path / "reserve").open("ab", buffering=0) as file:
        if (held := file.tell()) < wanted:
            folder.adopt(folder.path / "reserve")
            file.write(blake3(b"%d" % held).digest(wanted - held))  # bytes that do not compress


def spend_reserve(folder: Folder) -> bool:
    """Whether there was one."""
    with suppress(FileNotFoundError):
        (folder.path / "reserve").unlink()
        return True
    return False


def free_ranges(data: Path) -> list[range]:
    """The bytes of a sound file's free pages. Only py-lmdb's tree walker can list those."""
    with data.open("rb") as file:
        walker = lmdb_verify._Verifier(file, data.stat().st_size)
        runs = () if walker.verify() else re.finditer(b"\1+", walker.free)
        return [range(run.start() * walker.psize, run.end() * walker.psize) for run in runs]


def punch(data: Path, holes: list[range]) -> None:
    fallocate = ctypes.CDLL(None, use_errno=True).fallocate
    fallocate.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)
    with data.open("r+b") as file:
        for hole in holes:
            if fallocate(file.fileno(), _PUNCH_HOLE_AND_KEEP_SIZE, hole.start, len(hole)):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
