"""Where a page's bytes lie in an engine's cache, whatever its stride order.

Pages are opaque: backends arrange tokens inside them as they please, so only whole pages move.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from prefixstore.protocol.orders import NULL_BLOCK, Pages


@dataclass(frozen=True)
class Layer:
    view: torch.Tensor
    """The engine's view of the layer's cache, with kernel blocks on the first axis."""
    split: int = 1
    """Kernel blocks in one of the scheduler's blocks."""


@dataclass(frozen=True)
class Bank:
    """Equal, evenly spaced runs of bytes that follow each other in a stored page."""

    offset: int
    memory: torch.Tensor
    """A byte view of the cache, indexed by block, run and byte."""

    @property
    def size(self) -> int:
        return int(self.memory.shape[1] * self.memory.shape[2])

    def part(self, page: torch.Tensor) -> torch.Tensor:
        return page[self.offset : self.offset + self.size].view(self.memory.shape[1:])


class CacheLayout:
    def __init__(self, groups: Sequence[Sequence[Layer]]) -> None:
        self.banks = [list(_banks(layers)) for layers in groups]
        self.page_bytes = [sum(bank.size for bank in banks) for banks in self.banks]
        self.device: torch.device = groups[0][0].view.device

    def gather(self, pages: Pages, memory: torch.Tensor) -> None:
        """Copy these pages into a slot. On CUDA this is only queued, on the current stream."""
        for group, block in pages:
            for bank in self.banks[group]:
                source = bank.memory[block]
                source = torch.zeros_like(source) if block == NULL_BLOCK else source
                bank.part(memory).copy_(source, non_blocking=True)
            memory = memory[self.page_bytes[group] :]

    def zero(self, pages: Pages) -> None:
        for group, block in pages:
            for bank in self.banks[group]:
                bank.memory[block].zero_()


def memory_order(layer: Layer) -> str:
    """The layer's axes from outermost to innermost, with their sizes, for the fingerprint."""
    return " ".join(f"{axis}:{size}" for _, size, axis in _axes(layer))


def _axes(layer: Layer) -> list[tuple[int, int, int]]:
    view = layer.view
    sizes = (layer.split, *view.shape[1:])
    axes = [(view.stride(i) * view.element_size(), n, i) for i, n in enumerate(sizes) if n > 1]
    return sorted(axes, reverse=True)


@dataclass(frozen=True)
class _Runs:
    storage: int
    blocks: int
    block_stride: int
    length: int
    start: int = 0
    count: int = 1
    spacing: int = 0

    def extended(self, run: "_Runs") -> "_Runs | None":
        spacing = self.spacing or run.start - self.start
        alike = replace(self, start=run.start, count=1, spacing=0) == run
        if alike and spacing > 0 and run.start == self.start + self.count * spacing:
            return replace(self, count=self.count + 1, spacing=spacing)
        return None


def _runs(layer: Layer) -> Iterator[_Runs]:
    view, axes = layer.view, _axes(layer)
    item = length = view.element_size()
    while axes and axes[-1][0] == length:
        length *= axes.pop()[1]
    for steps in itertools.product(*(range(0, stride * n, stride) for stride, n, _ in axes)):
        yield _Runs(
            view.untyped_storage().data_ptr(),
            view.shape[0] // layer.split,
            view.stride(0) * item * layer.split,
            length,
            view.storage_offset() * item + sum(steps),
        )


def _banks(layers: Sequence[Layer]) -> Iterator[Bank]:
    merged: list[tuple[_Runs, torch.Tensor]] = []
    for layer in layers:
        for run in _runs(layer):
            if merged and (longer := merged[-1][0].extended(run)):
                merged[-1] = (longer, layer.view)
            else:
                merged.append((run, layer.view))
    offset = 0
    for runs, view in merged:
        memory = torch.empty(0, dtype=torch.uint8, device=view.device).set_(
            view.untyped_storage(),
            runs.start,
            (runs.blocks, runs.count, runs.length),
            (runs.block_stride, runs.spacing or runs.length, 1),
        )
        yield Bank(offset, memory)
        offset += runs.count * runs.length
