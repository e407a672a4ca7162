"""Synthetic caches in every stride order, and what plain indexing says a copy should do."""

import math

import torch

from prefixstore.protocol.orders import PageCopy
from prefixstore.worker.layout import CacheLayout, Layer
from prefixstore.worker.tiers import Tiers

ORDERS = ("LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC")
BLOCKS = 6


def cache(order, split, device, tokens=8, channels=16):
    """One allocation, and each layer's [kernel block, head, token, channel] view of it."""
    sizes = {"L": 3, "B": BLOCKS * split, "H": 2, "N": tokens // split, "C": channels}
    shape = [sizes[axis] for axis in order]
    raw = torch.randint(-30000, 30000, (math.prod(shape),), dtype=torch.int16, device=device)
    return raw, list(raw.view(shape).permute([order.index(axis) for axis in "LBHNC"]))


def gathered(layout, pages):
    shard = torch.empty(sum(layout.page_bytes[group] for group, _ in pages), dtype=torch.uint8)
    layout.gather(pages, shard)
    return shard


def check_copier(make, order, split, device, **shape):
    """Capture pages from one cache and inject them into another, from both tiers."""
    (_, sources), (raw, targets) = (cache(order, split, device, **shape) for _ in range(2))
    groups = ([0, 1], [2])
    source, target = (
        CacheLayout([[Layer(views[i], split) for i in group] for group in groups])
        for views in (sources, targets)
    )
    shard = gathered(source, [(0, 1), (1, 2), (0, 3)])
    tiers = Tiers(torch.device(device), len(shard) + 256, len(shard))
    tiers.slabs["host"].copy_(shard)
    tiers.slabs["device"][256:].copy_(shard)
    first, second = source.page_bytes
    plan = [
        PageCopy("host", 0, 0, [5, 0]),
        PageCopy("device", 256 + first, 1, [1, 2, 4]),
        PageCopy("device", 256 + first + second, 0, [3]),
    ]

    untouched = raw.clone()
    for copy, origin in zip(plan, (1, 2, 3), strict=True):
        for layer in groups[copy.group]:
            for block in copy.blocks:
                page = sources[layer][origin * split : (origin + 1) * split]
                targets[layer][block * split : (block + 1) * split] = page
    expected = raw.clone()
    raw.copy_(untouched)
    assert not torch.equal(raw, expected)

    copier = make(target, tiers)
    copier(plan)
    assert torch.equal(raw, expected)
    tiers.close()
    return copier
