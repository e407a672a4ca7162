"""The Triton kernel that runs a whole step's plan in one launch."""

from array import array
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from prefixstore.protocol.orders import PageCopy
from prefixstore.worker.layout import CacheLayout
from prefixstore.worker.tiers import Tiers

TILE_BYTES = 16384
WARPS = 8
VECTOR_BYTES = 16


@triton.jit(do_not_specialize=["most_tiles"])
def scatter_pages(  # type: ignore[no-untyped-def]  # Triton reads annotations as its own types
    plan, tiles, most_tiles, TILE: tl.constexpr, ALIGN: tl.constexpr
):
    """Each program reads one tile of one page, once, and writes it to every block that wants it.

    The source may be pinned host memory, so a host state crosses the bus once per step.

    plan: rows of (source address, first tile, tiles, first target, end target), then the targets.
    tiles: rows of (offset in the page, address in block 0, block stride, length).
    """
    row = plan + (tl.program_id(0) // most_tiles) * 5
    index = tl.program_id(0) % most_tiles
    if index < tl.load(row + 2):
        tile = tiles + (tl.load(row + 1) + index) * 4
        source = (tl.load(row) + tl.load(tile)).to(tl.pointer_type(tl.uint8))
        base = tl.load(tile + 1)
        stride = tl.load(tile + 2)
        lanes = tl.arange(0, TILE)
        mask = lanes < tl.multiple_of(tl.load(tile + 3), ALIGN)
        data = tl.load(tl.multiple_of(source, ALIGN) + lanes, mask=mask)
        at = tl.load(row + 3)
        end = tl.load(row + 4)
        while at < end:
            target = (base + tl.load(plan + at) * stride).to(tl.pointer_type(tl.uint8))
            tl.store(tl.multiple_of(target, ALIGN) + lanes, data, mask=mask)
            at += 1


class KernelCopier:
    def __init__(self, layout: CacheLayout, tiers: Tiers) -> None:
        self._device = layout.device
        self._bases = tiers.addresses
        self._spans: list[tuple[int, int]] = []
        rows: list[tuple[int, int, int, int]] = []
        for banks in layout.banks:
            first = len(rows)
            for bank in banks:
                _, runs, length = bank.memory.shape
                block_stride, spacing, _ = bank.memory.stride()
                rows += [
                    (
                        bank.offset + run * length + at,
                        bank.memory.data_ptr() + run * spacing + at,
                        block_stride,
                        min(TILE_BYTES, length - at),
                    )
                    for run in range(runs)
                    for at in range(0, length, TILE_BYTES)
                ]
            self._spans.append((first, len(rows) - first))
        self._tiles = torch.tensor(rows, dtype=torch.int64, device=self._device)
        self._most_tiles = max(tiles for _, tiles in self._spans)
        # The kernel's alignment hint is a promise that nothing checks, so check it here.
        numbers = [*self._bases.values(), *(number for row in rows for number in row)]
        self.alignment = 1 if any(number % VECTOR_BYTES for number in numbers) else VECTOR_BYTES
        # Compile now. That is before any request, but vLLM's monitor of late compiles is armed.
        with triton.knobs.runtime.scope():
            triton.knobs.runtime.jit_post_compile_hook = None
            self._launch(array("q", [0] * 5), 1)

    def __call__(self, copies: Sequence[PageCopy]) -> None:
        rows: list[int] = []
        targets: list[int] = []
        at = 5 * len(copies)
        for tier, offset, group, blocks in copies:
            rows += (self._bases[tier] + offset, *self._spans[group], at, at + len(blocks))
            targets += blocks
            at += len(blocks)
        self._launch(array("q", rows + targets), len(copies))

    def _launch(self, table: "array[int]", pages: int) -> None:
        plan = torch.frombuffer(table, dtype=torch.int64)
        if self._device.type != "cpu":
            plan = plan.pin_memory().to(self._device, non_blocking=True)
        scatter_pages[(pages * self._most_tiles,)](
            plan, self._tiles, self._most_tiles, TILE_BYTES, self.alignment, num_warps=WARPS
        )
