"""Finding damage, and repairing it."""

import time
from contextlib import suppress
from dataclasses import dataclass, field

from prefixstore.errors import DamageError
from prefixstore.progress import Progress
from prefixstore.prompts.prompt import Prompt
from prefixstore.store import records
from prefixstore.store.database import Database
from prefixstore.store.garbage import sweep
from prefixstore.store.records import CHUNK_DATA, CHUNKS, PROMPTS, SETTINGS_KEY, STATES, State
from prefixstore.store.spares import count_unreadable, match_spares, read_spares
from prefixstore.store.transaction import Transaction

_KINDS: dict[bytes, type] = {
    SETTINGS_KEY[:2]: records.Settings,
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


def check(database: Database, deep: bool) -> Findings:
    """Check the file's structure, every record and every reference; if `deep`, every chunk too."""
    try:
        with database.read(walk=True) as txn:
            states = txn.keys(STATES)
        # One state at a time, so that a long check holds up no writer.
        bad_chunks = {c for state in states if deep for c in _bad_chunks(database, state)}
        with database.read() as txn:
            return _inspect(txn, bad_chunks)
    except DamageError as error:
        return Findings(problems=[str(error).partition(" Run: ")[0]])


def repair(database: Database, deep: bool) -> Findings:
    """Restore prompts from their spares and drop damaged states, for a build or pull to replace.

    Returns what was wrong.
    """
    findings = check(database, deep)
    folder = database.folder
    if findings.problems:
        with suppress(DamageError), database.write() as txn:
            for key in _inspect(txn, findings.bad_keys).bad_keys:
                txn.delete(key)
            for key, sealed in read_spares(folder):
                if txn.raw(key) is None:
                    txn.put_raw(key, sealed)
            sweep(txn)
        if check(database, deep=False).problems:
            findings.problems += _start_afresh(database)
    elif folder.exists() and folder.writable():
        with database.read() as txn:
            match_spares(folder, _precious(txn))
    return findings


def mend(database: Database, progress: Progress) -> None:
    """Repair what shows without reading every chunk, so that a build or a pull can go on."""
    if problems := repair(database, deep=False).problems:
        shown = problems if len(problems) <= 5 else [*problems[:2], "...", *problems[-2:]]
        progress.note(" ".join(["Repaired the store.", *shown]))


def _start_afresh(database: Database) -> list[str]:
    """Begin a new file with every prompt that can be found. Returns what the user should know."""
    folder, notes = database.folder, []
    with folder.locked(exclusive=True):
        with suppress(OSError):
            kept = folder.path / f"data.mdb.damaged-{time.time_ns()}"
            kept.hardlink_to(folder.data)
            notes.append(f"The old file is kept as {kept}. Delete it once all prompts are there.")
        found: dict[bytes, bytes] = {}
        with suppress(DamageError), database.salvage() as old:
            found = {k: v for k, v in _precious(old).items() if old.get(k, _KINDS[k[:2]])}
        if lost := count_unreadable(folder):
            notes.append(f"{lost} spare copies are unreadable, so those prompts may be lost.")
        found |= read_spares(folder)
        with database.replacement() as txn:
            for key, sealed in found.items():
                txn.put_raw(key, sealed)
        txn.write_spares()
    return notes


def _precious(txn: Transaction) -> dict[bytes, bytes]:
    return {key: bytes(txn.raw(key) or b"") for key in txn.keys(PROMPTS) + txn.keys(SETTINGS_KEY)}


def _bad_chunks(database: Database, state_key: bytes) -> list[bytes]:
    with database.read() as txn:
        state = txn.get(state_key, State)
        refs = state.refs() if state else ()
        return [records.key(CHUNKS, r.digest) for r in refs if txn.chunk(r, deep=True) is None]


def _short(chunk_key: bytes) -> str:
    return chunk_key[len(CHUNKS) :][:12].decode(errors="replace")


def _inspect(txn: Transaction, bad_chunks: set[bytes]) -> Findings:
    findings = Findings(prompts=len(txn.keys(PROMPTS)), states=len(txn.keys(STATES)))
    keys = txn.keys(b"")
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
        elif key[:2] not in _KINDS or txn.get(key, _KINDS[key[:2]]) is None:
            findings.add(key, f"The record {key[:80]!r} is unreadable.")
    fingerprints = txn.fingerprints()
    spares = {key for key, _ in read_spares(txn.folder)} if findings.problems else set()
    for binding in txn.bindings():
        prompt_key = records.key(PROMPTS, binding.name)
        states = [txn.state(each) for each in binding.states]
        chunks = {records.key(CHUNKS, r.digest) for s in states if s for r in s.refs()}
        if txn.get(prompt_key, Prompt) is None and prompt_key not in spares:
            findings.add(binding.key, f"The prompt {binding.name!r} is lost.")
        elif (
            binding.fingerprint not in fingerprints
            or chunks & bad_chunks
            or not all(txn.is_whole(each, deep=False) for each in binding.states)
        ):
            findings.add(binding.key, f"A state of {binding.name!r} is damaged or incomplete.")
    return findings
