"""A store's folder: recognising it, creating it, and writing small files in it."""

import errno
import os
import re
import secrets
import shlex
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from prefixstore.common.display import format_size
from prefixstore.common.errors import DamageError, DiskFullError, PrefixStoreError
from prefixstore.store.records import FORMAT

DRAFT_PREFIX = ".draft-"
SPARES, CHANGES, RUN = "spare", "changes", "run"
GENERATION_BYTES = 16


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.marker = path / "FORMAT"
        self.data = path / "data.mdb"
        self.generation = path / "generation"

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
            if self.data.exists() and (self.path / SPARES).is_dir():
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

    def is_whole(self) -> bool:
        """False while the folder is being deleted, or is half restored."""
        return self.marker.exists() and (self.data.exists() or self.generation.exists())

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
            # Servers lock this file, so it must be there before the first commit.
            with suppress(FileExistsError), self.generation.open("xb") as file:
                file.write(secrets.token_bytes(GENERATION_BYTES))
                self.adopt(self.generation)

    def writable(self) -> bool:
        nearest = next(path for path in (self.path, *self.path.parents) if path.exists())
        return os.access(nearest, os.W_OK)

    def require_writable(self) -> None:
        self.exists()
        if not self.writable():
            raise self._read_only()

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
            self.adopt(path)
        return path

    def adopt(self, path: Path) -> None:
        """Give a new file or folder the store's permissions and owner."""
        mode = self.file_mode
        if path.is_dir():
            mode |= (mode & 0o444) >> 2 | self.path.stat().st_mode & stat.S_ISGID
        if os.geteuid() == 0:  # root tidying a user's store must not lock the user out
            with suppress(OSError):
                owner = self.marker.stat()
                os.chown(path, owner.st_uid, owner.st_gid)
        path.chmod(mode)

    @contextmanager
    def drafted(self, beside: Path, *parts: bytes) -> Iterator[Path]:
        """A private new file, which is removed unless it is installed."""
        draft = beside.with_name(DRAFT_PREFIX + secrets.token_hex(8))
        try:
            with open(draft, "xb", opener=lambda p, flags: os.open(p, flags, 0o600)) as file:
                file.writelines(parts)
            yield draft
        finally:
            draft.unlink(missing_ok=True)

    def write(self, path: Path, *parts: bytes, durable: bool = False) -> None:
        """Replace a file in one step."""
        with self.drafted(path, *parts) as draft:
            self.install(draft, path, durable)

    def install(self, draft: Path, path: Path, durable: bool) -> None:
        self.adopt(draft)
        if durable:
            sync(draft)
        draft.replace(path)
        if durable:
            sync(path.parent)

    def remove(self, path: Path) -> None:
        """Remove a file for good, even if the power fails next."""
        path.unlink(missing_ok=True)
        sync(path.parent)

    def damaged(self, what: str) -> DamageError:
        return DamageError(
            f"The store at {self.path} is damaged: {what.rstrip('.')}.",
            f"Run: {self.command('verify --deep --repair')}",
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
            return DiskFullError(
                f"The disk or quota that holds {self.path} is full ({format_size(free)} free). "
                "Nothing stored was lost. Free some space, as `prefixstore remove` and then "
                "`prefixstore gc` do, and try again."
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


def sync(path: Path) -> None:
    file = os.open(path, os.O_RDONLY)
    try:
        os.fsync(file)
    finally:
        os.close(file)
