"""Typed reads and writes inside one LMDB transaction."""

from collections.abc import Iterator
from typing import Any, TypeVar

from prefixstore.errors import DamageError
from prefixstore.prompts.prompt import Prompt
from prefixstore.store import records
from prefixstore.store.folder import Folder
from prefixstore.store.records import (
    BINDINGS,
    CHUNK_DATA,
    CHUNKS,
    FINGERPRINTS,
    PROMPTS,
    SETTINGS_KEY,
    STATES,
    Binding,
    Buffer,
    ChunkRef,
    Fingerprint,
    Settings,
    State,
    key,
)
from prefixstore.store.spares import write_spare

T = TypeVar("T")
_MAX_KEY_BYTES = 511


class Transaction:
    """Records that can be rebuilt read as absent when damaged. Prompts and settings raise."""

    def __init__(self, folder: Folder, txn: Any) -> None:
        self.folder = folder
        self.changed = False
        self._txn = txn
        self._spares: dict[bytes, bytes | None] = {}

    def settings(self) -> Settings:
        return self._precious(SETTINGS_KEY, Settings) or Settings()

    def prompt(self, name: str) -> Prompt | None:
        return self._precious(key(PROMPTS, name), Prompt)

    def prompts(self) -> list[Prompt]:
        return [p for k in self.keys(PROMPTS) if (p := self._precious(k, Prompt))]

    def intact_prompts(self) -> list[Prompt]:
        return list(self._intact(PROMPTS, Prompt))

    def bindings(self, name: str | None = None) -> list[Binding]:
        return list(self._intact(BINDINGS if name is None else records.bindings_key(name), Binding))

    def fingerprints(self) -> dict[str, Fingerprint]:
        return {each.id: each for each in self._intact(FINGERPRINTS, Fingerprint)}

    def state(self, state_id: str) -> State | None:
        return self.get(key(STATES, state_id), State)

    def has_chunk(self, digest: str) -> bool:
        return self.raw(key(CHUNKS, digest)) is not None

    def chunk(self, ref: ChunkRef, deep: bool = False) -> Buffer | None:
        """The chunk if it is there and intact. The buffer dies with the transaction."""
        data = self.raw(key(CHUNK_DATA, ref.digest)) if self.has_chunk(ref.digest) else None
        return data if data is not None and ref.matches(data, deep) else None

    def is_whole(self, state_id: str, deep: bool) -> bool:
        state = self.state(state_id)
        return state is not None and all(
            self.chunk(ref, deep) is not None if deep else self.has_chunk(ref.digest)
            for ref in state.refs()
        )

    def get(self, record_key: bytes, kind: type[T]) -> T | None:
        data = self.raw(record_key)
        try:
            return None if data is None else records.unseal(record_key, data, kind)
        except DamageError:
            return None

    def raw(self, record_key: bytes) -> Buffer | None:
        if self._txn is None or len(record_key) > _MAX_KEY_BYTES:
            return None
        data: Buffer | None = self._txn.get(record_key)
        return data

    def keys(self, prefix: bytes) -> list[bytes]:
        """The keys that start with `prefix`. An empty one gives all but those of chunks' bytes."""
        found: list[bytes] = []
        if self._txn is not None and (cursor := self._txn.cursor()).set_range(prefix):
            for each in map(bytes, cursor.iternext(values=False)):
                if not each.startswith(prefix) or (not prefix and each >= CHUNK_DATA):
                    break
                found.append(each)
        return found

    def key_count(self) -> int:
        return 0 if self._txn is None else int(self._txn.stat()["entries"])

    def live_bytes(self) -> int:
        """The size the file would have with no free pages."""
        if self._txn is None:
            return 0
        stat = self._txn.stat()
        pages = stat["branch_pages"] + stat["leaf_pages"] + stat["overflow_pages"]
        return int((2 + pages) * stat["psize"])

    def put_settings(self, settings: Settings) -> None:
        self._put(SETTINGS_KEY, settings)

    def put_prompt(self, prompt: Prompt) -> None:
        """Bindings made from another text of this prompt go, on every engine."""
        self._put(key(PROMPTS, prompt.name), prompt)
        for binding in self.bindings(prompt.name):
            if binding.source != prompt.source:
                self.delete(binding.key)

    def put_binding(self, binding: Binding, fingerprint: Fingerprint) -> None:
        for old in self.bindings(binding.name):
            if old.dated and old.fingerprint == binding.fingerprint and old.key != binding.key:
                self.delete(old.key)
        self._put(key(FINGERPRINTS, fingerprint.id), fingerprint)
        self._put(binding.key, binding)

    def put_state(self, state: State) -> None:
        self._put(key(STATES, state.id), state)

    def put_chunk(self, ref: ChunkRef, data: Buffer) -> None:
        if self.chunk(ref) is None:
            self.changed |= self.has_chunk(ref.digest)  # a repair: servers should try it again
            self._txn.put(key(CHUNKS, ref.digest), b"")
            self._txn.put(key(CHUNK_DATA, ref.digest), data)

    def put_raw(self, record_key: bytes, sealed: bytes) -> None:
        old = self.raw(record_key)
        if old is None or bytes(old) != sealed:
            self._txn.put(record_key, sealed)
            self._note(record_key, sealed)

    def delete(self, record_key: bytes) -> None:
        if record_key.startswith(CHUNKS):
            self._txn.delete(CHUNK_DATA + record_key[len(CHUNKS) :])
        if self._txn.delete(record_key):
            self._note(record_key, None)

    def delete_prompt(self, name: str) -> None:
        for each in (key(PROMPTS, name), *self.keys(records.bindings_key(name))):
            self.delete(each)

    def write_spares(self) -> None:
        for record_key, sealed in self._spares.items():
            write_spare(self.folder, record_key, sealed)

    def _put(self, record_key: bytes, record: object) -> None:
        self.put_raw(record_key, records.seal(record_key, record))

    def _note(self, record_key: bytes, sealed: bytes | None) -> None:
        self.changed = True
        if record_key == SETTINGS_KEY or record_key.startswith(PROMPTS):
            self._spares[record_key] = sealed

    def _intact(self, prefix: bytes, kind: type[T]) -> Iterator[T]:
        return (record for k in self.keys(prefix) if (record := self.get(k, kind)) is not None)

    def _precious(self, record_key: bytes, kind: type[T]) -> T | None:
        record = self.get(record_key, kind)
        if record is None and self.raw(record_key) is not None:
            raise self.folder.damaged(f"the record {record_key[:80]!r} is unreadable")
        return record
