"""Dropping what no prompt needs, and giving the space back."""

import time
from contextlib import suppress
from dataclasses import dataclass

from prefixstore.control import presence
from prefixstore.errors import PrefixStoreError
from prefixstore.store.database import Database
from prefixstore.store.folder import DRAFT_PREFIX
from prefixstore.store.records import CHUNK_DATA, CHUNKS, FINGERPRINTS, STATES, Binding, State, key
from prefixstore.store.transaction import Transaction

# After a replacement, a file this much larger than its contents is compacted.
MAX_GROWTH = 1.25
_SLACK_BYTES = 64 * 1024
_ABANDONED_SECONDS = 3600


@dataclass(frozen=True)
class Collected:
    bindings: int
    states: int
    chunks: int
    bytes_before: int
    bytes_after: int


def sweep(txn: Transaction) -> None:
    """Drop unbound states and the chunks that only they use.

    Chunks that belong to no state stay: an unfinished pull resumes from them.
    """
    for each in _unused(txn, txn.bindings(), orphans=False):
        txn.delete(each)


def tidy(database: Database) -> None:
    """Sweep after replacements, and keep the file near the size of its contents."""
    with database.write() as txn:
        sweep(txn)
        live_bytes = txn.live_bytes()
    if database.file_bytes() > live_bytes * MAX_GROWTH + _SLACK_BYTES:
        with suppress(PrefixStoreError):  # no room for the copy: the store is still whole
            database.compact()


def collect(database: Database, old: bool = False, dry_run: bool = False) -> Collected:
    """`old` also drops the states of engines other than the last build's and running servers'."""
    database.folder.require()
    before = database.file_bytes()
    with database.read(walk=True) if dry_run else database.write() as txn:
        bindings = txn.bindings()
        stale = _old_bindings(txn, bindings) if old else set()
        doomed = _unused(txn, [b for b in bindings if b not in stale], orphans=True)
        if dry_run:
            after = txn.live_bytes() - sum(_chunk_bytes(txn, each) for each in doomed)
        else:
            for each in doomed + [binding.key for binding in stale]:
                txn.delete(each)
            for draft in txn.folder.path.glob(DRAFT_PREFIX + "*"):
                draft.unlink()
    if not dry_run:
        _clear_abandoned(database)
        database.compact()
        after = database.file_bytes()
    states, chunks = (sum(each.startswith(kind) for each in doomed) for kind in (STATES, CHUNKS))
    return Collected(len(stale), states, chunks, before, after)


def _chunk_bytes(txn: Transaction, chunk_key: bytes) -> int:
    is_chunk = chunk_key.startswith(CHUNKS)
    return len(txn.raw(CHUNK_DATA + chunk_key[len(CHUNKS) :]) or b"") if is_chunk else 0


def _old_bindings(txn: Transaction, bindings: list[Binding]) -> set[Binding]:
    settings = txn.settings()
    running = {
        server.fingerprint.id for server in presence.servers(txn.folder) if server.fingerprint
    }
    if not settings.fingerprint and not running:
        raise PrefixStoreError(
            "Nothing was built in this store and no server is running on it, so no fingerprint "
            "is known to be current. Run this beside the server, or leave out --old."
        )
    current = f"{settings.fingerprint}/{settings.renderer}"
    return {b for b in bindings if b.engine != current and b.fingerprint not in running}


def _unused(txn: Transaction, bindings: list[Binding], orphans: bool) -> list[bytes]:
    wanted = {key(STATES, each) for binding in bindings for each in binding.states}
    wanted |= {key(FINGERPRINTS, binding.fingerprint) for binding in bindings}
    states = txn.keys(STATES)
    doomed = [each for each in states + txn.keys(FINGERPRINTS) if each not in wanted]

    def chunks_of(keys: list[bytes]) -> set[bytes]:
        found = (txn.get(each, State) for each in keys if each.startswith(STATES))
        return {key(CHUNKS, ref.digest) for state in found if state for ref in state.refs()}

    chunks = set(txn.keys(CHUNKS)) if orphans else chunks_of(doomed)
    if chunks:
        chunks -= chunks_of([each for each in states if each in wanted])
    return doomed + sorted(chunks)


def _clear_abandoned(database: Database) -> None:
    """Messages of processes that were killed."""
    for pattern in (DRAFT_PREFIX + "*", "*.ticket", "*.answer"):
        for path in database.folder.path.glob(f"*/{pattern}"):
            with suppress(OSError):
                if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                    path.unlink()
