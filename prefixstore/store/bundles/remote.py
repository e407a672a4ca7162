"""A folder or an object store, as a place for bundles."""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import SplitResult, unquote, urlsplit

import obstore
from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError
from obstore.store import LocalStore

from prefixstore.common.buckets import open_bucket
from prefixstore.common.errors import DamageError, PrefixStoreError, UsageError
from prefixstore.common.progress import SILENT, Progress
from prefixstore.store.bundles import bundle

T = TypeVar("T")
R = TypeVar("R")

PARALLEL = 16
SCHEMES = ("s3", "gs", "az", "abfs", "abfss")
# Waits of 1 to 10 seconds, with jitter, so that an outage of some seconds is ridden out.
RETRY: Any = {
    "max_retries": 7,
    "retry_timeout": timedelta(seconds=60),
    "backoff": {
        "init_backoff": timedelta(seconds=1),
        "max_backoff": timedelta(seconds=10),
        "base": 3,
    },
}


def url_parts(url: str) -> SplitResult | None:
    """None for a plain path."""
    parts = urlsplit(url) if re.match(r"\w+://[^\[\]]*\Z", url) else None
    if "://" in url and (parts is None or parts.scheme not in (*SCHEMES, "file")):
        raise UsageError("That URL is not a folder, nor does it start with s3://, gs:// or az://.")
    return parts


class Remote:
    def __init__(self, url: str, create: bool = False, patient: bool = True) -> None:
        """Credentials and endpoints come from the provider's usual environment variables."""
        self.url, parts = url, url_parts(url)
        self._store: Any
        self._folder: Path | None = None
        with self._explained():
            if parts is not None and parts.scheme != "file":
                retries = RETRY if patient else RETRY | {"max_retries": 1}
                self._store = open_bucket(url, retries)
                return
            folder = Path(unquote(parts.path) if parts else url).expanduser()
            if create:
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            elif not folder.is_dir():
                raise self._empty()
            self._store, self._folder = LocalStore(folder), folder

    def listing(self, first: int) -> dict[int, object]:
        """What tells apart each version from `first` on. One request for up to 1,000."""
        offset = bundle.version_name(first - 1) if first else None
        with self._explained():
            pages = obstore.list(self._store, "versions", offset=offset)
            return {
                int(match[1]): (each["size"], each["e_tag"])
                for page in pages
                for each in page
                if (match := re.fullmatch(r"versions/([0-9]{8})", each["path"]))
            }

    def versions(self, progress: Progress = SILENT) -> list[int]:
        """In order. Unreadable objects after a gap in the numbers are strays, not damage."""
        numbers = sorted(self.listing(0))
        while numbers and not self._ends_in_version(numbers):
            stray = bundle.version_name(numbers.pop())
            progress.note(f"Ignoring {stray} at {self.url}, which no push made. Delete it.")
        return numbers

    def _ends_in_version(self, numbers: list[int]) -> bool:
        """Whether the last unbroken run of numbers starts at 1, or has a readable end."""
        first = len(numbers) - 1
        while first and numbers[first - 1] == numbers[first] - 1:
            first -= 1
        for number in {numbers[first], numbers[-1]} if numbers[first] != 1 else ():
            with suppress(DamageError):
                return bool(self.version(number))
        return numbers[first] == 1

    def existing_versions(self, progress: Progress = SILENT) -> list[int]:
        if not (numbers := self.versions(progress)):
            raise self._empty()
        return numbers

    def choose(self, number: int | None, progress: Progress = SILENT) -> int:
        numbers = self.existing_versions(progress)
        if number is not None and number not in numbers:
            raise PrefixStoreError(
                f"{self.url} has no version {number}. Choose from {numbers[0]} to {numbers[-1]}."
            )
        return numbers[-1] if number is None else number

    def version(self, number: int) -> bundle.Version:
        data = self.get(bundle.version_name(number), bundle.MAX_RECORD_BYTES)
        return bundle.decode_version(number, data)

    def size(self, name: str) -> int | None:
        with self._explained():
            try:
                return int(obstore.head(self._store, name)["size"])
            except FileNotFoundError:
                return None

    def get(self, name: str, limit: int) -> memoryview:
        with self._explained():
            try:
                response = obstore.get(self._store, name)
            except FileNotFoundError:
                raise DamageError(f"{name} is missing.") from None
            if response.meta["size"] > limit:
                raise DamageError(f"{name} is larger than it may be.")
            return memoryview(response.bytes())

    def put(self, name: str, data: bytes) -> None:
        with self._explained():
            obstore.put(self._store, name, data, use_multipart=False)

    def create(self, name: str, data: bytes) -> bool:
        """Write an object only if no one has yet."""
        with self._explained():
            try:
                obstore.put(self._store, name, data, mode="create")
            except (AlreadyExistsError, PreconditionError):
                return False
            except BaseError:
                if self._folder is None:
                    raise
                return _create_without_link(self._folder / name, data)
        return True

    def _empty(self) -> PrefixStoreError:
        return PrefixStoreError(
            f"Nothing has been pushed to {self.url}. Check the URL, or push first."
        )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (BaseError, OSError, ValueError) as error:
            cause = str(error).partition("\n")[0][:400]
            raise PrefixStoreError(
                f"Cannot use {self.url}: {cause}. Check the URL, endpoint and credentials, then "
                "run the command again; it resumes."
            ) from None


def _create_without_link(path: Path, data: bytes) -> bool:
    """For SMB and object-store mounts, which lack the hard links that make a file appear whole.

    A reader that catches it half written finds its checksum wrong, and takes nothing from it.
    """
    path.parent.mkdir(exist_ok=True)
    try:
        file = path.open("xb")
    except FileExistsError:
        return False
    try:
        with file:
            file.write(data)
    except BaseException:
        path.unlink(missing_ok=True)
        raise
    return True


def in_parallel(work: Callable[[T], R], items: Iterable[T], ahead: int = PARALLEL) -> Iterator[R]:
    """Results in order, with few enough under way that memory stays bounded."""
    pool = ThreadPoolExecutor(PARALLEL)
    running: deque[Future[R]] = deque()
    try:
        for item in items:
            running.append(pool.submit(work, item))
            if len(running) >= ahead:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
