"""Beside a connector that really saves and loads."""

import pytest

from engines import FAULT, Engine, tokens
from prefixstore.common.errors import UsageError
from prefixstore.common.options import ConnectorOptions
from prefixstore.server.launch.vllm_flags import transfer_config
from prefixstore.worker.layout import CacheLayout

pytestmark = [pytest.mark.engine, pytest.mark.latest]
OTHER = {
    "kv_connector": "OtherConnector",
    "kv_connector_module_path": "other_connector",
    "kv_role": "kv_both",
}
CONVERSATION = tokens(700, "conversation")
ONE = {"max_tokens": 1}


def as_printed(ours):
    return transfer_config(ConnectorOptions.parse(ours["kv_connector_extra_config"]), OTHER)


def in_vllms_own(ours):
    return {k: v for k, v in as_printed(ours).items() if k != "kv_connector_module_path"}


@pytest.fixture
def other():
    import other_connector

    yield other_connector
    other_connector.SAVED.clear()
    other_connector.TO_SAVE.clear()
    other_connector.SETTINGS["is_async"] = False


def offload(engine, other, prompt):
    other.TO_SAVE.add(tuple(prompt))
    engine.ask(prompt, **ONE)
    engine.forget()
    assert tuple(prompt) in other.SAVED


def remote_prefill(engine, prompt):
    return engine.ask(prompt, extra_args={"kv_transfer_params": {"do_remote_prefill": True}}, **ONE)


def test_the_longest_offer_wins_whoever_makes_it(tmp_path, other):
    with Engine("qwen3.5-small", tmp_path, wrap=as_printed, learn=True) as engine:
        offload(engine, other, CONVERSATION[:40])
        offload(engine, other, CONVERSATION[:200])
        engine.register("p", CONVERSATION[:100])
        short, long = [*CONVERSATION[:100], 7, 8], [*CONVERSATION[:200], 7, 8]
        right = engine.cold(long, 40, **ONE), engine.cold(long, **ONE)
        for is_async in (False, True):
            other.SETTINGS["is_async"] = is_async
            hit = engine.assert_exact_hit(short, 100, **ONE)
            with engine.missing("other_connector"):
                theirs = engine.ask(long, **ONE)
            assert theirs.cached == 200
            assert min(map(theirs.distance, right)) < FAULT / 2
            assert engine.ask([*CONVERSATION[:40], 7], **ONE).cached == 40
            with engine.missing("other_connector"):
                assert remote_prefill(engine, short).cached == 40
        assert not engine.learner.states.by_id
        with engine.zeroed("p", "recurrent"):
            assert engine.ask(short, **ONE).distance(hit) > FAULT
        assert engine.blocks_in_use() == 0


def test_the_neighbour_can_save_a_block_before_a_build_zeroes_it(tmp_path, other, monkeypatch):
    events = []
    monkeypatch.setitem(other.SETTINGS, "before_reuse", lambda: events.append("saves"))
    monkeypatch.setattr(CacheLayout, "zero", lambda self, pages: events.append("zeroes"))
    with Engine("llama", tmp_path, wrap=as_printed) as engine:
        engine.register("p", CONVERSATION[:20])
    assert events[:2] == ["saves", "zeroes"]


def test_vllms_own_multiconnector_is_refused_beside_a_cache(tmp_path, other):
    with pytest.raises(UsageError, match="config --args --beside"):
        Engine("llama", tmp_path, wrap=in_vllms_own)
