"""Weights that change while the engine runs."""

import pytest
import torch
from safetensors.torch import load_file

from engines import FAULT, Engine, tokens, vllm_is_before
from miniatures import miniature
from prefixstore.common.errors import PrefixStoreError

pytestmark = [pytest.mark.engine, pytest.mark.latest]
REQUEST = tokens(109, "weights")


@pytest.fixture
def engine(tmp_path):
    with Engine("llama", tmp_path) as started:
        started.register("p", REQUEST[:100])
        yield started


def from_a_checkpoint(engine):
    is_packed = not engine.worker.get_model().model.layers[0].mlp.down_proj.weight.numel()
    if is_packed and not vllm_is_before(36):
        pytest.skip("on this CPU vLLM packs the weights, and then refuses to reload them")
    weights = load_file(miniature("llama") / "model.safetensors")
    changed = [(name, -w if "q_proj" in name else w) for name, w in weights.items()]
    return {"weights_iterator": changed}


def in_kernel_format(engine):
    parameters = engine.worker.get_model().named_parameters()
    changed = [(name, -each) for name, each in parameters if "layernorm" in name]
    return {"weights_iterator": changed, "is_checkpoint_format": False}


@pytest.mark.parametrize("new_weights", [from_a_checkpoint, in_kernel_format])
def test_a_reload_stops_the_hits_though_no_sample_sees_it(engine, monkeypatch, new_weights):
    monkeypatch.setattr("prefixstore.connector.weights.WeightWatch.check", lambda *_, **__: None)
    before = engine.assert_exact_hit(REQUEST, 100)
    with torch.no_grad():
        engine.llm.collective_rpc("reload_weights", kwargs=new_weights(engine))
    with engine.missing("weights_changed"):
        after = engine.ask(REQUEST)
    assert after.cached == 0
    assert after.distance(before) > FAULT
    with pytest.raises(PrefixStoreError, match="weights changed"):
        engine.register("q", REQUEST[:50])


def overwrite_embeddings(model):
    """On some CPUs, vLLM packs the other matrices, and no parameter holds them any more."""
    with torch.inference_mode():
        model.model.embed_tokens.weight.data.neg_()


def test_weights_overwritten_in_place_stop_the_hits_at_a_cache_reset(engine):
    engine.llm.apply_model(lambda model: len(list(model.named_parameters())))  # only a look
    engine.assert_exact_hit(REQUEST, 100)
    engine.llm.apply_model(overwrite_embeddings)
    engine.llm.reset_prefix_cache(reset_connector=True)
    with engine.missing("weights_changed"):
        assert engine.ask(REQUEST).cached == 0


def test_weights_overwritten_with_no_warning_never_meet_an_old_state(engine):
    engine.assert_exact_hit(REQUEST, 100)
    engine.llm.apply_model(overwrite_embeddings)
    with pytest.raises(PrefixStoreError, match="weights were changed in place"):
        engine.ask(REQUEST)
