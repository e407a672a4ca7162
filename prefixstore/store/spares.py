"""Second copies of the only records that cannot be rebuilt: prompts and settings."""

from collections.abc import Iterator
from pathlib import Path

from prefixstore.errors import DamageError
from prefixstore.prompts.prompt import Prompt
from prefixstore.store.folder import Folder
from prefixstore.store.records import SETTINGS_KEY, Settings, digest, unseal


def write_spare(folder: Folder, key: bytes, sealed: bytes | None) -> None:
    path = folder.subfolder("spare") / digest(key)
    if sealed is None:
        path.unlink(missing_ok=True)
    else:
        folder.write(path, len(key).to_bytes(2), key, sealed, durable=True)


def read_spares(folder: Folder) -> Iterator[tuple[bytes, bytes]]:
    """The key and sealed record of each intact spare."""
    for path in _files(folder):
        data = path.read_bytes()
        end = 2 + int.from_bytes(data[:2])
        key, sealed = data[2:end], data[end:]
        try:
            unseal(key, sealed, Settings if key == SETTINGS_KEY else Prompt)
        except DamageError:
            continue
        yield key, sealed


def count_unreadable(folder: Folder) -> int:
    return len(_files(folder)) - sum(1 for _ in read_spares(folder))


def match_spares(folder: Folder, records: dict[bytes, bytes]) -> None:
    """Make the spares equal `records`. A kill just after a commit leaves them one step behind."""
    spares = dict(read_spares(folder))
    for key, sealed in records.items():
        if spares.get(key) != sealed:
            write_spare(folder, key, sealed)
    wanted = set(map(digest, records))
    for path in _files(folder):
        if path.name not in wanted:
            path.unlink()


def _files(folder: Folder) -> list[Path]:
    return list(folder.path.glob("spare/[0-9a-f]*"))
