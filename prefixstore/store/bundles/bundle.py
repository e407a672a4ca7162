"""A bundle's records. They come from elsewhere, so each is checked before any of it is used."""

from typing import Annotated

import msgspec

from prefixstore.common.errors import DamageError, PrefixStoreError
from prefixstore.prompts.prompt import Prompt
from prefixstore.store.records import (
    FORMAT,
    Binding,
    Buffer,
    Count,
    Digest,
    Fingerprint,
    Settings,
    State,
    digest,
    seal,
    unseal,
)

MAX_RECORD_BYTES = 64 * 2**20
MAX_ITEMS = 200_000
MAX_VERSION = 99_999_999
_ENTRY_KEY = b"entry"


class Item(msgspec.Struct, frozen=True):
    name: Annotated[str, msgspec.Meta(max_length=255)]
    source: Digest
    engine: Annotated[str, msgspec.Meta(max_length=129)]
    entry: Digest


class _Header(msgspec.Struct, frozen=True):
    format: int


class Version(msgspec.Struct, frozen=True):
    format: int
    created: Count
    settings: Settings | None
    items: Annotated[tuple[Item, ...], msgspec.Meta(max_length=MAX_ITEMS)]


class BundleEntry(msgspec.Struct, frozen=True):
    """One prompt, and what serves it on one engine."""

    prompt: Prompt
    binding: Binding | None = None
    fingerprint: Fingerprint | None = None
    states: tuple[State, ...] = ()

    def encode(self) -> tuple[Item, bytes]:
        data = seal(_ENTRY_KEY, self)
        return self._item(data), data

    def _item(self, data: Buffer) -> Item:
        engine = self.binding.engine if self.binding else ""
        return Item(self.prompt.name, self.prompt.source, engine, digest(data))

    def _is_consistent(self) -> bool:
        binding, fingerprint = self.binding, self.fingerprint
        if binding is None or fingerprint is None:
            return not (binding or fingerprint or self.states)
        return (
            (binding.name, binding.source) == (self.prompt.name, self.prompt.source)
            and binding.fingerprint == fingerprint.id
            and bool(binding.adapter) == bool(self.prompt.adapter)
            and binding.states == tuple(state.id for state in self.states)
            and all(
                (state.fingerprint, state.adapter, len(state.shards))
                == (fingerprint.id, binding.adapter, fingerprint.ranks)
                for state in self.states
            )
        )


def object_name(object_digest: str) -> str:
    return f"objects/{object_digest}"


def version_name(number: int) -> str:
    return f"versions/{number:08d}"


def encode_version(number: int, version: Version) -> bytes:
    data = seal(version_name(number).encode(), version)
    if len(version.items) > MAX_ITEMS or len(data) > MAX_RECORD_BYTES:
        raise PrefixStoreError(
            f"The bundle would pass its limit of {MAX_ITEMS:,} items. Push with --prune, or to "
            "another URL."
        )
    return data


def decode_version(number: int, data: Buffer) -> Version:
    name = version_name(number).encode()
    if (found := unseal(name, data, _Header).format) != FORMAT:
        raise PrefixStoreError(
            f"The bundle has format {found}, and this release reads format {FORMAT}. Upgrade "
            "prefixstore."
        )
    version = unseal(name, data, Version)
    if len({(i.name, i.source) for i in version.items}) != len({i.name for i in version.items}):
        raise DamageError(f"{version_name(number)} lists two texts for one prompt.")
    return version


def decode_entry(item: Item, data: Buffer) -> BundleEntry:
    entry = unseal(_ENTRY_KEY, data, BundleEntry)
    if entry._item(data) != item or not entry._is_consistent():
        raise DamageError(f"{object_name(item.entry)} is not the entry that the version lists.")
    entry.prompt.check()
    return entry
