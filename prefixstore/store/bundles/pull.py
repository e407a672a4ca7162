"""Bringing one version of a bundle into a store."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager

from msgspec.structs import replace

from prefixstore.common.errors import DamageError
from prefixstore.common.progress import SILENT, Progress
from prefixstore.store.bundles import bundle
from prefixstore.store.bundles.bundle import BundleEntry, Item
from prefixstore.store.bundles.remote import Remote, in_parallel
from prefixstore.store.bundles.staging import Staging, Transferred
from prefixstore.store.garbage import collect_if_due
from prefixstore.store.origins import Origin
from prefixstore.store.records import Buffer, Built, ChunkRef
from prefixstore.store.repair import repair_if_in_the_way
from prefixstore.store.store import BATCH_CHUNKS, Chunks, Store
from prefixstore.store.transaction import Transaction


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
    number = remote.choose(version, progress)
    repair_if_in_the_way(store)
    copied: list[int] = []

    def counted(chunks: Chunks) -> Chunks:
        for ref, data in chunks:
            copied.append(ref.size)
            yield ref, data

    with closing(Staging()) as staging:
        with blaming_bundle(number, url):
            published = remote.version(number)
            stage(remote, published.items, staging, progress)
        sources = {item.name: item.source for item in staging.items}
        with store.filling() as put_chunks:
            put_chunks(counted(fetch_chunks(remote, number, store, staging, progress)))
            with store.write() as txn:
                replaced = commit(txn, Origin(store.folder, url), sources, staging.entries())
                for name in set(txn.names()).difference(sources) if prune else ():
                    txn.delete_prompt(name)
                if trust_settings and published.settings is not None:
                    txn.put_settings(replace(published.settings, inputs=""))
        store.await_servers()
        collect_if_due(store)
        prompts, skipped = len(sources), staging.chunk_count - len(copied)
        return Transferred(number, prompts, len(copied), skipped, sum(copied), replaced)


def stage(
    remote: Remote, items: Sequence[Item], staging: Staging, progress: Progress = SILENT
) -> None:
    def fetch(item: Item) -> tuple[Item, Buffer]:
        return item, remote.get(bundle.object_name(item.entry), bundle.MAX_RECORD_BYTES)

    for done, fetched in enumerate(in_parallel(fetch, items), 1):
        staging.add(*fetched)
        progress.update("Pulling prompts", done, len(items))


def fetch_chunks(
    remote: Remote, number: int, store: Store, staging: Staging, progress: Progress = SILENT
) -> Chunks:
    """Those that the store lacks, each checked."""

    def fetch(ref: ChunkRef) -> tuple[ChunkRef, Buffer]:
        with blaming_bundle(number, remote.url):
            data = remote.get(bundle.object_name(ref.digest), ref.size)
            if not ref.matches(data, deep=True):
                raise DamageError(f"{bundle.object_name(ref.digest)} fails its checksum.")
        return ref, data

    # A batch ahead, so that the next one arrives while this one is being committed.
    return in_parallel(fetch, _absent(store, staging, progress), BATCH_CHUNKS)


@contextmanager
def blaming_bundle(number: int, url: str) -> Iterator[None]:
    try:
        yield
    except DamageError as error:
        raise DamageError(
            f"Version {number} at {url} is damaged, so the store's prompts are unchanged. {error} "
            "Run `prefixstore push --repair` where it was built, or pull an earlier --version."
        ) from None


def _absent(store: Store, staging: Staging, progress: Progress) -> Iterator[ChunkRef]:
    chunks, done = staging.chunks(), 0
    while batch := list(itertools.islice(chunks, BATCH_CHUNKS)):
        with store.read() as txn:
            absent = [ref for ref, repeated in batch if not repeated and txn.chunk(ref) is None]
        yield from absent
        done += len(batch)
        progress.update("Pulling chunks", done, staging.chunk_count)


def commit(
    txn: Transaction, origin: Origin, sources: Mapping[str, str], entries: Iterable[BundleEntry]
) -> list[str]:
    """`sources` has each entry's, by name. Returns the prompts whose text was replaced."""
    replaced = set()
    origin.claim(txn, sources)
    for entry in entries:
        old = txn.intact_prompt(entry.prompt.name)
        if old is not None and old.source != entry.prompt.source:
            replaced.add(old.name)
        txn.put_prompt(entry.prompt)
        if entry.binding is not None and entry.fingerprint is not None:
            txn.put_built(Built(entry.binding, entry.fingerprint, entry.states))
    return sorted(replaced)
