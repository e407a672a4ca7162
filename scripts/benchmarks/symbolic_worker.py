"""A worker whose pages hold no numbers, but say which tokens they were computed from.

It carries out a step in the order that vLLM's model runner and our worker half do, and raises if a
request would read any page but its own prefix's.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from modelless_setup import PAGE_BYTES, Setup

from prefixstore.protocol.orders import NULL_BLOCK, Orders, Slot, Tier
from prefixstore.store.pages import pages


class WrongStateError(Exception):
    """A request ran on a state that is not that of its own prefix."""


class Page(NamedTuple):
    group: int
    marks: tuple[int | None, ...]
    """For an attention page, the mark of each token so far. For a recurrent one, the last mark."""


class Origin(NamedTuple):
    """Where a state in one of our tiers came from."""

    is_learned: bool
    salt: str | None = None
    """That of the request which it was learned from."""
    revision: str = ""
    """That of a stored one."""


class Chunk(NamedTuple):
    """A request's part in one step."""

    name: str
    marks: Sequence[int]
    salt: str | None
    start: int
    end: int
    is_first: bool
    """Since the request was admitted."""


@dataclass
class _Running:
    tables: list[list[int]]
    column: int
    """The place in its recurrent groups' tables where its state now is."""


def marks_of(tokens: Sequence[int]) -> list[int]:
    """A hash of each prefix: the one at index `n` stands for the first `n` tokens."""
    marks = [0]
    for token in tokens:
        marks.append(hash((marks[-1], token)))
    return marks


class SymbolicWorker:
    def __init__(self, setup: Setup) -> None:
        self._setup, self._groups = setup, setup.fingerprint().groups
        self._recurrent = range(setup.recurrent_groups)
        self._attention = range(setup.recurrent_groups, len(self._groups))
        self._blocks: dict[int, Page | None] = {}
        """vLLM's cache. All groups draw on one pool of blocks."""
        self._tiers: dict[tuple[Tier, int], tuple[Page | None, Origin]] = {}
        self._running: dict[str, _Running] = {}

    def load(self, slot: Slot, tokens: Sequence[int]) -> None:
        """A stored state arrives from disk."""
        marks, block = marks_of(tokens), self._setup.block
        for group, place, offset in pages(self._groups, len(tokens)):
            own = marks[-1:] if group in self._recurrent else marks[1 + place * block :][:block]
            origin = Origin(is_learned=False, revision=slot.revision)
            self._tiers[slot.tier, slot.offset + offset] = Page(group, tuple(own)), origin

    def run(self, scheduled: Any, chunks: Sequence[Chunk], orders: Orders) -> dict[str, Origin]:
        """Returns the requests that got a state from us, and where each state came from."""
        self._follow_tables(scheduled)
        for slot in orders.load:  # until the load ends, its slot holds nothing of use
            for offset in range(slot.offset, slot.end, PAGE_BYTES):
                self._tiers[slot.tier, offset] = None, Origin(is_learned=False)
        self._prepare_blocks(scheduled, chunks)
        hits = self._inject(orders, chunks)
        self._compute(chunks, scheduled.mamba_prefill_checkpoints or {})
        self._learn(orders, chunks)
        return hits

    def _follow_tables(self, scheduled: Any) -> None:
        for name in scheduled.finished_req_ids:
            self._running.pop(name, None)
        for new in scheduled.scheduled_new_reqs:
            self._admit(new.req_id, new.block_ids, new.num_computed_tokens)
        known = scheduled.scheduled_cached_reqs
        for name, blocks, start in zip(
            known.req_ids, known.new_block_ids, known.num_computed_tokens, strict=True
        ):
            if name in getattr(known, "resumed_req_ids", ()):
                self._admit(name, blocks, start)
            elif blocks:
                for table, more in zip(self._running[name].tables, blocks, strict=True):
                    table += more

    def _admit(self, name: str, tables: Sequence[Sequence[int]], start: int) -> None:
        column = (start - 1) // self._setup.recurrent_block
        self._running[name] = _Running([list(each) for each in tables], column)

    def _prepare_blocks(self, scheduled: Any, chunks: Sequence[Chunk]) -> None:
        """What vLLM does before any connector loads: it zeroes, copies, and moves states on."""
        for block in scheduled.new_block_ids_to_zero or ():
            self._blocks[block] = None
        copies = scheduled.kv_cache_block_copies or ()
        self._blocks |= {each[1]: self._blocks.get(each[0]) for each in copies}
        for chunk in chunks:
            running = self._running[chunk.name]
            column = (chunk.end - 1) // self._setup.recurrent_block
            if 0 <= running.column != column:
                for group in self._recurrent:
                    table = running.tables[group]
                    self._blocks[table[column]] = self._blocks.get(table[running.column])
            running.column = column

    def _inject(self, orders: Orders, chunks: Sequence[Chunk]) -> dict[str, Origin]:
        for source, target in orders.promote:
            for offset in range(0, source.size, PAGE_BYTES):
                held = self._tiers[source.tier, source.offset + offset]
                self._tiers[target.tier, target.offset + offset] = held
        if not orders.inject:
            return {}
        owners = self._owners([each for each in chunks if each.is_first])
        hits = {}
        for tier, offset, _, blocks in orders.inject:
            page, origin = self._tiers[tier, offset]
            for block in blocks:
                self._blocks[block] = page
                hits[owners[block].name] = origin
        return hits

    def _compute(self, chunks: Sequence[Chunk], checkpoints: Mapping[int, Any]) -> None:
        """A layer writes all of a step's keys before any request reads them. A recurrent state is
        read first, and then written."""
        for chunk in chunks:
            self._write_attention(chunk)
        for chunk in chunks:
            self._check_attention(chunk)
            self._check_recurrent(chunk)
        for chunk in chunks:
            running = self._running[chunk.name]
            for group in self._recurrent:
                block = running.tables[group][running.column]
                self._blocks[block] = Page(group, (chunk.marks[chunk.end],))
                if checkpoint := checkpoints.get(group, {}).get(chunk.name):
                    tokens, block = checkpoint[:2]
                    self._blocks[block] = Page(group, (chunk.marks[chunk.start + tokens],))

    def _write_attention(self, chunk: Chunk) -> None:
        size = self._setup.block
        for group in self._attention:
            table = self._running[chunk.name].tables[group]
            for place in range(chunk.start // size, (chunk.end - 1) // size + 1):
                first, end = max(chunk.start, place * size), min(chunk.end, (place + 1) * size)
                before = self._marks_in(table[place], group) + (None,) * size
                marks = (*before[: first % size], *chunk.marks[first + 1 : end + 1])
                self._blocks[table[place]] = Page(group, marks + before[len(marks) : size])

    def _check_attention(self, chunk: Chunk) -> None:
        size = self._setup.block
        for group in self._attention:
            window, table = self._groups[group].window, self._running[chunk.name].tables[group]
            oldest = max(0, chunk.start - window + 1) if window else 0
            for place in range(oldest // size, (chunk.end - 1) // size + 1):
                first, end = max(oldest, place * size), min(chunk.end, (place + 1) * size)
                found = self._marks_in(table[place], group)[first % size :][: end - first]
                if found != tuple(chunk.marks[first + 1 : end + 1]):
                    raise WrongStateError(f"Attention block {place} of {_described(chunk)}")

    def _check_recurrent(self, chunk: Chunk) -> None:
        running = self._running[chunk.name]
        for group in self._recurrent:
            block = running.tables[group][running.column]
            is_right = not chunk.start or self._marks_in(block, group) == (
                chunk.marks[chunk.start],
            )
            if block == NULL_BLOCK or not is_right:
                raise WrongStateError(f"The recurrent state of {_described(chunk)}")

    def _learn(self, orders: Orders, chunks: Sequence[Chunk]) -> None:
        for captured, slot in orders.learn:
            group, last = captured[-1]
            paused = [each for each in chunks if self._last_block(each, group) == last]
            if not paused:
                raise WrongStateError("A state is captured where no request has paused.")
            salt = paused[0].salt
            for number, (_, block) in enumerate(captured):
                held = self._blocks.get(block), Origin(is_learned=True, salt=salt)
                self._tiers[slot.tier, slot.offset + number * PAGE_BYTES] = held

    def _last_block(self, chunk: Chunk, group: int) -> int:
        running = self._running[chunk.name]
        is_recurrent = group in self._recurrent
        place = running.column if is_recurrent else (chunk.end - 1) // self._setup.block
        return running.tables[group][place]

    def _owners(self, chunks: Sequence[Chunk]) -> dict[int, Chunk]:
        """A block belongs to the first request that has it. Later ones only share it."""
        return {
            block: chunk
            for chunk in reversed(chunks)
            for table in self._running[chunk.name].tables
            for block in table
        }

    def _marks_in(self, block: int, group: int) -> tuple[int | None, ...]:
        page = self._blocks.get(block)
        return page.marks if page is not None and page.group == group else ()


def _described(chunk: Chunk) -> str:
    return f"request {chunk.name} is wrong, in its chunk from token {chunk.start} to {chunk.end}."
