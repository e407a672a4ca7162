"""Second copies of the only records that cannot be rebuilt: prompts and settings."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from prefixstore.common.errors import DamageError
from prefixstore.store.folder import SPARES, Folder
from prefixstore.store.records import Buffer, digest, is_sealed, seal, unseal

_PENDING = "pending"


def expect(folder: Folder, keys: Collection[bytes]) -> None:
    """Before a commit: note the spares that it outdates, in case we are killed before `write`."""
    if keys:
        folder.write(folder.path / SPARES / _PENDING, seal(b"", list(keys)))


def write(folder: Folder, records: Mapping[bytes, Buffer | None]) -> None:
    """None removes a spare. None is synced, since one that a power cut tears fails its checksum."""
    for key, sealed in records.items():
        path = folder.path / SPARES / digest(key)
        if sealed is None:
            path.unlink(missing_ok=True)
        else:
            folder.write(path, len(key).to_bytes(2), key, bytes(sealed))
    if records:
        (folder.path / SPARES / _PENDING).unlink(missing_ok=True)


def settle(folder: Folder, stored: Callable[[bytes], Buffer | None]) -> None:
    """Finish what a killed writer left `expect`ed."""
    with suppress(OSError, DamageError):
        keys = unseal(b"", (folder.path / SPARES / _PENDING).read_bytes(), list[bytes])
        now = {key: stored(key) for key in keys}
        write(folder, {k: data for k, data in now.items() if data is None or is_sealed(k, data)})


def read(folder: Folder) -> Iterator[tuple[bytes, bytes]]:
    """The key and sealed record of each intact spare."""
    return filter(None, map(_read, _files(folder)))


def count_unreadable(folder: Folder) -> int:
    return sum(_read(path) is None for path in _files(folder))


def match(folder: Folder, records: Mapping[bytes, bytes], ours: Callable[[bytes], bool]) -> None:
    """Make the spares of the keys that are `ours` equal `records`."""
    outdated: dict[bytes, bytes | None] = dict(records)
    for path in _files(folder):
        if (spare := _read(path)) is None:
            path.unlink()
        elif records.get(spare[0]) == spare[1]:
            outdated.pop(spare[0], None)
        elif ours(spare[0]):
            outdated.setdefault(spare[0])
    write(folder, outdated)


def _read(path: Path) -> tuple[bytes, bytes] | None:
    data = path.read_bytes()
    end = 2 + int.from_bytes(data[:2])
    return (data[2:end], data[end:]) if is_sealed(data[2:end], data[end:]) else None


def _files(folder: Folder) -> list[Path]:
    return list(folder.path.glob(f"{SPARES}/[0-9a-f]*"))
