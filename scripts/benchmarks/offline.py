"""Figures that need no engine: python scripts/benchmarks/offline.py lookup|suggest|store"""

import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

from prefixstore.engine.eligibility import Traits
from prefixstore.engine.states.catalog import Catalog
from prefixstore.engine.states.listings import Listing, Stored, Update
from prefixstore.prompts.prompt import Prompt
from prefixstore.store.records import Binding, Fingerprint, Group, digest, pack_tokens, state_id
from prefixstore.store.space import file_bytes
from prefixstore.store.store import Store
from synthetic import MadeUp, commit

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def lookup() -> None:
    """From a request's token list to its state. The prompts share their first 200 tokens."""
    rng = random.Random(0)
    start, jobs = rng.choices(range(50000), k=200), {}

    def look_up_all(catalog: Catalog, requests: list[list[int]]) -> None:
        for request in requests:
            catalog.lookup(pack_tokens(request), len(request), Traits())

    for size in (10, 10_000):
        prefixes = [start + rng.choices(range(50000), k=255) for _ in range(size)]
        catalog = Catalog(
            Update({f"{i}": Listing((f"{i}",))}, {f"{i}": Stored(f"{i}", pack_tokens(p), 1)})
            for i, p in enumerate(prefixes)
        )
        # Through JSON, so that each request has fresh integers, as it has in vLLM.
        hits = [json.loads(json.dumps(rng.choice(prefixes) + start[:24])) for _ in range(500)]
        misses = [rng.choices(range(50000), k=479) for _ in range(500)]
        for kind, requests in (("hit", hits), ("miss", misses)):
            jobs[f"{size:,} prompts, {kind}"] = partial(look_up_all, catalog, requests)
    rounds = [
        {name: timeit.timeit(job, number=4) * 500 for name, job in jobs.items()} for _ in range(15)
    ]
    for name in jobs:
        times = [each[name] for each in rounds]
        print(f"{name}: {statistics.median(times):.1f} us ({min(times):.1f}-{max(times):.1f})")


def run(title: str, *words: object) -> None:
    started = time.perf_counter()
    line = [sys.executable, "-m", "prefixstore_cli", *map(str, words)]
    child = subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    peak = 0
    while child.poll() is None:  # a child's ru_maxrss would start at this process's own peak
        if found := re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{child.pid}/status").read_text()):
            peak = int(found[1])
        time.sleep(0.01)
    if child.returncode:
        sys.exit(f"{title} failed.")
    print(f"{title}: {time.perf_counter() - started:.2f} s, peak {peak / 1024:.0f} MiB", flush=True)


def suggest(folder: Path) -> None:
    """Two hundred 2 KB system prompts under Zipf traffic, and a tenth that share nothing."""
    rng = random.Random(0)
    words = [rng.randbytes(3).hex() for _ in range(5000)]
    systems = [" ".join(rng.choices(words, k=290)) for _ in range(200)]
    weights = [1 / rank for rank in range(1, 201)]
    for requests in (100_000, 1_000_000):
        with (folder / "log").open("w") as log:
            for system in rng.choices(systems, weights, k=requests):
                system = rng.randbytes(1000).hex() if rng.random() < 0.1 else system
                turns = {"system": system, "user": " ".join(rng.choices(words, k=12))}
                messages = [{"role": role, "content": text} for role, text in turns.items()]
                print(json.dumps({"messages": messages}), file=log)
        options = [
            "--model",
            TOKENIZER,
            "--store",
            folder / "none",
            "--output",
            folder / str(requests),
        ]
        run(f"suggest, {requests:,} requests", "suggest", folder / "log", *options)


def store(folder: Path) -> None:
    """Thirty-two states of 64 MiB, the size of a 455-token state of Qwen3.5-4B."""
    size, source = 64 * 2**20, Store(folder / "store")
    engine = Fingerprint({}, (Group("recurrent", 0, size),), 1, 0)
    commits, loads, target = [], [], memoryview(bytearray(size))

    def sink(offset: int, chunk: bytes | memoryview) -> None:
        target[offset : offset + len(chunk)] = chunk

    for number in range(32):
        prompt, tokens = Prompt(str(number), '{"prompt": "x"}'), pack_tokens([number])
        state = state_id(engine.id, "", tokens)
        binding = Binding(
            prompt.name, prompt.source, engine.id, digest(b""), "", (state,), False, 0
        )
        made = MadeUp(prompt, binding, engine, {tokens: [os.urandom(size)]})
        commits.append(timeit.timeit(partial(commit, source, [made]), number=1))
        load = partial(source.read_shard, made.states()[0].revision, 0, size, sink)
        loads.append(timeit.timeit(load, number=1))
    for name, times in (("commit", commits), ("load and verify", loads)):
        median, low, high = (1000 * pick(times) for pick in (statistics.median, min, max))
        print(f"{name} one state: {median:.0f} ms ({low:.0f}-{high:.0f})")
    print(f"file: {file_bytes(source.folder) / (32 * size):.3f} x the states' bytes")
    for words in (["list"], ["verify"], ["verify", "--deep"], ["gc"]):
        run(" ".join(words), *words, "--store", source.path)
    for again in ("", " again"):
        run("push" + again, "push", folder / "bundle", "--store", source.path)
        run("pull" + again, "pull", folder / "bundle", "--store", folder / "replica")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        jobs: dict[str, Callable[[], None]] = {
            "lookup": lookup,
            "suggest": partial(suggest, Path(scratch)),
            "store": partial(store, Path(scratch)),
        }
        for job in sys.argv[1:] or jobs:
            jobs[job]()
