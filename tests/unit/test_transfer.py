"""Both copy paths against plain torch indexing, and the kernel's build for an H100."""

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.interpreter import InterpretedFunction

from copies import ORDERS, cache, check_copier, gathered
from prefixstore.worker import kernel
from prefixstore.worker.copier import BulkCopier
from prefixstore.worker.layout import CacheLayout, Layer, memory_order


@pytest.fixture(params=["bulk", "kernel"])
def make(request, monkeypatch):
    if request.param == "bulk":
        return BulkCopier
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(kernel, "scatter_pages", InterpretedFunction(kernel.scatter_pages.fn))
    return kernel.KernelCopier


@pytest.mark.parametrize("split", [1, 4], ids=["whole blocks", "kernel blocks"])
@pytest.mark.parametrize("order", ORDERS)
def test_a_plan_writes_its_blocks_and_nothing_else(make, order, split):
    check_copier(make, order, split, "cpu")


def test_pages_of_several_tiles_with_a_ragged_last_one(make):
    copier = check_copier(make, "LBHNC", 1, "cpu", tokens=40, channels=264)
    assert getattr(copier, "alignment", 16) == 16


def test_unaligned_pages_are_copied_without_the_alignment_promise(make):
    copier = check_copier(make, "LHBNC", 1, "cpu", tokens=3, channels=5)
    assert getattr(copier, "alignment", 1) == 1


def test_padding_is_neither_stored_nor_zeroed():
    raw = torch.arange(1, 241, dtype=torch.uint8)
    layout = CacheLayout([[Layer(layer[:, :, :, :25]) for layer in raw.view(2, 3, 1, 1, 40)]])
    assert gathered(layout, [(0, 1)]).tolist() == [*range(41, 66), *range(161, 186)]
    layout.zero([(0, 1)])
    assert int((raw == 0).sum()) == 50


def test_the_fingerprint_tells_apart_orders_that_store_different_bytes():
    orders = {o: memory_order(Layer(cache(o, 4, "cpu")[1][0], 4)) for o in ORDERS}
    assert len({orders[o] for o in ("LBHNC", "LBNHC", "LHBNC")}) == 3
    assert orders["LBHNC"] == orders["BLHNC"]


def test_the_kernel_compiles_for_sm_90_with_128_bit_loads_and_stores():
    signature = {"plan": "*i64", "tiles": "*i64", "most_tiles": "i32"}
    constants = {"TILE": kernel.TILE_BYTES, "ALIGN": kernel.VECTOR_BYTES}
    source = triton.compiler.ASTSource(
        kernel.scatter_pages, signature | dict.fromkeys(constants, "constexpr"), constants
    )
    built = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": kernel.WARPS})
    assert built.asm["cubin"]
    assert "ld.global.v4.b32" in built.asm["ptx"]
    assert "st.global.v4.b32" in built.asm["ptx"]
    assert "global.b8" not in built.asm["ptx"]
