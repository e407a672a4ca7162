"""Typed reads and writes inside one LMDB transaction."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

from prefixstore.common.errors import DamageError, PrefixStoreError
from prefixstore.prompts.prompt import Prompt
from prefixstore.store import records
from prefixstore.store.changes import Change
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
    Built,
    ChunkRef,
    Fingerprint,
    Settings,
    State,
    key,
)

T = TypeVar("T")
_MAX_KEY_BYTES = 511
_AFTER_CHUNKS = b"x0"
_PAGE_RECORDS = 1024


class Transaction:
    """Records that can be rebuilt read as absent when damaged. Prompts and settings raise."""

    def __init__(self, folder: Folder, txn: Any) -> None:
        self.folder = folder
        self._txn = txn
        self.dirty = False
        self.change: Change | None = None
        """What servers must hear of, if anything."""
        self.spares: dict[bytes, bytes | None] = {}
        self.garbage_bytes = 0
        """At most this much has lost its last use."""

    def settings(self) -> Settings:
        return self._precious(SETTINGS_KEY, Settings) or Settings()

    def prompt(self, name: str) -> Prompt | None:
        return self._precious(key(PROMPTS, name), Prompt)

    def intact_prompt(self, name: str) -> Prompt | None:
        return self.get(key(PROMPTS, name), Prompt)

    def prompts(self, names: Iterable[str]) -> list[Prompt]:
        return [prompt for name in names if (prompt := self.prompt(name))]

    def names(self, after: str = "", limit: int | None = None) -> list[str]:
        keys = self.keys(PROMPTS, key(PROMPTS, after) + b"\0", limit)
        return [_name(each) for each in keys]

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

    def is_whole(self, state_id: str) -> bool:
        """Whether the state and all its chunks are listed. Reads none of their bytes."""
        state = self.state(state_id)
        return state is not None and all(self.has_chunk(ref.digest) for ref in state.refs())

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

    def keys(self, prefix: bytes, start: bytes = b"", limit: int | None = None) -> list[bytes]:
        """The keys that start with `prefix`. An empty one gives all but those of chunks' bytes."""
        found: list[bytes] = []
        if self._txn is not None and (cursor := self._txn.cursor()).set_range(start or prefix):
            for each in map(bytes, islice(cursor.iternext(values=False), limit)):
                if not each.startswith(prefix) or (not prefix and each >= CHUNK_DATA):
                    break
                found.append(each)
        return found

    def page(self, prefix: bytes, after: bytes, kind: type[T]) -> dict[bytes, T | None]:
        """The next few records of a kind, in order of key. A damaged one is None."""
        found: dict[bytes, T | None] = {}
        if self._txn is not None and (cursor := self._txn.cursor()).set_range(after + b"\0"):
            for view, data in islice(cursor, _PAGE_RECORDS):
                if not (each := bytes(view)).startswith(prefix):
                    break
                try:
                    found[each] = records.unseal(each, data, kind)
                except DamageError:
                    found[each] = None
        return found

    def keys_after_chunks(self) -> list[bytes]:
        """No kind of record that this release knows sorts there."""
        found: list[bytes] = []
        if self._txn is not None and (cursor := self._txn.cursor()).set_range(_AFTER_CHUNKS):
            found += map(bytes, cursor.iternext(values=False))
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
        self._put(SETTINGS_KEY, settings.without_secrets())

    def put_prompt(self, prompt: Prompt) -> None:
        """Bindings made from another text of this prompt go, on every engine."""
        self._put(key(PROMPTS, prompt.name), prompt)
        for binding in self.bindings(prompt.name):
            if binding.source != prompt.source:
                self.delete(binding.key)

    def put_built(self, built: Built) -> None:
        """Bind a prompt to its states, whose chunks must be there already."""
        binding = built.binding
        for state in built.states:
            old = self.state(state.id)
            if old != state:
                self._put(key(STATES, state.id), state)
                self._changed().states.add(state.id)
                self._changed().names.add(binding.name)
                self.garbage_bytes += old.size if old else 0
        if not all(map(self.is_whole, binding.states)):
            raise PrefixStoreError(
                f"Another command removed a state of {binding.name!r} meanwhile. Run this again."
            )
        for other in self.bindings(binding.name):
            expired = other.dated and other.fingerprint == binding.fingerprint
            if other != binding and (expired or other.key == binding.key):
                self.delete(other.key)
        self._put(key(FINGERPRINTS, built.fingerprint.id), built.fingerprint)
        self._put(binding.key, binding)

    def put_chunk(self, ref: ChunkRef, data: Buffer) -> None:
        if self.chunk(ref) is None:
            if self.has_chunk(ref.digest):
                self._changed()  # a repair: servers should try its states again
            self._txn.put(key(CHUNKS, ref.digest), b"")
            self._txn.put(key(CHUNK_DATA, ref.digest), data)
            self.dirty = True

    def put_raw(self, record_key: bytes, sealed: bytes) -> None:
        old = self.raw(record_key)
        if old is None or bytes(old) != sealed:
            self._txn.put(record_key, sealed)
            self._note(record_key, sealed)

    def delete(self, record_key: bytes) -> None:
        if record_key.startswith(CHUNKS):
            self.dirty |= self._txn.delete(CHUNK_DATA + record_key[len(CHUNKS) :])
        elif record_key.startswith(BINDINGS) and (binding := self.get(record_key, Binding)):
            self.garbage_bytes += sum(s.size for each in binding.states if (s := self.state(each)))
        if self._txn.delete(record_key):
            self._note(record_key, None)

    def delete_prompt(self, name: str) -> None:
        for each in (key(PROMPTS, name), *self.keys(records.bindings_key(name))):
            self.delete(each)

    def _changed(self) -> Change:
        self.change = self.change or Change()
        return self.change

    def _put(self, record_key: bytes, record: object) -> None:
        self.put_raw(record_key, records.seal(record_key, record))

    def _note(self, record_key: bytes, sealed: bytes | None) -> None:
        self.dirty = True
        if record_key.startswith((PROMPTS, BINDINGS)):
            self._changed().names.add(_name(record_key))
        if record_key == SETTINGS_KEY or record_key.startswith(PROMPTS):
            self.spares[record_key] = sealed

    def _intact(self, prefix: bytes, kind: type[T]) -> Iterator[T]:
        return (record for k in self.keys(prefix) if (record := self.get(k, kind)) is not None)

    def _precious(self, record_key: bytes, kind: type[T]) -> T | None:
        record = self.get(record_key, kind)
        if record is None and self.raw(record_key) is not None:
            raise self.folder.damaged(f"the record {record_key[:80]!r} is unreadable")
        return record


def _name(record_key: bytes) -> str:
    """The prompt that a prompt's or a binding's key is about."""
    return record_key[len(PROMPTS) :].partition(b"\0")[0].decode(errors="replace")
