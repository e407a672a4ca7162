"""One client's M-RoPE position delta."""

import pytest

from engines import ROUNDING, Engine, tokens

pytestmark = [pytest.mark.engine, pytest.mark.latest]
B = 640


def test_a_position_delta_spoils_no_other_answer(tmp_path, monkeypatch):
    utils = pytest.importorskip("vllm.distributed.kv_transfer.kv_connector.utils")
    if not hasattr(utils, "MROPE_POSITION_DELTA_KEY"):
        pytest.skip("this vLLM has no such field")
    victim = tokens(B + 4, "victim")

    def after(**params):
        engine.forget()
        extra = {"kv_transfer_params": params} if params else None
        engine.ask([*victim[:B], 7], max_tokens=1, extra_args=extra)
        return engine.ask(victim, max_tokens=1)

    shift = {"mrope_position_delta": -B // 2}
    with Engine("qwen3.5-vision", tmp_path, limit_mm_per_prompt={"image": 1, "video": 0}) as engine:
        right, dropped, kept = after(), after(**shift), after(**shift, do_remote_prefill=True)
        assert (right.cached, dropped.cached, kept.cached) == (B, B, 0)
        cold = engine.cold(victim, max_tokens=1)
        assert right.distance(cold) < ROUNDING
        assert dropped.same(right)
        assert kept.same(cold)
        monkeypatch.setattr("prefixstore.connector.front.contain_position_delta", lambda _: None)
        spoilt = after(**shift)
        assert spoilt.cached == B
        assert not spoilt.same(right)
