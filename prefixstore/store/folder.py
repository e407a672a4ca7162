"""A store's folder: recognising it, creating it, locking it, and writing small files in it."""

import errno
import fcntl
import os
import re
import secrets
import shlex
import shutil
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from prefixstore.display import format_size
from prefixstore.errors import DamageError, PrefixStoreError
from prefixstore.store.records import FORMAT

DRAFT_PREFIX = ".draft-"

# LMDB allows a process one handle to a file, and a forked child must inherit none.
_in_use = threading.RLock()
os.register_at_fork(
    before=_in_use.acquire,
    after_in_parent=_in_use.release,
    after_in_child=_in_use._at_fork_reinit,  # type: ignore[attr-defined]
)


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.marker = path / "FORMAT"
        self.data = path / "data.mdb"
        self._generation = str(path / "generation")

    def exists(self) -> bool:
        """Whether there is a store here. Raises if there is something else."""
        with self.explained():
            try:
                with self.marker.open("rb") as file:
                    text = file.read(64)
            except NotADirectoryError:
                raise self._not_a_store("it is not a folder") from None
            except FileNotFoundError:
                if not self.path.exists() or not any(map(_is_content, self.path.iterdir())):
                    return False
                if self.marker.exists():  # another process has just created it
                    return self.exists()
                text = b""
        match = re.fullmatch(rb"prefixstore (\d{1,9})\r?\n?", text)
        if match is None:
            if self.data.exists() and (self.path / "spare").is_dir():
                marker = shlex.quote(str(self.marker))
                raise PrefixStoreError(
                    f"The FORMAT file of the store at {self.path} is damaged. If this release "
                    f"wrote the store, run: echo 'prefixstore {FORMAT}' > {marker}"
                )
            raise self._not_a_store("it holds other files")
        if int(match[1]) != FORMAT:
            raise PrefixStoreError(
                f"The store at {self.path} has format {int(match[1])}, and this release reads "
                f"format {FORMAT}. Upgrade prefixstore."
            )
        return True

    def require(self) -> None:
        if not self.exists():
            raise PrefixStoreError(
                f"There is no store at {self.path}. Create one with `prefixstore register`, or "
                "name another with --store."
            )

    def create(self) -> None:
        if self.exists():
            return
        with self.explained():
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            with suppress(PermissionError):  # a mounted volume may belong to someone else
                self.path.chmod(0o700)
            self.write(self.marker, b"prefixstore %d\n" % FORMAT, durable=True)

    def writable(self) -> bool:
        nearest = next(path for path in (self.path, *self.path.parents) if path.exists())
        return os.access(nearest, os.W_OK)

    def require_writable(self) -> None:
        self.exists()
        if not self.writable():
            raise self._read_only()

    @contextmanager
    def locked(self, exclusive: bool) -> Iterator[None]:
        with _in_use, self.explained():
            held = os.open(self.path, os.O_RDONLY)
            try:
                with self.marker.open("rb") as gate:
                    fcntl.flock(gate, fcntl.LOCK_EX)
                    fcntl.flock(held, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
                yield
            finally:
                os.close(held)

    @property
    def file_mode(self) -> int:
        try:
            return stat.S_IMODE(self.marker.stat().st_mode) & 0o666
        except FileNotFoundError:
            return 0o600

    def subfolder(self, name: str) -> Path:
        path = self.path / name
        with suppress(FileExistsError):
            path.mkdir(mode=0o700)
            mode = self.file_mode
            path.chmod(mode | (mode & 0o444) >> 2 | self.path.stat().st_mode & stat.S_ISGID)
        return path

    def draft(self, beside: Path) -> Path:
        return beside.with_name(DRAFT_PREFIX + secrets.token_hex(8))

    def write(self, path: Path, *parts: bytes, durable: bool = False) -> None:
        """Replace a file in one step."""
        draft = self.draft(path)
        try:
            with open(draft, "xb", opener=lambda p, flags: os.open(p, flags, 0o600)) as file:
                file.writelines(parts)
            self.install(draft, path, durable)
        finally:
            draft.unlink(missing_ok=True)

    def install(self, draft: Path, path: Path, durable: bool) -> None:
        draft.chmod(self.file_mode)
        if os.geteuid() == 0:  # root tidying a user's store must not lock the user out
            owner = (self.marker if self.marker.exists() else draft).stat()
            with suppress(OSError):
                os.chown(draft, owner.st_uid, owner.st_gid)
        if durable:
            _sync(draft)
        draft.replace(path)
        if durable:
            _sync(path.parent)

    def remove(self, path: Path) -> None:
        """Remove a file for good, even if the power fails next."""
        path.unlink(missing_ok=True)
        _sync(path.parent)

    def generation(self) -> bytes:
        """Changes whenever prompts or states do. Cheap enough to ask at every engine step."""
        try:
            file = os.open(self._generation, os.O_RDONLY)
            try:
                return os.read(file, 16)
            finally:
                os.close(file)
        except OSError:
            return b""

    def announce_change(self) -> None:
        self.write(Path(self._generation), secrets.token_bytes(16))

    def damaged(self, what: str) -> DamageError:
        return DamageError(
            f"The store at {self.path} is damaged: {what.rstrip('.')}. "
            f"Run: {self.command('verify --deep --repair')}"
        )

    def command(self, words: str) -> str:
        return f"prefixstore {words} --store {shlex.quote(str(self.path))}"

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Turn the system's errors into ones that name the cause."""
        try:
            yield
        except BrokenPipeError:
            raise
        except OSError as error:
            raise self.explain(error.errno, str(error)) from None

    def explain(self, code: int | None, detail: str) -> PrefixStoreError:
        if code == errno.EROFS:
            return self._read_only()
        if code in (errno.EACCES, errno.EPERM):
            return PrefixStoreError(
                f"This user may not use the store at {self.path} in that way ({detail}). "
                "Run as its owner, or have the owner share it."
            )
        if code == errno.ENOMEM:
            return PrefixStoreError(
                f"The store at {self.path} does not fit in this process's address space. "
                "Raise the limit that `ulimit -v` shows."
            )
        if code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            free = _free_space(self.path)
            return PrefixStoreError(
                f"The disk or quota that holds {self.path} is full ({format_size(free)} free). "
                "Nothing stored was lost. Free some space and try again."
            )
        return PrefixStoreError(
            f"Cannot use the store at {self.path}: {detail}. Check its disk, quota and file-size "
            f"limit, then run: {self.command('verify')}"
        )

    def _read_only(self) -> PrefixStoreError:
        return PrefixStoreError(
            f"The store at {self.path} is read-only for this user. Make it writable, or name "
            "another with --store."
        )

    def _not_a_store(self, why: str) -> PrefixStoreError:
        return PrefixStoreError(
            f"{self.path} is not a store: {why}. Name a store, or a new or empty folder, "
            "with --store."
        )


def _is_content(path: Path) -> bool:
    return path.name != "lost+found" and not path.name.startswith(DRAFT_PREFIX)


def _free_space(path: Path) -> int:
    for candidate in (path, *path.parents):
        with suppress(OSError):
            return shutil.disk_usage(candidate).free
    return 0


def _sync(path: Path) -> None:
    file = os.open(path, os.O_RDONLY)
    try:
        os.fsync(file)
    finally:
        os.close(file)
