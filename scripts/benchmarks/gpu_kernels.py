"""Where a request's time goes on a GPU, by kind of kernel: for a miss, a hit and the suffix alone.

python scripts/benchmarks/gpu_kernels.py MODEL

The engine runs in this process with vLLM's defaults, so no front end is paid for.
"""

import os
import re
import statistics
import sys
import tempfile
import time
from collections import Counter
from typing import Any

from workloads import random_tokens

from prefixstore import PrefixStore

PREFIX_TOKENS, NEW_TOKENS, REPEATS = 455, 24, 5
# Each burst is four full steps of an H100's 8,192 tokens.
STEP_TOKENS, BURST_TOKENS = 8192, 4 * 8192
KINDS = {
    "our copy": "scatter_pages",
    "zeroing": "zero_kv|_zero_",
    "DeltaNet": "chunk_|recompute_w|solve_tril|merge_|delta_rule|Delta|gdn|l2norm|conv1d|post_conv",
    "attention": "flash|Flash|reshape_and_cache",
    "matrix products": "nvjet|gemm|cutlass|cublas|xmma",
}


def burst(llm: Any, prefix: list[int], cached: int) -> tuple[int, float]:
    """The number of requests, and the seconds from their first step to their last."""
    from vllm import SamplingParams

    engine, sampling = llm.llm_engine, SamplingParams(max_tokens=1, temperature=0, detokenize=False)
    count = BURST_TOKENS // (len(prefix) + NEW_TOKENS - cached)
    for number in range(count):
        prompt = {"prompt_token_ids": prefix + random_tokens(NEW_TOKENS)}
        engine.add_request(str(number), prompt, sampling)
    began, found = time.perf_counter(), set()
    while engine.has_unfinished_requests():
        found |= {output.num_cached_tokens for output in engine.step()}
    if found != {cached}:
        raise RuntimeError(f"Requests hit {sorted(found)} tokens, and not {cached}.")
    return count, time.perf_counter() - began


def kernel_microseconds(llm: Any, prefix: list[int], cached: int) -> dict[str, float]:
    """For each request, by kind."""
    from torch.profiler import ProfilerActivity, profile

    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        count, _ = burst(llm, prefix, cached)
    totals: Counter[str] = Counter()
    for event in profiler.key_averages():
        kinds = (kind for kind, pattern in KINDS.items() if re.search(pattern, event.key))
        totals[next(kinds, "other")] += event.self_device_time_total
    return {kind: total / count for kind, total in totals.most_common()}


def main(model: str) -> None:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    from vllm import LLM

    with tempfile.TemporaryDirectory() as folder:
        store, prefix = PrefixStore(folder), random_tokens(PREFIX_TOKENS)
        llm = LLM(
            model,
            kv_transfer_config=store.config(),
            worker_cls="prefixstore.compat.worker.Worker",
            max_model_len=4096,
            max_num_batched_tokens=STEP_TOKENS,
            language_model_only=True,
        )
        store.register(llm, {"prompt_token_ids": prefix}, name="prompt")
        arms = {"miss": (random_tokens(PREFIX_TOKENS), 0), "hit": (prefix, PREFIX_TOKENS)}
        arms["suffix"] = ([], 0)
        rounds = [
            {name: burst(llm, *arm) for name, arm in arms.items()} for _ in range(REPEATS + 1)
        ]
        for name, arm in arms.items():
            wall = statistics.median(each[name][1] / each[name][0] for each in rounds[1:])
            kernels = kernel_microseconds(llm, *arm)
            kinds = ", ".join(f"{kind} {spent:.0f}" for kind, spent in kernels.items())
            print(f"{name}: {wall * 1e6:.0f} us, on the GPU {sum(kernels.values()):.0f}: {kinds}")
        llm.llm_engine.engine_core.shutdown()


if __name__ == "__main__":
    main(sys.argv[1])
