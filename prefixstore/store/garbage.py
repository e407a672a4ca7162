"""Dropping what no prompt needs, and giving the space back.

Finding it takes a pass over the whole store, so a large store lets some gather first.
"""

import sys
import time
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from prefixstore.common.errors import DiskFullError, PrefixStoreError
from prefixstore.store import space
from prefixstore.store.bindings import Engine, Standing, standing
from prefixstore.store.database import Database
from prefixstore.store.folder import DRAFT_PREFIX, RUN, SPARES, Folder
from prefixstore.store.records import (
    BINDINGS,
    CHUNK_DATA,
    CHUNKS,
    FINGERPRINTS,
    STATES,
    Binding,
    State,
    key,
)
from prefixstore.store.transaction import Transaction

# A store of up to this many keys is quick to pass over, and is collected after every change.
SMALL_KEYS = 10_000
# A larger one is collected once this share of it may be garbage.
MAX_GARBAGE = 1 / 16
# A file this much larger than its contents is compacted: after a build or a pull, and by `gc`.
MAX_GROWTH, MAX_GROWTH_AFTER_GC = 1.2, 1.01
_SLACK_BYTES = 64 * 1024
_DRAFTS = DRAFT_PREFIX + "*"
_ABANDONED_SECONDS = 3600


@dataclass(frozen=True)
class Collected:
    bindings: int
    states: int
    chunks: int
    bytes_before: int
    bytes_after: int


def collect(
    database: Database, old: bool = False, running: Collection[str] = (), dry_run: bool = False
) -> Collected:
    """`old` also drops the states of all engines but the last build's and the `running` ones."""
    folder = database.folder
    folder.require()
    before = space.file_bytes(folder)
    choose = partial(_old_and_unused, running=running) if old else _unused
    if dry_run:
        with database.long_read(walk=True) as txn:
            doomed = choose(txn)
            after = txn.live_bytes() - sum(_chunk_bytes(txn, each) for each in doomed)
    else:
        folder.require_writable()
        with database.locks.collecting():
            with database.locks.turn(exclusive=True), database.read(walk=True):
                _clear_leftovers(folder)
            doomed = _drop(database, choose)
        database.await_servers()
        _shrink(database, MAX_GROWTH_AFTER_GC)
        forget_secrets(database)
        space.keep_reserve(folder)
        after = space.file_bytes(folder)
    kinds = Counter(each[: len(STATES)] for each in doomed)
    return Collected(kinds[BINDINGS], kinds[STATES], kinds[CHUNKS], before, after)


def collect_if_due(database: Database, quickly: bool = False) -> None:
    """After a change, which stands whether or not this succeeds. `quickly` rules out all work
    that takes long in a large store."""
    with suppress(DiskFullError):
        if garbage := space.garbage_bytes(database.folder):
            with database.read() as txn:
                small, much = txn.key_count() <= SMALL_KEYS, txn.live_bytes() * MAX_GARBAGE
            if small or (garbage > much and not quickly):
                with database.locks.collecting_if_free() as free:
                    if free:
                        _drop(database, _unused)
        if not quickly:
            _shrink(database, MAX_GROWTH)
    space.keep_reserve(database.folder)


def forget_secrets(database: Database) -> None:
    """Erase a key or token that an earlier release remembered in an unusual spelling."""
    with database.read() as txn:
        settings = txn.settings()
    if settings != settings.without_secrets():
        with database.write() as txn:
            txn.put_settings(txn.settings())
        _shrink(database, always=True)  # or it would linger in a free page
        database.progress.warn(
            "The remembered vLLM arguments held a key or token, which is now erased. From now on, "
            "give it to `prefixstore serve` each time, or set VLLM_API_KEY or HF_TOKEN."
        )


def _clear_leftovers(folder: Folder) -> None:
    """Of killed processes. Call with the turn held, so that no writer has a draft."""
    for path in (*folder.path.glob(_DRAFTS), *folder.path.glob(f"{SPARES}/{_DRAFTS}")):
        path.unlink(missing_ok=True)
    for path in folder.path.glob(f"{RUN}/{_DRAFTS}"):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()


def _drop(database: Database, choose: Callable[[Transaction], list[bytes]]) -> list[bytes]:
    """On a full disk it deletes fewer at a time, as each commit frees pages for the next ones."""
    dropped: list[bytes] = []
    limit = sys.maxsize
    while True:
        doomed = []
        try:
            with database.write() as txn:
                doomed = choose(txn)
                for each in doomed[:limit]:
                    txn.delete(each)
        except DiskFullError:
            if not space.spend_reserve(database.folder):
                limit = min(limit, len(doomed)) // 2
                if not limit:
                    raise
            continue
        dropped += doomed[:limit]
        if len(doomed) <= limit:
            space.clear_garbage(database.folder)
            return dropped
        limit *= 2


def _shrink(database: Database, max_growth: float = 1, always: bool = False) -> None:
    with database.read() as txn:
        contents = txn.live_bytes()
    overgrown = space.file_bytes(database.folder) > contents * max_growth + _SLACK_BYTES
    if contents and (always or overgrown):
        if space.has_room(database.folder, contents):
            with suppress(DiskFullError):  # a quota
                database.compact()
                return
        database.punch_free_pages()


def _chunk_bytes(txn: Transaction, chunk_key: bytes) -> int:
    is_chunk = chunk_key.startswith(CHUNKS)
    return len(txn.raw(CHUNK_DATA + chunk_key[len(CHUNKS) :]) or b"") if is_chunk else 0


def _old_and_unused(txn: Transaction, running: Collection[str]) -> list[bytes]:
    last = Engine.of_last_build(txn.settings())
    if not last.fingerprint and not running:
        raise PrefixStoreError(
            "Nothing was built in this store and no server is running on it, so no states "
            "are known to be current. Run this beside the server, or leave out --old."
        )
    known = txn.fingerprints().get(last.fingerprint)
    engines = [Engine.of(known, last.renderer) if known else last, *map(Engine, running)]

    def is_current(binding: Binding) -> bool:
        prompt = txn.prompt(binding.name)
        return any(prompt and standing(binding, prompt, e) is Standing.CURRENT for e in engines)

    old = {binding.key for binding in txn.bindings() if not is_current(binding)}
    return sorted(old) + _unused(txn, without=old)


def _unused(txn: Transaction, without: Collection[bytes] = ()) -> list[bytes]:
    """Records come before the chunks that they use, so any start of the list can go by itself."""
    wanted: set[bytes] = set()
    for binding in txn.bindings():
        if binding.key not in without:
            wanted.add(key(FINGERPRINTS, binding.fingerprint))
            wanted.update(key(STATES, each) for each in binding.states)
    for each in txn.keys(STATES):
        if each in wanted and (state := txn.get(each, State)) is not None:
            wanted.update(key(CHUNKS, ref.digest) for ref in state.refs())
    kinds = (STATES, FINGERPRINTS, CHUNKS)
    return [each for kind in kinds for each in txn.keys(kind) if each not in wanted]
