"""A profile: the share of an in-process engine's time that the connector's hooks take.

    python scripts/benchmarks/overhead.py MODEL

cProfile slows Python and not the model's kernels, so these shares are upper bounds.
"""

import cProfile
import os
import pstats
import sys
import tempfile
from typing import Any

from serving import CONCURRENCY, tokens

from prefixstore import PrefixStore

BATCHES = 20


def main(model: str, store: PrefixStore) -> None:
    from vllm import LLM, SamplingParams

    from prefixstore.connector import front

    llm = LLM(
        model,
        kv_transfer_config=store.config(),
        enforce_eager=True,
        max_model_len=2048,
        kv_cache_memory_bytes=2**29,
        gpu_memory_utilization=0.1,
    )
    store.register(llm, {"prompt_token_ids": (prefix := tokens(455, 0))}, name="p")
    for title, start in (("hits at 455 + 24", prefix), ("unmatched, 24 tokens", [])):
        warm_up, *batches = (
            [start + tokens(24) for _ in range(CONCURRENCY)] for _ in range(BATCHES + 1)
        )
        llm.generate(warm_up, SamplingParams(max_tokens=1), use_tqdm=False)
        profile = cProfile.Profile()
        for prompts in batches:
            with profile:
                outputs = llm.generate(prompts, SamplingParams(max_tokens=1), use_tqdm=False)
            assert {each.num_cached_tokens for each in outputs} == {len(start)}
        stats: Any = pstats.Stats(profile)
        ours = sum(
            times[3]
            for (file, *_), (*_, callers) in stats.stats.items()
            for caller, times in callers.items()
            if file == front.__file__ != caller[0]
        )
        total, requests = stats.total_tt, BATCHES * CONCURRENCY
        print(f"{title}: {1000 * total / requests:.1f} ms a request")
        print(f"  hooks: {ours / total:.2%}, {1e6 * ours / requests:.0f} us a request")


if __name__ == "__main__":
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], PrefixStore(scratch))
