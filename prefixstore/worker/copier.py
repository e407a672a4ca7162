"""Running a step's plan: one kernel launch on CUDA, bulk copies on CPU or without pinned memory."""

from collections.abc import Callable, Sequence

from prefixstore.protocol.orders import PageCopy
from prefixstore.worker.layout import CacheLayout
from prefixstore.worker.tiers import Tiers

Copier = Callable[[Sequence[PageCopy]], None]


def make_copier(layout: CacheLayout, tiers: Tiers) -> Copier:
    if not tiers.pins_memory:
        return BulkCopier(layout, tiers)
    from prefixstore.worker.kernel import KernelCopier

    return KernelCopier(layout, tiers)


class BulkCopier:
    """One strided copy moves all of a block's layers."""

    def __init__(self, layout: CacheLayout, tiers: Tiers) -> None:
        self._banks = layout.banks
        self._slabs = tiers.slabs

    def __call__(self, copies: Sequence[PageCopy]) -> None:
        for tier, offset, group, blocks in copies:
            page = self._slabs[tier][offset:]
            for bank in self._banks[group]:
                source = bank.part(page).to(bank.memory.device)  # crosses the bus only once
                for block in blocks:
                    bank.memory[block].copy_(source)
