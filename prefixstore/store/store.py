"""A store's everyday operations. None of those on given prompts depends on the store's size."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TypeVar

from prefixstore.common.errors import DamageError, DiskFullError, PrefixStoreError, SupersededError
from prefixstore.common.progress import SILENT, Progress
from prefixstore.prompts.prompt import Prompt, normal_name
from prefixstore.store import space
from prefixstore.store.database import BATCH_RECORDS, Database
from prefixstore.store.folder import Folder
from prefixstore.store.garbage import collect_if_due
from prefixstore.store.records import (
    CHUNK_BYTES,
    STATES,
    Buffer,
    ChunkRef,
    Settings,
    Shard,
    key,
    revised_state,
)
from prefixstore.store.transaction import Transaction

# Chunks in one transaction. That bounds memory, others' waits, and what an interruption loses.
BATCH_CHUNKS = 32

T = TypeVar("T")
Chunks = Iterable[tuple[ChunkRef, Buffer]]


class Store(Database):
    def __init__(
        self, path: Path, progress: Progress = SILENT, max_wait: float | None = None
    ) -> None:
        super().__init__(Folder(path), progress, max_wait)
        self.progress = progress
        self.path = path

    def settings(self) -> Settings:
        with self.read() as txn:
            return txn.settings()

    def names(self) -> list[str]:
        names: list[str] = []
        while True:
            with self.read() as txn:
                more = txn.names(names[-1] if names else "", 8 * BATCH_RECORDS)
            if not more or (names and more[-1] <= names[-1]):  # a damaged key may not decode
                return names
            names += more

    def prompts(self) -> Iterator[Prompt]:
        for batch in self.in_batches(self.names(), Transaction.prompts):
            yield from batch

    def scan(self, prefix: bytes, kind: type[T]) -> Iterator[tuple[bytes, T]]:
        """Every intact record of a kind, with its key. No lock is held for long."""
        after = prefix
        while True:
            with self.read() as txn:
                page = txn.page(prefix, after, kind)
            if not page:
                return
            yield from ((each, record) for each, record in page.items() if record is not None)
            after = next(reversed(page))

    @contextmanager
    def filling(self) -> Iterator[Callable[[Chunks], None]]:
        """Yields a function that adds chunks. Commit the records that use them before leaving."""
        self.folder.require_writable()
        self.folder.create()
        with self.locks.filling():
            yield self._put_chunks

    def remove(self, names: Iterable[str]) -> None:
        """Remove all of these prompts, or none. Running servers have let go of them on return."""
        self.folder.require()
        names = list(names)
        try:
            self._remove(names)
        except DiskFullError:
            space.spend_reserve(self.folder)
            try:
                self._remove(names)
            except DiskFullError as error:
                space.keep_reserve(self.folder)
                raise DiskFullError(f"{error} Fewer prompts at a time need less.") from None
        self.await_servers()
        collect_if_due(self, quickly=True)

    def read_shard(
        self, revision: str, rank: int, size: int, sink: Callable[[int, Buffer], None]
    ) -> None:
        """Hand each verified chunk, with its offset, to `sink`, which must copy it."""
        for start in range(0, size, BATCH_CHUNKS * CHUNK_BYTES):
            with self.read() as txn:
                shard = _shard(txn, revision, rank, size)
                for ref in shard.refs(start // CHUNK_BYTES, BATCH_CHUNKS):
                    if (data := txn.chunk(ref)) is None:
                        raise DamageError(
                            f"chunk {ref.digest[:12]} is missing or fails its checksum"
                        )
                    sink(ref.offset, data)

    def damaged_chunks(self, state_id: str) -> list[ChunkRef]:
        """Reads every byte of a state."""
        with self.read() as txn:
            state = txn.state(state_id)
        refs, damaged = iter(state.refs() if state else ()), []
        while batch := list(islice(refs, BATCH_CHUNKS)):
            with self.read() as txn:
                damaged += [ref for ref in batch if txn.chunk(ref, deep=True) is None]
        return damaged

    def _put_chunks(self, chunks: Chunks) -> None:
        chunks = iter(chunks)
        while batch := list(islice(chunks, BATCH_CHUNKS)):
            space.keep_reserve(self.folder)
            with self.write() as txn:
                while batch:
                    txn.put_chunk(*batch.pop())

    def _remove(self, names: Sequence[str]) -> None:
        with self.write() as txn:
            for name in {require_prompt(txn, name).name for name in names}:
                txn.delete_prompt(name)


def _shard(txn: Transaction, revision: str, rank: int, size: int) -> Shard:
    state = txn.state(revised_state(revision))
    if state is None and txn.raw(key(STATES, revised_state(revision))) is not None:
        raise DamageError("its record is damaged")
    if state is None or state.revision != revision:
        raise SupersededError("it was removed or replaced")
    if rank >= len(state.shards) or state.shards[rank].size != size:
        raise DamageError("it has another size than this engine's")
    return state.shards[rank]


def require_prompt(txn: Transaction, name: str) -> Prompt:
    prompt = txn.prompt(normal_name(name))
    if prompt is None:
        raise PrefixStoreError(
            f"There is no prompt called {name!r}. To see the names, run: "
            f"{txn.folder.command('list')}"
        )
    return prompt
