"""NVFP4 pages, as vLLM lays them out. Its kernels need a Blackwell GPU, so no model runs."""

import sys
from unittest import mock

import pytest
import torch

from copies import gathered
from engines import vllm_is_before
from prefixstore.protocol.orders import PageCopy
from prefixstore.worker.copier import BulkCopier
from prefixstore.worker.layout import CacheLayout
from prefixstore.worker.tiers import Tiers

pytestmark = [
    pytest.mark.engine,
    pytest.mark.latest,
    pytest.mark.skipif(vllm_is_before(36), reason="needs vLLM 0.36 or later"),
]
BLOCKS, BLOCK, HEADS, HEAD_SIZE = 4, 64, 2, 128


@pytest.fixture
def backend(monkeypatch):
    """vLLM's module, which imports FlashInfer's kernels though nothing here calls them."""
    from vllm.utils.flashinfer import has_flashinfer

    if not has_flashinfer():
        for name in ("flashinfer", "flashinfer.decode", "flashinfer.prefill", "flashinfer.utils"):
            monkeypatch.setitem(sys.modules, name, mock.MagicMock())
    from vllm.v1.attention.backends import flashinfer

    return flashinfer


@pytest.mark.parametrize("split", [1, 4], ids=["whole blocks", "kernel blocks"])
@pytest.mark.parametrize("order", ["LBHNC", "LBNHC"])
def test_a_copy_carries_a_pages_data_and_its_scales(backend, order, split):
    from vllm.v1 import kv_cache_interface as caches
    from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

    from prefixstore.compat.engine import cache_groups
    from prefixstore.compat.fingerprint import cache_layers

    shape = {"block_size": BLOCK, "num_kv_heads": HEADS, "head_size": HEAD_SIZE}
    plain = caches.AttentionSpec(**shape, dtype=torch.uint8, kv_quant_mode=caches.KVQuantMode.NVFP4)
    spec = backend.FlashInferBackend.customize_spec(plain)
    page = spec.page_size_bytes
    raw = torch.randint(-128, 128, (BLOCKS * page,), dtype=torch.int8)
    placement = caches.KVCacheTensor(len(raw), ["layer"], len(raw), page)
    (view,) = caches.create_kv_cache_views(
        raw, spec, BLOCKS, caches.KVCacheLayout[order], placement, BLOCK // split
    )
    layers = {"layer": FullAttentionManager.layer_config(spec)}
    config = caches.KVCacheConfig(BLOCKS, [], [caches.KVCacheGroup.from_layers(layers)])
    (group,) = cache_groups(config)
    layout = CacheLayout([cache_layers(group, {"layer": view})])

    def as_the_kernels_read(block):
        data, scales, _ = backend._nvfp4_kv_views(view, HEADS, HEAD_SIZE)
        parts = (
            each.view(torch.uint8)[block * split : (block + 1) * split] for each in data + scales
        )
        return torch.cat([each.flatten() for each in parts])

    assert (group.kind, layout.page_bytes) == ("attention", [page])
    assert not torch.equal(as_the_kernels_read(1), as_the_kernels_read(3))
    tiers = Tiers(torch.device("cpu"), 0, page)
    tiers.slabs["host"].copy_(gathered(layout, [(0, 1)]))
    BulkCopier(layout, tiers)([PageCopy("host", 0, 0, [3])])
    assert torch.equal(as_the_kernels_read(1), as_the_kernels_read(3))
    tiers.close()
