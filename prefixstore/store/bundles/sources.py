"""What a server can follow: a bundle, or a manifest. Neither is trusted."""

import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from prefixstore.common.errors import PrefixStoreError
from prefixstore.prompts.manifest import read_manifest
from prefixstore.prompts.prompt import Prompt
from prefixstore.store.bindings import Engine
from prefixstore.store.bundles.bundle import BundleEntry, Item
from prefixstore.store.bundles.history import by_name
from prefixstore.store.bundles.pull import blaming_bundle, fetch_chunks, stage
from prefixstore.store.bundles.remote import Remote
from prefixstore.store.bundles.staging import Staging
from prefixstore.store.records import Settings, digest
from prefixstore.store.store import Store
from prefixstore.store.transaction import Transaction

# A manifest is read only after this long without a change, since half of one may be valid too.
SETTLE_SECONDS = 0.5


class Offer(NamedTuple):
    version: int
    created: int
    prompts: dict[str, Prompt]
    """All that the source holds, by name."""
    built: list[BundleEntry]
    """Those with states for this engine, whose chunks are in the store."""
    may_remove: bool = True


class Source(Protocol):
    def has_news(self) -> bool:
        """Whether it may differ from the last offer that was taken without an error."""

    def offer(self, store: Store, engine: Engine) -> AbstractContextManager[Offer]: ...

    def settings(self, remembered: Settings) -> Settings: ...


def is_manifest(source: str) -> bool:
    return "://" not in source and (source.lower().endswith(".toml") or os.path.isfile(source))  # noqa: PTH113


def open_source(source: str) -> Source:
    return _ManifestSource(source) if is_manifest(source) else _BundleSource(source)


class _BundleSource:
    def __init__(self, url: str) -> None:
        self._url = url
        self._remote: Remote | None = None
        self._number = 0
        self._listing: object = None
        self._items: dict[str, list[Item]] = {}
        self._prompts: dict[str, Prompt] = {}

    def has_news(self) -> bool:
        return self._listing is None or self._open().listing(self._number) != self._listing

    @contextmanager
    def offer(self, store: Store, engine: Engine) -> Iterator[Offer]:
        remote = self._open()
        everything = remote.listing(0)  # first, so that a push from now on is news
        number = remote.choose(None)
        with closing(Staging()) as flags, closing(Staging()) as states:
            with blaming_bundle(number, self._url):
                version = remote.version(number)
                items = by_name(version)
                held = _sources(store, list(items))
                news = [
                    each
                    for name, each in items.items()
                    if each != self._items.get(name) or each[0].source != held.get(name)
                ]
                stage(remote, [each[-1] for each in news], flags)
                known = self._prompts | {each.prompt.name: each.prompt for each in flags.entries()}
                prompts = {name: known[name] for name in items}
                offered = (item for each in news for item in each)
                stage(remote, [i for i in offered if _fits(i, prompts[i.name], engine)], states)
            built = [replace(each, prompt=prompts[each.prompt.name]) for each in states.entries()]
            with store.filling() as put_chunks:
                put_chunks(fetch_chunks(remote, number, store, states))
                yield Offer(number, version.created, prompts, built)
        self._number, self._items, self._prompts = number, items, prompts
        self._listing = {each: tag for each, tag in everything.items() if each >= number}

    def settings(self, remembered: Settings) -> Settings:
        remote = self._open()
        return remote.version(remote.choose(None)).settings or remembered

    def _open(self) -> Remote:
        self._remote = self._remote or Remote(self._url, patient=False)
        return self._remote


class _ManifestSource:
    def __init__(self, path: str) -> None:
        self._path = path
        self._watched = [path]
        self._taken: object = None

    def has_news(self) -> bool:
        return self._look() != self._taken

    @contextmanager
    def offer(self, store: Store, engine: Engine) -> Iterator[Offer]:
        for _ in range(10):
            before = self._look()
            manifest = read_manifest(self._path, confined=True)
            watched, self._watched = self._watched, [self._path, *manifest.paths]
            if watched == self._watched:
                time.sleep(SETTLE_SECONDS)
                if self._look() == before:
                    break
        else:
            raise PrefixStoreError(f"{self._path} keeps changing. Let its writer finish.")
        prompts = {prompt.name: prompt for prompt in manifest.prompts}
        # It has no number of its own, and replicas should show the same one.
        number = int(digest(repr(manifest.prompts).encode(errors="replace"))[:8], 16)
        created = max((each[-1] for each in before if each), default=0) // 10**9
        yield Offer(number, created, prompts, [], may_remove=manifest.lists_prompts)
        self._taken = before

    def settings(self, remembered: Settings) -> Settings:
        return remembered.following(read_manifest(self._path, confined=True))

    def _look(self) -> list[tuple[int, int, int] | None]:
        return [*map(_signature, self._watched)]


def _fits(item: Item, prompt: Prompt, engine: Engine) -> bool:
    fingerprint, _, renderer = item.engine.partition("/")
    return engine.has(fingerprint) and engine.renders_alike(prompt, renderer)


def _signature(path: str) -> tuple[int, int, int] | None:
    """Through links, which is how Kubernetes swaps a ConfigMap."""
    with suppress(OSError):
        status = Path(path).stat()
        return status.st_ino, status.st_size, status.st_ctime_ns
    return None


def _sources(store: Store, names: list[str]) -> dict[str, str]:
    return {
        p.name: p.source for batch in store.in_batches(names, Transaction.prompts) for p in batch
    }
