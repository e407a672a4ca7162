"""Under VLLM_BATCH_INVARIANT, a hit changes no bit of an answer.

vLLM replaces torch's operators for the rest of the process, so this has one of its own.
"""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from engines import FAULT, Engine, tokens

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")]
GPU = {"max_model_len": 4096, "kv_cache_memory_bytes": 2**32, "gpu_memory_utilization": 0.1}


def check(model, store):
    with Engine(model, Path(store), **GPU) as engine:
        block, cases = engine.block, []
        for length in (70, 455, block - 30, block, block + 70):
            state = engine.register(str(length), prefix := tokens(length, length))
            assert state % 64 == 0
            assert length - 64 <= state <= length
            cases += [(prefix + tokens(new, new), state) for new in (2, 24, 100, block)]
        cases.append((tokens(block - 30, block - 30) + tokens(31, "one past the block"), 0))
        requests = [request for request, _ in cases]
        cold = [engine.cold(request, max_tokens=8) for request in requests]
        for (request, state), right in zip(cases, cold, strict=True):
            engine.forget()
            hit = engine.ask(request, max_tokens=8)
            assert (hit.cached, hit.same(right)) == (state, True), (len(request), state)
        engine.forget()
        together = engine.ask_all(requests, max_tokens=8)
        assert all(hit.same(right) for hit, right in zip(together, cold, strict=True))
        with engine.zeroed("455", "recurrent"):
            assert engine.ask(requests[5], max_tokens=8).distance(cold[5]) > FAULT


def test_a_hit_is_bit_identical_to_a_cold_prefill_that_never_pauses(model, tmp_path):
    code = "import sys; sys.path[:0] = sys.argv[3:]; from test_batch_invariance import check; "
    words = [sys.executable, "-c", code + "check(*sys.argv[1:3])", model, tmp_path, *sys.path]
    env = os.environ | {"VLLM_BATCH_INVARIANT": "1"}
    done = subprocess.run(words, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
