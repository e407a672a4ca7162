"""A folder or an object store, as a place for bundles."""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

import obstore
from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError
from obstore.store import LocalStore, from_url

from prefixstore.bundles import bundle
from prefixstore.errors import DamageError, PrefixStoreError, UsageError

T = TypeVar("T")
R = TypeVar("R")

PARALLEL = 16
SCHEMES = ("s3", "gs", "az", "abfs", "abfss")
_RETRY: Any = {"max_retries": 6, "retry_timeout": timedelta(seconds=60)}


class Remote:
    def __init__(self, url: str, create: bool = False) -> None:
        """Credentials and endpoints come from the provider's usual environment variables."""
        self.url = url
        parts = urlsplit(url) if re.match(r"\w+://[^\[\]]*\Z", url) else None
        if "://" in url and (parts is None or parts.scheme not in (*SCHEMES, "file")):
            raise UsageError(
                "That URL is not a folder, nor does it start with s3://, gs:// or az://."
            )
        self._store: Any
        with self._explained():
            if parts is not None and parts.scheme != "file":
                self._store = from_url(url, retry_config=_RETRY)
                return
            folder = Path(unquote(parts.path) if parts else url).expanduser()
            if create:
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            elif not folder.is_dir():
                raise self._empty()
            self._store = LocalStore(folder)

    def versions(self) -> list[int]:
        with self._explained():
            names = [
                each["path"] for page in obstore.list(self._store, "versions") for each in page
            ]
        return sorted(
            int(m[1]) for name in names if (m := re.fullmatch(r"versions/([0-9]{8})", name))
        )

    def choose(self, number: int | None) -> int:
        numbers = self.versions()
        if not numbers:
            raise self._empty()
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

    def get(self, name: str, limit: int) -> bytes:
        with self._explained():
            try:
                response = obstore.get(self._store, name)
            except FileNotFoundError:
                raise DamageError(f"{name} is missing.") from None
            if response.meta["size"] > limit:
                raise DamageError(f"{name} is larger than it may be.")
            return bytes(response.bytes())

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


def in_parallel(work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Results in order, with few enough under way that memory stays bounded."""
    pool = ThreadPoolExecutor(PARALLEL)
    running: deque[Future[R]] = deque()
    try:
        for item in items:
            running.append(pool.submit(work, item))
            if len(running) >= PARALLEL:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
