"""One engine step's copies, for all its requests and layers."""

import math
import sys
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import compress
from typing import NamedTuple

from prefixstore.runtime.residency import Slot, Tier
from prefixstore.store.records import Group
from prefixstore.transfer.pages import pages

NULL_BLOCK = 0
BlockTables = Sequence[Sequence[int]]


class PageCopy(NamedTuple):
    """One stored page, read once and written to every block that needs it."""

    tier: Tier
    offset: int
    group: int
    blocks: list[int]


class Injection(NamedTuple):
    slot: Slot
    tokens: int
    local: int
    """Tokens that the engine's own cache supplied. Their blocks are shared and never written."""
    scheduled: int
    """Tokens that this step computes after the state."""
    tables: BlockTables


class Planner:
    def __init__(self, groups: Sequence[Group], block_sizes: Sequence[int]) -> None:
        """`block_sizes` are the engine's own, which recurrent groups have too."""
        self._recurrent = [group.kind == "recurrent" for group in groups]
        self._block_sizes = block_sizes
        # Steps that end within one such span of tokens end in the same recurrent blocks.
        self._span = math.gcd(*compress(block_sizes, self._recurrent)) or sys.maxsize
        self._pages = lru_cache(maxsize=256)(partial(pages, groups))

    def injection(self, injections: Sequence[Injection]) -> list[PageCopy]:
        alike: dict[tuple[Slot, int, int, int], list[BlockTables]] = defaultdict(list)
        for slot, tokens, local, scheduled, tables in injections:
            alike[slot, tokens, local, (tokens + scheduled - 1) // self._span].append(tables)
        targets: dict[tuple[Tier, int, int], list[int]] = defaultdict(list)
        for (slot, tokens, local, last_span), requests in alike.items():
            end = last_span * self._span + 1
            for group, block, offset in self._pages(tokens, local):
                places = {block}
                if self._recurrent[group]:
                    # If the step runs in a later block, vLLM has already copied the state there,
                    # before it was loaded. So both blocks get it.
                    places = {self._last(group, tokens), self._last(group, end)}
                for place in places:
                    targets[slot.tier, slot.offset + offset, group] += [
                        target for each in requests if (target := each[group][place]) != NULL_BLOCK
                    ]
        return [PageCopy(*source, blocks) for source, blocks in targets.items() if blocks]

    def capture(self, tokens: int, tables: BlockTables) -> list[tuple[int, int]]:
        """The group and block of each page of the state after `tokens` tokens, in shard order."""
        return [
            (group, tables[group][self._last(group, tokens) if self._recurrent[group] else block])
            for group, block, _ in self._pages(tokens, 0)
        ]

    def fresh_blocks(
        self, tables: BlockTables, before: Sequence[int] | None
    ) -> list[tuple[int, int]]:
        """Blocks to zero for a capture, given its tables' lengths a step ago.

        After the first step, vLLM fills a new recurrent block from the previous one.
        """
        return [
            (group, block)
            for group, table in enumerate(tables)
            if before is None or not self._recurrent[group]
            for block in table[before[group] if before else 0 :]
            if block != NULL_BLOCK
        ]

    def _last(self, group: int, tokens: int) -> int:
        return (tokens - 1) // self._block_sizes[group]
