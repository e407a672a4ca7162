"""Each model family hits exactly, and its output depends on each kind of state it has."""

import pytest

from engines import FAULT, Engine, stored, tokens

pytestmark = pytest.mark.engine
HYBRID = {"attention", "recurrent"}
FAMILIES = {
    "qwen3.5-moe": HYBRID,
    "qwen3.5-vision": HYBRID,
    "qwen3-next": HYBRID,
    "nemotron-h": HYBRID,
    "granite": HYBRID,
    "falcon-h1": HYBRID,
    "lfm2": HYBRID,
    "mamba": {"recurrent"},
    "gemma3": {"attention", "window"},
    "llama": {"attention"},
}
# With prefix caching on, stock vLLM's CPU kernel for these fails on a prompt that crosses a block.
MAMBA2 = {"nemotron-h", "granite", "falcon-h1", "mamba"}


@pytest.mark.parametrize("caching", [True, False], ids=["caching", "no-caching"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_hit_is_exact_and_needs_every_kind_of_state(family, caching, tmp_path):
    blocks = {"mamba_block_size": 128} if family == "mamba" and caching else {}
    with Engine(family, tmp_path, enable_prefix_caching=caching, **blocks) as engine:
        # At 287 tokens, Gemma's window has just left a block.
        for length in (81,) if caching and family in MAMBA2 else (430, 287, 81):
            request = tokens(length + 40, length)
            assert engine.register("p", request[:length]) == length
            engine.assert_exact_hit(request, length)
        engine.forget()
        request = request[: length + 1]
        right = engine.assert_exact_hit(request, length)

        assert {group.kind for group in stored(engine.store, "p")[2].groups} == FAMILIES[family]
        for kind in FAMILIES[family]:
            with engine.zeroed("p", kind):
                wrong = engine.ask(request)
            assert wrong.cached == length
            assert wrong.distance(right) > FAULT, kind


@pytest.mark.xfail(strict=True, raises=IndexError, reason="if this passes, widen the test above")
@pytest.mark.parametrize("family", sorted(MAMBA2))
def test_stock_vllm_crosses_a_block_with_prefix_caching_on(family):
    blocks = {"mamba_block_size": 128} if family == "mamba" else {}
    with Engine(family, enable_prefix_caching=True, **blocks) as stock:
        assert stock.block < 430  # it depends on the CPU
        assert len(stock.ask(tokens(430, 430)).tokens) == 3
