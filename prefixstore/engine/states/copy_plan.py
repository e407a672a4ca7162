"""One engine step's copies, for all its requests and layers."""

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from itertools import compress
from typing import NamedTuple

import msgspec

from prefixstore.protocol.orders import NULL_BLOCK, PageCopy, Pages, Slot, Tier
from prefixstore.store.pages import pages
from prefixstore.store.records import Group

BlockTables = Sequence[Sequence[int]]


class Step(NamedTuple):
    """What the engine has scheduled."""

    tokens: Mapping[str, int]
    """How many each request computes."""
    tables: Callable[[str], BlockTables]
    admitted: Mapping[str, int]
    """The tokens that some cache supplied, for each request in its first step, or in its first
    since it was preempted."""


class Injection(msgspec.Struct, frozen=True, gc=False):
    slot: Slot
    tokens: int
    local_tokens: int
    """Tokens that the engine's own cache supplied. Their blocks are shared and never written."""
    scheduled: int
    """Tokens that this step computes after the state."""
    tables: BlockTables


class CopyPlanner:
    def __init__(self, groups: Sequence[Group], block_sizes: Sequence[int]) -> None:
        """`block_sizes` are the engine's own, which recurrent groups have too."""
        self._recurrent = [group.kind == "recurrent" for group in groups]
        self._windows = [group.window for group in groups]
        self._block_sizes = block_sizes
        # Steps that end within one such span of tokens end in the same recurrent blocks.
        self._span = math.gcd(*compress(block_sizes, self._recurrent)) or sys.maxsize
        self._pages = lru_cache(maxsize=256)(partial(pages, groups))

    def injection(self, injections: Sequence[Injection]) -> list[PageCopy]:
        alike: dict[tuple[Slot, int, int, int], list[BlockTables]] = defaultdict(list)
        for each in injections:
            last_span = (each.tokens + each.scheduled - 1) // self._span
            alike[each.slot, each.tokens, each.local_tokens, last_span].append(each.tables)
        targets: dict[tuple[Tier, int, int], list[int]] = defaultdict(list)
        for (slot, tokens, local_tokens, last_span), requests in alike.items():
            assert local_tokens >= slot.start
            end = last_span * self._span + 1
            for group, block, offset in self._pages(tokens, local_tokens, slot.start):
                places = {block}
                if self._recurrent[group]:
                    # If the step runs in a later block, vLLM has already copied the state there,
                    # before it was loaded. So both blocks get it.
                    places = {self._last(group, tokens), self._last(group, end)}
                for place in places:
                    targets[slot.tier, slot.offset + offset, group] += [
                        target
                        for table in requests
                        if (target := table[group][place]) != NULL_BLOCK
                    ]
        return [PageCopy(*source, blocks) for source, blocks in targets.items() if blocks]

    def capture(self, tokens: int, tables: BlockTables, start: int = 0) -> Pages | None:
        """The pages of the state after `tokens` tokens in shard order, if the tables hold all."""
        found = []
        for group, block, _ in self._pages(tokens, 0, start):
            window, place = self._windows[group], block
            # No later token attends to such a page, and vLLM frees it when the request ends.
            if window and block < (tokens - window + 1) // self._block_sizes[group]:
                found.append((group, NULL_BLOCK))
                continue
            if self._recurrent[group]:
                place = self._last(group, tokens)
            if tables[group][place] == NULL_BLOCK:
                return None
            found.append((group, tables[group][place]))
        return found

    def fresh_blocks(self, tables: BlockTables, before: Sequence[int] | None) -> Pages:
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
