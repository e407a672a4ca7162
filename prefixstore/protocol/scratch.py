"""Folders that last only as long as the process that made them, however it dies."""

import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from prefixstore.store.locks import Lock

ID_DIGITS = 16


@contextmanager
def scratch_folder(parent: Path, prefix: str) -> Iterator[Path]:
    """It is locked while in use, so it cannot itself be a store.

    Making one clears away those that a kill left behind.
    """
    clear_abandoned(parent, prefix)
    while True:
        path = parent / f"{prefix}{secrets.token_hex(ID_DIGITS // 2)}"
        path.mkdir(mode=0o700)
        try:
            lock = Lock(path)
        except FileNotFoundError:  # taken for abandoned in the moment before it was locked
            continue
        with lock:
            if lock.attempt(exclusive=False) and path.exists():
                try:
                    yield path
                finally:
                    shutil.rmtree(path, ignore_errors=True)
                return


def clear_abandoned(parent: Path, prefix: str) -> None:
    with suppress(OSError):
        for path in parent.glob(prefix + "[0-9a-f]" * ID_DIGITS):
            if path.is_dir() and not path.is_symlink():
                with suppress(OSError), Lock(path) as lock:
                    if lock.attempt(exclusive=True):
                        shutil.rmtree(path)
