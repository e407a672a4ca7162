"""The files in which shards travel from an engine's workers to a builder, who alone commits."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from xxhash import xxh3_128

from prefixstore.common.errors import PrefixStoreError
from prefixstore.protocol import scratch
from prefixstore.store.folder import RUN, Folder
from prefixstore.store.records import CHUNK_BYTES, Buffer, Shard

_PREFIX = "build-"


class Spool:
    """One builder's folder. It holds a file for each ticket's salt and each rank."""

    def __init__(self, folder: Folder, name: str) -> None:
        self._folder, self.name = folder, name
        self._path = folder.path / RUN / name

    def is_here(self) -> bool:
        """For a worker on another machine, it is not."""
        return self._path.is_dir()

    def write(self, salt: str, rank: int, shard: Buffer) -> bytes:
        """Returns its checksum."""
        path = self._file(salt, rank)
        with self._folder.explained():
            try:
                with path.open("wb") as file:
                    self._folder.adopt(path)
                    file.write(shard)
            except OSError:
                path.unlink(missing_ok=True)
                raise
        return xxh3_128(shard).digest()

    def shards(self, salt: str, checksums: Sequence[bytes]) -> tuple[Shard, ...]:
        found = []
        for rank, checksum in enumerate(checksums):
            whole = xxh3_128()
            found.append(Shard.of(_hashing(self.chunks(salt, rank), whole)))
            if whole.digest() != checksum:
                raise PrefixStoreError(
                    f"A state was damaged on its way through {self._path}. Try again."
                )
        return tuple(found)

    def chunks(self, salt: str, rank: int) -> Iterator[bytes]:
        with self._folder.explained(), self._file(salt, rank).open("rb") as file:
            while chunk := file.read(CHUNK_BYTES):
                yield chunk

    def _file(self, salt: str, rank: int) -> Path:
        return self._path / f"{salt}.{rank}"


@contextmanager
def open_spool(folder: Folder) -> Iterator[Spool]:
    with ExitStack() as stack:
        with folder.explained():
            path = stack.enter_context(scratch.scratch_folder(folder.subfolder(RUN), _PREFIX))
            folder.adopt(path)
        yield Spool(folder, path.name)


def clear_abandoned(folder: Folder) -> None:
    scratch.clear_abandoned(folder.path / RUN, _PREFIX)


def _hashing(pieces: Iterable[Buffer], checksum: xxh3_128) -> Iterator[Buffer]:
    for piece in pieces:
        checksum.update(piece)
        yield piece
