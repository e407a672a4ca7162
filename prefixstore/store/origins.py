"""Which prompts came from which bundle or manifest, so that its removals touch no others."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from prefixstore.common.errors import DamageError
from prefixstore.store.folder import Folder
from prefixstore.store.records import digest, seal, unseal
from prefixstore.store.transaction import Transaction

_ORIGINS = "origins"


class Given(msgspec.Struct):
    """What one origin has given a store."""

    texts: dict[str, list[str]] = {}
    """For each name, the sources that the store may have from there."""
    version: int = 0
    created: int = 0


class Origin:
    def __init__(self, folder: Folder, url: str) -> None:
        url = url.removeprefix("file://").rstrip("/")
        place = url if "://" in url else str(Path(url).expanduser().absolute())
        self.id = digest(place.encode(errors="replace"))[:32]
        self._folder, self._path = folder, folder.path / _ORIGINS / self.id

    def read(self) -> Given:
        """If the record is lost, the prompts count as the store's own."""
        with suppress(OSError, DamageError):
            return unseal(self.id.encode(), self._path.read_bytes(), Given)
        return Given()

    def claim(self, txn: Transaction, offered: Mapping[str, str]) -> None:
        """Call before these texts are committed. One that the store had already stays its own."""
        given = self.read()
        for name, source in offered.items():
            held = txn.intact_prompt(name)
            if held is None or held.source != source:
                ours = held is not None and held.source in given.texts.get(name, ())
                given.texts[name] = [source, held.source] if held and ours else [source]
        self._write(given)

    def withdrawn(self, txn: Transaction, offered: Collection[str]) -> list[str]:
        """The prompts that are no longer offered, and still have the text that was given."""
        gone = {name: texts for name, texts in self.read().texts.items() if name not in offered}
        return [p.name for p in txn.prompts(gone) if p.source in gone[p.name]]

    def settle(self, offered: Collection[str], version: int, created: int) -> None:
        texts = {name: texts for name, texts in self.read().texts.items() if name in offered}
        self._write(Given(texts, version, created))

    def _write(self, given: Given) -> None:
        if given != self.read():
            with self._folder.explained():
                self._folder.subfolder(_ORIGINS)
                self._folder.write(self._path, seal(self.id.encode(), given), durable=True)
