"""What `prefixstore serve --learn` gives an engine: vLLM's default memory, our worker class, CUDA
graphs, a learned hit and a kept one. On the cuda lane, it is rehearsed."""

import os
from importlib.util import find_spec

import pytest

from engines import FAULT, ROUNDING, USUAL, Engine, tokens
from prefixstore.client import learned_prefixes
from prefixstore.protocol.channel import sockets_on

ARGS = {
    "kv_cache_memory_bytes": USUAL,
    "gpu_memory_utilization": USUAL,
    "enforce_eager": False,
    "max_num_seqs": 32,
}
if IS_REHEARSAL := bool(os.environ.get("LANE_CUDA")):
    from portable import ENGINE_ARGS

    ARGS |= ENGINE_ARGS

pytestmark = [pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")]
if not IS_REHEARSAL:
    pytestmark.append(pytest.mark.gpu)


@pytest.fixture
def rehearsed(monkeypatch):
    """Without a GPU there are no graphs, no profile of its memory, and no tier by default."""
    if not IS_REHEARSAL:
        return {}, {}
    from prefixstore.worker.kernel import KernelCopier

    monkeypatch.setattr("prefixstore.connector.worker_half.make_copier", KernelCopier)
    profile = "vllm.v1.worker.cpu_worker.CPUWorker.determine_available_memory"
    monkeypatch.setattr(profile, lambda _: 2**24)
    small = {"enforce_eager": True, "gpu_memory_utilization": 0.05, "max_model_len": 512}
    return {"device_budget": 2**20}, small | {
        "max_num_seqs": 4,
        "enable_extensible_kv_cache": False,
    }


def test_a_learned_hit_and_a_kept_one_come_from_the_device(model, tmp_path, rehearsed):
    budgets, changes = rehearsed
    length, wrong_by = (32, ROUNDING) if IS_REHEARSAL else (448, FAULT)
    request, worker = tokens(length + 1, "serving"), "prefixstore.compat.worker.Worker"
    store, options = tmp_path / "store", ARGS | changes
    with Engine(model, store, budgets, learn=True, worker_cls=worker, **options) as engine:

        def assert_hits_from_the_device(name):
            before = engine.metric("hits", "prompt")
            hit = engine.ask(request)  # one new token, so a full graph runs it
            assert (hit.cached, engine.metric("hits", "prompt") - before) == (length, {name: 1})
            assert hit.distance(cold) < ROUNDING
            assert engine.metric("bytes", "tier")["device"] >= learned.bytes

        cold = engine.cold(request)
        engine.learn(request[:length])
        engines = sockets_on(engine.store.folder)
        (learned,) = learned_prefixes.list_learned(engines, str)
        assert_hits_from_the_device("(learned)")

        source = learned_prefixes.show(engine.store, engines, learned.id, str).source
        engine.api.register(engine.llm, source, name="kept")  # as `keep` and the keeper would
        assert_hits_from_the_device("kept")
        with engine.zeroed("kept", "recurrent"):
            assert engine.ask(request).distance(cold) > wrong_by
