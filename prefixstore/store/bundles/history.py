"""What changed in each version of a bundle."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime

from prefixstore.common.errors import DamageError
from prefixstore.common.progress import Progress
from prefixstore.store.bundles.bundle import Item, Version
from prefixstore.store.bundles.remote import Remote

_LAST_SECOND = 253_402_300_799


@dataclass(frozen=True)
class Published:
    version: int
    created: str
    prompts: int
    added: list[str]
    changed: list[str]
    """Their text."""
    updated: list[str]
    """Only their flags or states."""
    removed: list[str]
    settings: bool
    damaged: bool = False


def history(url: str, limit: int, progress: Progress) -> list[Published]:
    """The latest versions, oldest first. Each is compared with the last readable one before it."""
    remote = Remote(url)
    numbers = remote.existing_versions(progress)
    found, last = [], Version(0, 0, None, ())
    for number in numbers[-limit - 1 :]:
        try:
            version = remote.version(number)
        except DamageError:
            found.append(Published(number, "", 0, [], [], [], [], False, damaged=True))
            continue
        old, new = by_name(last), by_name(version)
        differing = sorted(name for name in new.keys() & old.keys() if new[name] != old[name])
        found.append(
            Published(
                number,
                datetime.fromtimestamp(min(version.created, _LAST_SECOND), UTC).isoformat(),
                len(new),
                sorted(new.keys() - old.keys()),
                [name for name in differing if new[name][0].source != old[name][0].source],
                [name for name in differing if new[name][0].source == old[name][0].source],
                sorted(old.keys() - new.keys()),
                bool(last.format) and version.settings != last.settings,
            )
        )
        last = version
    return found[-limit:]


def by_name(version: Version) -> dict[str, list[Item]]:
    items = defaultdict(list)
    for item in version.items:
        items[item.name].append(item)
    return dict(items)
