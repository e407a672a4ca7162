"""Set-ups that take other branches on CUDA."""

import pytest

from engines import ROUNDING, stored, tokens
from prefixstore import PrefixStoreError
from tails import check_a_pause

B = 64


def test_a_match_unit_and_a_hit_across_a_block_leave_vllms_cache_right(start):
    request = tokens(B + 20, "unit")
    with start(prefix_match_unit=16) as engine:
        engine.register("p", request[: B - 9])
        assert engine.ask(request, max_tokens=1).cached == B - 9
        for shared in (B + 16, B):
            follower = [*request[:shared], 7, 8]
            answer = engine.ask(follower, max_tokens=1)
            assert answer.cached == shared
            assert answer.distance(engine.cold(follower, max_tokens=1)) < 0.05
        assert answer.distance(engine.ask([*request[: B - 9], 7, 8], max_tokens=1)) > ROUNDING


def test_mtp(start):
    request = tokens(14, "mtp")
    drafter = {"method": "mtp", "num_speculative_tokens": 1}
    with start(speculative_config=drafter, learn=True) as engine:
        check_a_pause(engine, 32, ROUNDING, rest=5)
        engine.register("p", request[:11])
        right = engine.assert_exact_hit(request, 11, max_tokens=3)
        with engine.zeroed("p", "recurrent"):
            assert engine.ask(request, max_tokens=1).distance(right) > ROUNDING


def test_an_fp8_cache(start, monkeypatch):
    from vllm.platforms import current_platform
    from vllm.platforms.interface import DeviceCapability

    # The Triton backend takes FP8 from this capability on.
    capability = classmethod(lambda cls, device_id=0: DeviceCapability(8, 9))
    monkeypatch.setattr(type(current_platform), "get_device_capability", capability)
    request = tokens(14, "fp8")
    with start(kv_cache_dtype="fp8") as engine:
        engine.register("p", request[:11])
        right = engine.assert_exact_hit(request, 11, max_tokens=2)
        assert "fp8" in stored(engine.store, "p")[2].fields["kv_cache_dtype"]
        for kind in ("attention", "recurrent"):
            with engine.zeroed("p", kind):
                assert engine.ask(request, max_tokens=1).distance(right) > ROUNDING


def test_under_batch_invariance_a_hit_equals_a_cold_prefill_that_never_pauses(start, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    # This would replace torch's operators for good, and vLLM's own layers do without it.
    invariant = "vllm.model_executor.determinism.batch_invariant"
    monkeypatch.setattr(f"{invariant}.init_batch_invariance", lambda: None)
    monkeypatch.setattr(f"{invariant}.get_max_shared_memory_bytes", lambda: 0)
    prefix, one = tokens(B + 9, "invariant"), {"max_tokens": 1}
    with start(block_size=2 * B) as engine:
        assert engine.register("p", prefix) == B
        with pytest.raises(PrefixStoreError, match="multiple of 64"):
            engine.register("short", prefix[: B - 1])
        request = [*prefix, 7]
        hit = engine.ask(request, **one)
        assert (hit.cached, hit.same(engine.cold(request, **one))) == (B, True)
        with engine.missing("unschedulable"):
            assert engine.ask(prefix[: B + 1], **one).cached == 0
        with engine.zeroed("p", "recurrent"):
            assert engine.ask(request, **one).distance(hit) > ROUNDING
