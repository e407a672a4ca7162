"""Set-ups that take other branches on CUDA."""

from engines import ROUNDING, stored, tokens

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
    with start(speculative_config={"method": "mtp", "num_speculative_tokens": 1}) as engine:
        engine.register("p", request[:11])
        right = engine.assert_exact_hit(request, 11, max_tokens=3)
        with engine.zeroed("p", "recurrent"):
            assert engine.ask(request, max_tokens=1).distance(right) > ROUNDING


def test_an_fp8_cache(start, monkeypatch):
    import portable
    from vllm.platforms import current_platform
    from vllm.platforms.interface import DeviceCapability

    if portable.REHEARSAL:  # the Triton backend takes FP8 from this capability on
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
