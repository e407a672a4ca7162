"""Which cache pages make up a state, and where each lies in a shard."""

from collections.abc import Sequence
from typing import NamedTuple

from prefixstore.store.records import Group

_KINDS = ("attention", "window", "recurrent")


class Page(NamedTuple):
    group: int
    block: int
    """Its place in a request's block table. 0 for a recurrent page, whose place is the engine's."""
    offset: int


class _Place(NamedTuple):
    """Attention groups take turns, block by block. Each other group's pages lie together."""

    kind: int
    turn: int
    group: int
    block: int


def pages(groups: Sequence[Group], tokens: int, skip: int = 0, start: int = 0) -> list[Page]:
    """The pages of a state of `tokens` tokens, less those wholly inside the first `skip`.

    The shard itself lacks those inside the first `start`, so they take no room in it.
    """
    order = sorted(
        _Place(_KINDS.index(group.kind), block if group.kind == "attention" else 0, i, block)
        for i, group in enumerate(groups)
        for block in _blocks(group, tokens, start)
    )
    found, offset = [], 0
    for _, _, i, block in order:
        group = groups[i]
        if group.kind == "recurrent" or block >= skip // group.block_size:
            found.append(Page(i, block, offset))
        offset += group.page_bytes
    return found


def shard_bytes(groups: Sequence[Group], tokens: int, start: int = 0) -> int:
    return sum(len(_blocks(group, tokens, start)) * group.page_bytes for group in groups)


def _blocks(group: Group, tokens: int, start: int) -> range:
    if group.kind == "recurrent":
        return range(1)
    first = max(start, tokens - group.window) if group.kind == "window" else start
    return range(first // group.block_size, (tokens - 1) // group.block_size + 1)
