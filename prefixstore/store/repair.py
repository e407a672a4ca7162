"""Finding damage, and repairing it. A record of an unknown kind is foreign, and is left alone."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from prefixstore.common.errors import DamageError
from prefixstore.prompts.prompt import Prompt
from prefixstore.store import records, space, spares
from prefixstore.store.changes import Change
from prefixstore.store.garbage import collect_if_due
from prefixstore.store.records import CHUNK_DATA, CHUNKS, PROMPTS, SETTINGS_KEY, STATES, State
from prefixstore.store.store import Store
from prefixstore.store.transaction import Transaction

_KINDS: dict[bytes, type] = {
    PROMPTS: Prompt,
    records.FINGERPRINTS: records.Fingerprint,
    records.BINDINGS: records.Binding,
    STATES: State,
}


@dataclass
class Findings:
    prompts: int = 0
    states: int = 0
    problems: list[str] = field(default_factory=list)
    bad_keys: set[bytes] = field(default_factory=set)

    def add(self, key: bytes, problem: str) -> None:
        if key not in self.bad_keys:
            self.bad_keys.add(key)
            self.problems.append(problem)


def find_damage(store: Store, deep: bool) -> Findings:
    """Check the file's structure, every record and every reference; if `deep`, every chunk too."""
    try:
        with store.long_read(walk=True) as txn:
            states = [each[len(STATES) :].decode(errors="replace") for each in txn.keys(STATES)]
        # A little at a time, so that a long check holds up no writer.
        suspects = [ref for state in states if deep for ref in store.damaged_chunks(state)]
        with store.long_read() as txn:
            bad = {records.key(CHUNKS, r.digest) for r in suspects if txn.chunk(r, True) is None}
            return _inspect(txn, bad)
    except DamageError as error:
        return Findings(problems=[error.problem])


def repair(store: Store, deep: bool) -> Findings:
    """Restore prompts from their spares and drop damaged states, for a build or pull to replace.

    Returns what was wrong.
    """
    findings, folder = find_damage(store, deep), store.folder
    if findings.problems:
        with suppress(DamageError), store.write() as txn:
            for key in _inspect(txn, findings.bad_keys).bad_keys:
                txn.delete(key)
            for key, sealed in spares.read(folder):
                if _is_precious(key) and txn.raw(key) is None:
                    txn.put_raw(key, sealed)
            txn.change = Change(everything=True)
        if find_damage(store, deep=False).problems:
            findings.problems += _start_afresh(store)
        store.await_servers()
        collect_if_due(store, quickly=True)
    elif folder.exists() and folder.writable():
        with store.locks.turn(exclusive=True), store.read() as txn, suppress(OSError):
            spares.match(folder, _precious(txn), _is_precious)
        space.keep_reserve(folder)
    return findings


def repair_and_report(store: Store) -> None:
    """Repair all that shows without reading every chunk."""
    if problems := repair(store, deep=False).problems:
        shown = problems if len(problems) <= 5 else [*problems[:2], "...", *problems[-2:]]
        store.progress.note(" ".join(["Repaired the store.", *shown]))


def repair_if_in_the_way(store: Store, names: Sequence[str] = ()) -> None:
    """Repair only if damage would stop a change to these prompts, which is quick to find out."""
    try:
        store.settings()
        for _ in store.in_batches(names, Transaction.prompts):
            pass
    except DamageError:
        repair_and_report(store)


def _start_afresh(store: Store) -> list[str]:
    """Begin a new file with every prompt that can be found. Returns what the user should know."""
    folder, notes = store.folder, []
    with store.locks.turn(exclusive=True), store.locks.data(exclusive=True):
        with suppress(OSError):
            kept = folder.path / f"data.mdb.damaged-{time.time_ns()}"
            kept.hardlink_to(folder.data)
            notes.append(f"The old file is kept as {kept}. Delete it once all prompts are there.")
        found: dict[bytes, bytes] = {}
        with suppress(DamageError), store.salvage() as old:
            found = {k: v for k, v in _precious(old).items() if records.is_sealed(k, v)}
            keys = old.keys(b"") + old.keys_after_chunks()
            found |= {k: bytes(old.raw(k) or b"") for k in keys if _is_foreign(old, k)}
        if lost := spares.count_unreadable(folder):
            notes.append(f"{lost} spare copies are unreadable, so those prompts may be lost.")
        found |= spares.read(folder)
        with store.replacement(Change(everything=True)) as txn:
            for key, sealed in found.items():
                txn.put_raw(key, sealed)
        spares.write(folder, txn.spares)
    return notes


def _kind(key: bytes) -> type | None:
    return records.Settings if key == SETTINGS_KEY else _KINDS.get(key[: len(PROMPTS)])


def _is_precious(key: bytes) -> bool:
    return _kind(key) in (Prompt, records.Settings)


def _is_foreign(txn: Transaction, key: bytes) -> bool:
    """Of no kind that we know. But one of ours whose key has decayed fails its checksum."""
    if _kind(key) is not None or key.startswith((CHUNKS, CHUNK_DATA)):
        return False
    data = txn.raw(key) or b""
    kinds = (records.Settings, *_KINDS.values())
    return records.is_sealed(key, data) or not any(records.holds(data, kind) for kind in kinds)


def _precious(txn: Transaction) -> dict[bytes, bytes]:
    keys = filter(_is_precious, txn.keys(PROMPTS) + txn.keys(SETTINGS_KEY))
    return {key: bytes(txn.raw(key) or b"") for key in keys}


def _short(chunk_key: bytes) -> str:
    return chunk_key[len(CHUNKS) :][:12].decode(errors="replace")


def _inspect(txn: Transaction, bad_chunks: set[bytes]) -> Findings:
    findings = Findings(prompts=len(txn.keys(PROMPTS)), states=len(txn.keys(STATES)))
    keys = txn.keys(b"") + txn.keys_after_chunks()
    if any(txn.raw(key) is None for key in keys):
        raise txn.folder.damaged("data.mdb lists keys that it cannot find")
    listed = {key for key in keys if key.startswith(CHUNKS)}
    if txn.key_count() != len(keys) + len(listed):  # only then is it worth reading every chunk
        held = {CHUNKS + key[len(CHUNK_DATA) :]: key for key in txn.keys(CHUNK_DATA)}
        bad_chunks = bad_chunks | (listed - held.keys())
        for key in held.keys() - listed:
            findings.add(held[key], f"Chunk {_short(key)} is not listed.")
    for key in keys:
        if key in listed:
            if key in bad_chunks:
                findings.add(key, f"Chunk {_short(key)} is missing or fails its checksum.")
        elif not _is_foreign(txn, key) and not ((kind := _kind(key)) and txn.get(key, kind)):
            findings.add(key, f"The record {key[:80]!r} is unreadable.")
    fingerprints = txn.fingerprints()
    spared = {key for key, _ in spares.read(txn.folder)} if findings.problems else set()
    for binding in txn.bindings():
        prompt_key = records.key(PROMPTS, binding.name)
        states = [txn.state(each) for each in binding.states]
        chunks = {records.key(CHUNKS, r.digest) for s in states if s for r in s.refs()}
        if txn.get(prompt_key, Prompt) is None and prompt_key not in spared:
            findings.add(binding.key, f"The prompt {binding.name!r} is lost.")
        elif (
            binding.fingerprint not in fingerprints
            or None in states
            or chunks & bad_chunks
            or not chunks <= listed
        ):
            findings.add(binding.key, f"A state of {binding.name!r} is damaged or incomplete.")
    return findings
