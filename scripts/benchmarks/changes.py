"""What a change to a store costs, and what it costs a server.

    PYTHONPATH=scripts python scripts/benchmarks/changes.py [JOB...]

The jobs are notice, behind, pull, live, commands and memory. The last three start vLLM on a seeded
miniature. Large stores are filled with made-up prompts of 2 KB and 455 tokens, whose states all
have the same bytes.
"""

import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil
from offline import run
from serving import register, spread, tokens

import miniatures
from prefixstore import PrefixStore
from prefixstore.client.frontends.client import Client
from prefixstore.client.frontends.live_engine import find_engine
from prefixstore.common.options import ConnectorOptions
from prefixstore.engine.states.watcher import Watcher
from prefixstore.prompts.prompt import Prompt
from prefixstore.server.launch.process import private_server
from prefixstore.server.launch.target import connector_arguments
from prefixstore.store import records
from prefixstore.store.bundles.push import push
from prefixstore.store.pages import shard_bytes
from prefixstore.store.records import Binding, Built, Fingerprint, Group, State
from prefixstore.store.store import Store
from synthetic import MadeUp, commit

MIB = 2**20
ARGS = ["--enforce-eager", "--max-model-len", "2048", "--gpu-memory-utilization", "0.1"]
ARGS += ["--kv-cache-memory-bytes", str(512 * MIB), "--max-num-batched-tokens", "2048"]


def engine_of(size: int) -> Fingerprint:
    return Fingerprint({}, (Group("recurrent", 0, size),), 1, 0)


def made_up(name: str, engine: Fingerprint, shard: bytes) -> MadeUp:
    rng = random.Random(name)
    prompt = Prompt(name, json.dumps({"prompt": rng.randbytes(1000).hex()}), common=True)
    packed = records.pack_tokens([rng.randrange(300, 30000) for _ in range(5)] * 91)
    states = (records.state_id(engine.id, "", packed),)
    renderer, stops = records.digest(b""), (records.Stop("the whole prompt", "x" * 30),)
    binding = Binding(name, prompt.source, engine.id, renderer, "", states, False, 0, stops)
    return MadeUp(prompt, binding, engine, {packed: [shard]})


def fill(store: Store, number: int, engine: Fingerprint, stem: str = "filler") -> None:
    first = made_up(f"{stem}0", engine, bytes(shard_bytes(engine.groups, 455)))
    commit(store, [first])
    shards = first.states()[0].shards
    for start in range(1, number, 5000):
        with store.write() as txn:
            for n in range(start, min(start + 5000, number)):
                prompt, binding, _, (packed,) = made_up(f"{stem}{n}", engine, b"")
                txn.put_prompt(prompt)
                txn.put_built(Built(binding, engine, (State(engine.id, "", packed, shards),)))
    store.await_servers()


def timed(job: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    job(*arguments)
    return time.perf_counter() - started


@contextmanager
def repeating(job: Callable[[], float], pause: float = 0) -> Iterator[list[float]]:
    """The job's results, from running it again and again in the background."""
    results: list[float] = []
    done = threading.Event()

    def loop() -> None:
        while not done.wait(pause):
            results.append(job())

    (thread := threading.Thread(target=loop)).start()
    try:
        yield results
    finally:
        done.set()
        thread.join()


def notice(folder: Path) -> None:
    """The CPU time that a server's watcher takes to catch up with one new prompt."""
    engine, sides = engine_of(64), []
    for number in (100, 100_000):
        fill(store := Store(folder / str(number)), number, engine)
        sides.append((store, Watcher(store, engine, {"device": 0, "host": 2**30}), list[float]()))
    for repeat in range(51):
        for store, watcher, times in sides:
            prompt, binding, *_ = made = made_up(f"new{repeat}", engine, bytes(64))
            with store.write() as txn:
                txn.put_prompt(prompt)
                txn.put_built(Built(binding, engine, made.states()))
            ready, started = watcher.catalog.census.ready, time.process_time()
            watcher.look()
            times.append(1000 * (time.process_time() - started))
            assert watcher.catalog.census.ready == ready + 1
    (*_, small), (*_, large) = sides
    print(f"noticing a change, ms: {spread(small)} among 100, {spread(large)} among 100,000")
    print(f"ratio: {spread([b / a for a, b in zip(small, large, strict=True)])}")


def behind(folder: Path) -> None:
    """Loads of a 64 MiB state, one after another, while a command runs."""
    store, source, big = Store(folder / "store"), Store(folder / "source"), engine_of(64 * MIB)
    for number in range(33):
        commit(store, [made := made_up(f"big{number}", big, os.urandom(64 * MIB))])
    revision, target = made.states()[0].revision, memoryview(bytearray(64 * MIB))

    def sink(offset: int, chunk: records.Buffer) -> None:
        target[offset : offset + len(chunk)] = chunk

    fill(source, 10_000, engine_of(64))
    push(source, str(folder / "bundle"))
    store.remove(["big0", "big1"])
    for words in (["gc"], ["pull", str(folder / "bundle")]):
        with repeating(lambda: timed(store.read_shard, revision, 0, 64 * MIB, sink)) as loads:
            run(words[0], *words, "--store", store.path)
        print(f"  {len(loads)} loads meanwhile, s: {spread(loads)}")


def pull(folder: Path) -> None:
    source, bundle, ratios = Store(folder / "source"), folder / "bundle", []
    for number in range(8):
        commit(source, [made_up(str(number), engine_of(64 * MIB), os.urandom(64 * MIB))])
    push(source, str(bundle))
    target = folder / "copy"
    copy = partial(subprocess.check_call, ["sh", "-c", 'cp -r "$0" "$1" && sync', bundle, target])
    ours = partial(run, "pull", "pull", bundle, "--store", target)
    jobs: dict[str, Callable[[], object]] = {"cp": copy, "pull": ours}
    for repeat in range(11):
        times = {}
        for name in list(jobs)[:: (-1) ** repeat]:
            os.sync()
            times[name] = timed(jobs[name])
            shutil.rmtree(target)
        print(f"  cp and sync: {times['cp']:.2f} s")
        ratios.append(times["pull"] / times["cp"])
    print(f"pull of 512 MiB: {spread(ratios)} x cp and sync")


@contextmanager
def server(store: Store, family: str = "qwen3.5-small") -> Iterator[Client]:
    store.folder.create()
    words = connector_arguments(ConnectorOptions(store.path, host_budget=64 * MIB), ARGS)
    with private_server(["serve"], str(miniatures.miniature(family)), words) as client:
        yield client


def cached(client: Client, prompt: list[int], salt: str | None = None) -> int:
    body = {"prompt": prompt, "max_tokens": 1, "cache_salt": salt}
    usage = client.post("/v1/completions", body)["usage"]
    return int(usage["prompt_tokens_details"]["cached_tokens"])


def live(folder: Path) -> None:
    small, large, source = (Store(folder / name) for name in ("small", "large", "source"))
    with server(small) as few, server(large) as many:
        engine = find_engine(large.folder, many).facts.fingerprint
        fill(small, 40, engine)
        fill(source, 10_000, engine)
        push(source, str(folder / "bundle"))
        with repeating(lambda: timed(cached, many, tokens(8))) as waits:
            run("pull of 10,000", "pull", folder / "bundle", "--store", large.path)
            (last,) = made_up("filler9999", engine, b"").contents
            seen = [cached(many, [*records.unpack_tokens(last), 7]) == 455]
        print(f"  unrelated requests meanwhile, s: {spread(waits)}")
        for number in range(20):
            register(large, many, {"p": (prefix := tokens(24))})
            seen.append(cached(many, [*prefix, 7], f"{number}") == 24)
            large.remove(["p"])
            seen.append(cached(many, [*prefix, 7], f"{number}") == 0)
        print(f"first requests that saw the change: {sum(seen)} of {len(seen)}")

        for batch in (1, 20):
            times: dict[Store, list[float]] = {small: [], large: []}
            for repeat in range(15):
                for store, client in ((small, few), (large, many))[:: (-1) ** repeat]:
                    new = {f"new{n}": tokens(24) for n in range(batch)}
                    times[store].append(timed(register, store, client, new) / batch)
                    store.remove(new)
            ratios = [b / a for a, b in zip(*times.values(), strict=True)]
            print(f"register {batch} at a time, s each: {spread(times[large])} among 10,000,")
            print(f"  {spread(ratios)} x among 40")

        with repeating(lambda: timed(cached, many, tokens(8))) as alone:
            time.sleep(5)
        with repeating(lambda: timed(cached, many, tokens(8))) as waits:
            took = timed(register, large, many, {f"bulk{n}": tokens(24) for n in range(500)})
        print(f"unrelated requests, s: {spread(alone)} alone,")
        print(f"  {spread(waits)} during a registration of 500 that took {took:.1f} s")


def peak_growth(
    job: Callable[[], object], processes: Callable[[], list[psutil.Process]], pause: float = 0.002
) -> float:
    """MiB by which these processes' resident memory, mapped files included, grew at most."""

    def resident() -> float:
        total = 0
        for process in processes():
            with suppress(psutil.Error):
                total += process.memory_info().rss
        return total / MIB

    before = resident()
    with repeating(resident, pause) as samples:
        job()
    return max(samples, default=before) - before


def commands(folder: Path) -> None:
    from vllm import LLM

    store, model = Store(folder / "store"), miniatures.miniature("qwen3.5-small")
    (file := folder / "p.txt").write_text("Sort the message into refund, delivery or other.")
    again = ["register", str(file), "--store", str(store.path)]
    run("first register", *again, "--model", model, "--", *ARGS)
    with store.read() as txn:
        (engine,) = txn.fingerprints().values()
    fill(store, 100_000, engine)
    for number in range(3):
        run("register, unchanged", *again)
        run("remove", "remove", f"filler{number}", "--store", store.path)
    api = PrefixStore(store.path)
    sizes = {"max_model_len": 2048, "kv_cache_memory_bytes": 512 * MIB}
    config = api.config(host_budget=64 * MIB)
    llm = LLM(
        str(model),
        enforce_eager=True,
        gpu_memory_utilization=0.1,
        kv_transfer_config=config,
        **sizes,
    )
    api.register(llm, {"prompt": "A first build warms the engine up."}, name="first")
    calls: dict[str, Callable[[], object]] = {
        "PrefixStore and config": lambda: PrefixStore(store.path).config(),
        "register, unchanged": lambda: api.register(llm, file),
        "register, new": lambda: api.register(llm, {"prompt": "Another text"}, name="new"),
        "remove": lambda: api.remove("new"),
        "explain": lambda: api.explain(llm, {"prompt": "Some text"}),
        "prompts": api.prompts,
    }
    for name, call in calls.items():
        started, grown = time.perf_counter(), peak_growth(call, lambda: [psutil.Process()], 0.05)
        print(f"API {name}: {time.perf_counter() - started:.2f} s, {grown:.0f} MiB more")


def memory(folder: Path) -> None:
    """A live build of 1,024 tokens on an attention-only model that keeps 160 KiB for each."""
    wide = {"num_hidden_layers": 20, "num_attention_heads": 32, "num_key_value_heads": 32}
    miniatures.FAMILIES["llama-wide"] = ("LlamaForCausalLM", wide | {"head_dim": 64})
    with server(store := Store(folder / "store"), "llama-wide") as client:
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        for _ in range(3):
            cached(client, tokens(1024))  # so that the cache and the activations are resident
        for name in "abc":
            build = partial(register, store, client, {name: tokens(1024)})
            grown, (info, *_) = (
                peak_growth(build, lambda: family),
                PrefixStore(store.path).prompts(),
            )
            print(f"a state of {info.bytes / MIB:.0f} MiB: {grown:.0f} MiB more in all processes")


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (notice, behind, pull, live, memory, commands)}
    for wanted in sys.argv[1:] or jobs:
        with tempfile.TemporaryDirectory() as scratch:
            jobs[wanted](Path(scratch))
