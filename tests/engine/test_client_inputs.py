"""What vLLM opens to clients when it has a connector. tests/server/ tries them over HTTP."""

import os
from unittest import mock

import pytest

from engines import ROUNDING, Engine, tokens, vllm_is_before
from miniatures import miniature
from prefixstore.common.options import ConnectorOptions
from prefixstore.server.launch.vllm_flags import transfer_config

pytestmark = [pytest.mark.engine, pytest.mark.latest]
B = 640
VISION = {"limit_mm_per_prompt": {"image": 1, "video": 0}}
NIXL = {"kv_connector": "NixlConnector", "kv_role": "kv_consumer"}
OFFLOADER = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both"}


@mock.patch.dict(os.environ)  # for NIXL, vLLM sets a cache layout there, which servers inherit
def allowed_inputs(transfer, **options):
    from vllm.config import KVTransferConfig
    from vllm.engine.arg_utils import EngineArgs
    from vllm.renderers import online_renderer
    from vllm.renderers.registry import renderer_from_config

    options["kv_transfer_config"] = transfer and KVTransferConfig(**transfer)
    model = str(miniature("qwen3.5-vision"))
    config = EngineArgs(model, enforce_eager=True, max_model_len=512, **VISION, **options)
    renderer = renderer_from_config(config.create_engine_config())
    takes_ids = getattr(online_renderer, "_has_prompt_token_id_reuse_connector", lambda _: False)
    client_inputs = {
        "embeddings": renderer.model_config.multimodal_config.enable_mm_embeds,
        "token ids": takes_ids(renderer),
    }
    return {name for name, is_open in client_inputs.items() if is_open}


@pytest.mark.parametrize("other", [None, NIXL, OFFLOADER], ids=["alone", "nixl", "offloader"])
def test_clients_may_do_what_they_could_without_us(store, other):
    store.folder.create()
    without_us = allowed_inputs(other)
    assert ("embeddings" in without_us) == (other is not None)
    assert ("token ids" in without_us) == (other is NIXL and not vllm_is_before(36))
    assert allowed_inputs(transfer_config(ConnectorOptions(store.path), other)) == without_us


def test_embeddings_are_open_only_if_asked_for(store, monkeypatch):
    store.folder.create()
    ours = ConnectorOptions(store.path).kv_transfer_config()
    assert allowed_inputs(ours, enable_mm_embeds=True) == {"embeddings"}
    assert allowed_inputs(ours | {"kv_role": "kv_both"}) == set()
    monkeypatch.setattr("sys.argv", ["vllm", "serve", "model", "--enable_mm_embeds"])
    assert allowed_inputs(ours | {"kv_role": "kv_both"}, enable_mm_embeds=True) == {"embeddings"}


def test_every_renderer_is_one_of_ours():
    from vllm.renderers.registry import RENDERER_REGISTRY

    import prefixstore.connector  # noqa: F401

    modules = {module for module, _ in RENDERER_REGISTRY.renderers.values()}
    assert modules == {"prefixstore.compat.renderers"}
    assert RENDERER_REGISTRY.load_renderer_cls("mistral").__name__ == "MistralRenderer"


def beside_a_consumer(ours):
    other = {"kv_connector": "OtherConnector", "kv_connector_module_path": "other_connector"}
    options = ConnectorOptions.parse(ours["kv_connector_extra_config"])
    return transfer_config(options, other | {"kv_role": "kv_consumer"})


@pytest.mark.skipif(vllm_is_before(35), reason="this vLLM has no such field")
def test_a_position_delta_spoils_no_other_answer_and_zero_costs_no_caching(tmp_path, monkeypatch):
    victim = tokens(B + 4, "victim")

    def ask(prompt, **params):
        return engine.ask(prompt, max_tokens=1, extra_args={"kv_transfer_params": params})

    def after(**params):
        engine.forget()
        ask([*victim[:B], 7], **params)
        return ask(victim)

    shift, remote = {"mrope_position_delta": -B // 2}, {"do_remote_prefill": True}
    with Engine("qwen3.5-vision", tmp_path, wrap=beside_a_consumer, **VISION) as engine:
        right, cold = after(), engine.cold(victim, max_tokens=1)
        assert (right.cached, right.distance(cold) < ROUNDING) == (B, True)
        for harmless in (after(**shift), after(mrope_position_delta=0, **remote)):
            assert (harmless.cached, harmless.same(right)) == (B, True)
        counted = engine.metric("misses", "reason").total(), engine.metric("own_tokens", "engine")
        kept_apart = after(**shift, **remote)
        assert engine.metric("misses", "reason").total() == counted[0] + 2  # both are clients'
        assert engine.metric("own_tokens", "engine") == counted[1]
        assert (kept_apart.cached, kept_apart.same(cold)) == (0, True)
        assert ask([*victim[:B], 8], **shift, **remote).cached == B

        monkeypatch.setattr(
            "prefixstore.compat.client_inputs.contain_position_delta", lambda _: None
        )
        spoilt = after(**shift)
        assert (spoilt.cached, spoilt.same(right)) == (B, False)
