"""Qwen3.8-Flash-Next's compressed keys and its ring of raw ones."""

from engines import USUAL, stored, tokens
from miniatures import miniature

ONE = {"max_tokens": 1}


def test_a_hit_inside_a_compressed_group_is_exact_and_needs_every_cache(start, monkeypatch):
    # The routed experts hold no state, and need vLLM's compiled kernels.
    monkeypatch.setattr(
        "vllm.models.qwen4_exp.nvidia.model.Qwen4ExpSparseMoeBlock.forward",
        lambda self, hidden, *args, **kwargs: self.shared_expert(hidden),
    )
    request = tokens(12, "qwen4")
    with start(model=miniature("qwen4"), attention_backend=USUAL, dtype=USUAL) as engine:
        engine.register("p", request[:7])
        right = engine.assert_exact_hit(request, 7, **ONE)
        groups = stored(engine.store, "p")[2].groups
        assert [group.kind for group in groups] == ["recurrent"] * 3 + ["attention"]
        for number in range(len(groups)):
            with engine.zeroed("p", number):
                wrong = engine.ask(request, **ONE)
            assert (wrong.cached, wrong.same(right)) == (7, False), number
