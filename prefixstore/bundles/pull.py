"""Bringing one version of a bundle into a store."""

import itertools
from collections.abc import Iterator
from contextlib import closing

from msgspec.structs import replace

from prefixstore.bundles import bundle
from prefixstore.bundles.bundle import Item
from prefixstore.bundles.remote import Remote, in_parallel
from prefixstore.bundles.staging import Staging, Transferred
from prefixstore.errors import DamageError, PrefixStoreError
from prefixstore.progress import SILENT, Progress
from prefixstore.store.garbage import tidy
from prefixstore.store.records import ChunkRef, Settings
from prefixstore.store.repair import mend
from prefixstore.store.store import Store

# Chunks are committed in batches, which bounds both memory and the work an interruption loses.
BATCH_CHUNKS = 32


def pull(
    store: Store,
    url: str,
    version: int | None = None,
    prune: bool = False,
    trust_settings: bool = False,
    progress: Progress = SILENT,
) -> Transferred:
    """The bundle's model and vLLM arguments can run code, so they are taken only on request."""
    store.folder.require_writable()
    remote = Remote(url)
    number = remote.choose(version)
    mend(store, progress)

    def fetch_entry(item: Item) -> tuple[Item, bytes]:
        return item, remote.get(bundle.object_name(item.entry), bundle.MAX_RECORD_BYTES)

    def fetch_chunk(ref: ChunkRef) -> tuple[ChunkRef, bytes]:
        data = remote.get(bundle.object_name(ref.digest), ref.size)
        if not ref.matches(data, deep=True):
            raise DamageError(f"{bundle.object_name(ref.digest)} fails its checksum.")
        return ref, data

    with closing(Staging()) as staging:
        copied = size = 0
        try:
            published = remote.version(number)
            for done, fetched in enumerate(in_parallel(fetch_entry, published.items), 1):
                staging.add(*fetched)
                progress.update("Pulling prompts", done, len(published.items))
            chunks = in_parallel(fetch_chunk, _absent(store, staging, progress))
            while batch := list(itertools.islice(chunks, BATCH_CHUNKS)):
                with store.write() as txn:
                    for ref, data in batch:
                        txn.put_chunk(ref, data)
                copied, size = copied + len(batch), size + sum(ref.size for ref, _ in batch)
        except DamageError as error:
            raise DamageError(
                f"Version {number} at {url} is damaged, so the store's prompts are unchanged. "
                f"{error} Run `prefixstore push --repair` where it was built, or pull an earlier "
                "--version."
            ) from None
        replaced = _commit(store, staging, published.settings, prune, trust_settings)
        tidy(store)
        prompts = len({item.name for item in staging.items})
        return Transferred(number, prompts, copied, staging.chunk_count - copied, size, replaced)


def _absent(store: Store, staging: Staging, progress: Progress) -> Iterator[ChunkRef]:
    chunks, done = staging.chunks(), 0
    while batch := list(itertools.islice(chunks, BATCH_CHUNKS)):
        with store.read() as txn:
            absent = [ref for ref, repeated in batch if not repeated and txn.chunk(ref) is None]
        yield from absent
        done += len(batch)
        progress.update("Pulling chunks", done, staging.chunk_count)


def _commit(
    store: Store, staging: Staging, settings: Settings | None, prune: bool, trust_settings: bool
) -> list[str]:
    """Returns the names of the prompts whose text was replaced."""
    with store.write() as txn:
        sources = {item.name: item.source for item in staging.items}
        replaced = [p.name for p in txn.prompts() if sources.get(p.name, p.source) != p.source]
        for entry in staging.entries():
            txn.put_prompt(entry.prompt)
            for state in entry.states:
                txn.put_state(state)
                if not txn.is_whole(state.id, deep=False):
                    raise PrefixStoreError("A `gc` or `remove` ran during the pull. Pull again.")
            if entry.binding is not None and entry.fingerprint is not None:
                txn.put_binding(entry.binding, entry.fingerprint)
        if prune:
            for name in {p.name for p in txn.prompts()} - {item.name for item in staging.items}:
                txn.delete_prompt(name)
        if trust_settings and settings is not None:
            txn.put_settings(replace(settings, inputs=""))
    return replaced
