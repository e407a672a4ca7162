"""Official vLLM on a real GPU: CUDA graphs, async scheduling, block zeroing and sleep."""

from importlib.util import find_spec

import pytest

from engines import FAULT, ROUNDING, Engine, stored, tokens

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")]
GPU = {"max_model_len": 4096, "kv_cache_memory_bytes": 2**31, "gpu_memory_utilization": 0.1}
GRAPHS = {"enforce_eager": False, "compilation_config": {"cudagraph_mode": "FULL_AND_PIECEWISE"}}
SETUPS = {
    "eager": {"async_scheduling": False},
    "async": {"async_scheduling": True},
    "graphs": GRAPHS | {"async_scheduling": True},
    "mtp": GRAPHS | {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}},
}


@pytest.mark.parametrize(
    ("setup", "device_budget"),
    [("graphs", "200MiB"), ("async", "0"), ("mtp", "200MiB"), ("eager", "200MiB")],
)
def test_hits_agree_with_cold_prefills(model, tmp_path, setup, device_budget):
    # Room for a few states only, so that slots are reused while steps are in flight.
    budgets = {"device_budget": device_budget, "host_budget": "150MiB"}
    with Engine(model, tmp_path, budgets, **GPU | SETUPS[setup]) as engine:
        block, requests = engine.block, []
        for length in (1, 455, block - 1, block, block + 1, 2 * block):
            prefix = tokens(length, length)
            state = engine.register(str(length), prefix)
            # One new token makes a decode step, which a full CUDA graph runs.
            requests += [(prefix + tokens(new, new), state) for new in (1, 24, block)]
        cold = engine.ask_all(
            [{"prompt_token_ids": r, "cache_salt": f"cold{i}"} for i, (r, _) in enumerate(requests)]
        )
        engine.forget()
        together = engine.ask_all([request for request, _ in requests])
        for (request, state), expected, batched in zip(requests, cold, together, strict=True):
            engine.forget()
            alone = engine.ask(request)
            assert (expected.cached, alone.cached) == (0, state)
            assert batched.cached >= state
            assert max(alone.distance(expected), batched.distance(expected)) < ROUNDING
        for kind in ("recurrent", "attention"):
            with engine.zeroed("455", kind):
                assert engine.ask(requests[3][0]).distance(cold[3]) > FAULT


def test_a_state_is_the_same_after_other_traffic_and_survives_sleep(model, tmp_path):
    request = tokens(479, "sleep")
    with Engine(
        model, tmp_path, {"device_budget": "200MiB"}, enable_sleep_mode=True, **GPU
    ) as engine:
        engine.register("p", request[:455])
        fresh = stored(engine.store, "p")[-1]
        engine.clear()
        engine.ask_all([tokens(1500, seed) for seed in range(200)], max_tokens=1)
        engine.register("p", request[:455])
        assert stored(engine.store, "p")[-1] == fresh

        before = engine.ask(request)
        engine.llm.sleep(level=1)
        engine.llm.wake_up()
        after = engine.ask(request)
        assert (before.cached, after.cached) == (455, 455)
        assert after.same(before)
