"""Publishing a store's prompts and states as a bundle's next version."""

import time
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from prefixstore.common.errors import DamageError, PrefixStoreError
from prefixstore.common.progress import SILENT, Progress
from prefixstore.store.bundles import bundle
from prefixstore.store.bundles.bundle import BundleEntry, Item, Version
from prefixstore.store.bundles.remote import Remote, in_parallel
from prefixstore.store.bundles.staging import Staging, Transferred
from prefixstore.store.records import FORMAT, ChunkRef, Settings, digest
from prefixstore.store.store import Store
from prefixstore.store.transaction import Transaction


def push(
    store: Store, url: str, prune: bool = False, repair: bool = False, progress: Progress = SILENT
) -> Transferred:
    """`prune` leaves out what only earlier versions hold. `repair` reads objects already there."""
    store.folder.require()
    with closing(Staging()) as staging:
        settings = _snapshot(store, staging, progress)
        remote = Remote(url, create=True)

        def is_there(object_digest: str, size: int) -> bool:
            name = bundle.object_name(object_digest)
            if not repair:
                return remote.size(name) == size
            with suppress(DamageError):
                return digest(remote.get(name, size)) == object_digest
            return False

        def send_chunk(chunk: tuple[ChunkRef, bool]) -> int:
            ref, repeated = chunk
            if repeated or is_there(ref.digest, ref.size):
                return 0
            remote.put(bundle.object_name(ref.digest), _read(store, ref))
            return ref.size

        def send_entry(encoded: tuple[Item, bytes]) -> None:
            item, data = encoded
            if not is_there(item.entry, len(data)):
                remote.put(bundle.object_name(item.entry), data)

        copied = size = 0
        for done, sent in enumerate(in_parallel(send_chunk, staging.chunks()), 1):
            copied, size = copied + bool(sent), size + sent
            progress.update("Pushing chunks", done, staging.chunk_count)
        for done, _ in enumerate(in_parallel(send_entry, staging.encoded()), 1):
            progress.update("Pushing prompts", done, len(staging.items))
        number, replaced = _publish(remote, staging.items, settings, prune, progress)
        prompts = len({item.name for item in staging.items})
        return Transferred(number, prompts, copied, staging.chunk_count - copied, size, replaced)


def _snapshot(store: Store, staging: Staging, progress: Progress) -> Settings:
    with store.locks.turn(exclusive=False):
        for entries in store.in_batches(store.names(), partial(_entries, progress)):
            for entry in entries:
                staging.add(*entry.encode())
        return replace(store.settings(), inputs="")


def _entries(progress: Progress, txn: Transaction, names: Sequence[str]) -> list[BundleEntry]:
    fingerprints, entries = txn.fingerprints(), []
    for name in names:
        if (prompt := txn.prompt(name)) is None:
            raise txn.folder.damaged(f"the record of {name[:80]!r} is unreadable")
        try:
            prompt.check()
        except PrefixStoreError as error:  # an earlier release let it in, and a pull would not
            progress.warn(f"Warning: left out of the bundle. {error}")
            continue
        bindings = txn.bindings(name)
        for binding in bindings:
            states = tuple(state for each in binding.states if (state := txn.state(each)))
            if len(states) < len(binding.states) or binding.fingerprint not in fingerprints:
                raise txn.folder.damaged(f"a state of {name!r} is incomplete")
            entries.append(BundleEntry(prompt, binding, fingerprints[binding.fingerprint], states))
        entries += [] if bindings else [BundleEntry(prompt)]
    return entries


def _read(store: Store, ref: ChunkRef) -> bytes:
    with store.read() as txn:
        if (data := txn.chunk(ref, deep=True)) is not None:
            return bytes(data)
        if txn.has_chunk(ref.digest):
            raise store.folder.damaged(f"chunk {ref.digest[:12]} fails its checksum")
    raise PrefixStoreError(
        "A state vanished during the push, so nothing was published. Push again, and if that "
        f"fails too, run: {store.folder.command('verify')}"
    )


def _publish(
    remote: Remote, ours: list[Item], settings: Settings, prune: bool, progress: Progress
) -> tuple[int, list[str]]:
    """Returns the version, and the names of the prompts whose text it replaces."""
    while True:
        number = max(remote.versions(progress), default=0)
        try:
            last = remote.version(number) if number else None
        except DamageError as error:
            if not prune:
                raise DamageError(
                    f"The latest version at {remote.url} is damaged. {error} Push with --prune to "
                    "publish this store alone."
                ) from None
            last = None
        items = _merge(last.items if last and not prune else (), ours)
        shared = settings if settings.model or last is None else last.settings
        shared = shared and shared.without_secrets()
        if last is not None and last.settings and last.settings != last.settings.without_secrets():
            progress.warn(f"Version {number} holds a key or token among its arguments. Revoke it.")
        if last is not None and (last.items, last.settings) == (items, shared):
            return number, []
        if number == bundle.MAX_VERSION:
            raise PrefixStoreError(
                f"{remote.url} has a version {number}, and none can follow it. Delete the object "
                f"{bundle.version_name(number)} if it is a stray one, or push to another URL."
            )
        data = bundle.encode_version(number + 1, Version(FORMAT, int(time.time()), shared, items))
        if remote.create(bundle.version_name(number + 1), data):
            before = {item.name: item.source for item in last.items} if last else {}
            changed = {i.name for i in ours if before.get(i.name, i.source) != i.source}
            return number + 1, sorted(changed)


def _merge(theirs: tuple[Item, ...], ours: list[Item]) -> tuple[Item, ...]:
    """Our text of a prompt wins. Their states stay if they were made from the same text."""
    sources = {item.name: item.source for item in ours}
    kept = [item for item in theirs if sources.get(item.name, item.source) == item.source]
    merged = {(item.name, item.engine): item for item in (*kept, *ours)}
    mine = set(ours)
    return tuple(sorted(merged.values(), key=lambda i: _Place(i.name, i in mine, i.engine)))


class _Place(NamedTuple):
    name: str
    ours: bool
    """The last item of a name gives the prompt's flags, so ours go last."""
    engine: str
