"""Bundle entries held on disk during a transfer, so that memory does not grow with the store."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass

from prefixstore.store.bundles.bundle import BundleEntry, Item, decode_entry
from prefixstore.store.records import Buffer, ChunkRef

# Chunks that prompts share come close together, so a short memory of them catches most repeats.
_REMEMBERED_CHUNKS = 2**16


@dataclass(frozen=True)
class Transferred:
    version: int
    prompts: int
    chunks_copied: int
    chunks_skipped: int
    bytes_copied: int
    replaced: list[str]
    """Prompts that had another text at the destination."""


class Staging:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  (closed by `close`)
        self._lengths: list[int] = []
        self.items: list[Item] = []
        self.chunk_count = 0

    def add(self, item: Item, data: Buffer) -> None:
        entry = decode_entry(item, data)
        self.chunk_count += sum(1 for state in entry.states for _ in state.refs())
        self._file.write(data)
        self._lengths.append(len(data))
        self.items.append(item)

    def encoded(self) -> Iterator[tuple[Item, bytes]]:
        self._file.seek(0)
        for item, length in zip(self.items, self._lengths, strict=True):
            yield item, self._file.read(length)

    def entries(self) -> Iterator[BundleEntry]:
        return (decode_entry(*each) for each in self.encoded())

    def chunks(self) -> Iterator[tuple[ChunkRef, bool]]:
        """Every reference to a chunk, and whether it has come up before."""
        seen: set[ChunkRef] = set()
        for ref in (r for entry in self.entries() for state in entry.states for r in state.refs()):
            if len(seen) > _REMEMBERED_CHUNKS:
                seen.clear()
            ref = ChunkRef(ref.digest, ref.checksum, 0, ref.size)
            yield ref, ref in seen
            seen.add(ref)

    def close(self) -> None:
        self._file.close()
