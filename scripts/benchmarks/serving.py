"""Figures from real servers, beyond those of `prefixstore bench`.

    python scripts/benchmarks/serving.py MODEL STORE JOB... [-- VLLM_ARGS]

The jobs are floor, lengths, unmatched, zipf, restart and soak. STORE is a folder for this script:
the thousand prompts that the last three need are built in it once.
"""

import functools
import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

from prefixstore.bench.load import Burst, send, wait_until_at_rest
from prefixstore.client.building import service
from prefixstore.client.frontends.client import Client
from prefixstore.client.frontends.live_engine import find_engine
from prefixstore.common.options import ConnectorOptions
from prefixstore.prompts.prompt import Prompt
from prefixstore.server.launch.process import private_server
from prefixstore.server.launch.target import connector_arguments
from prefixstore.store.bundles.pull import pull
from prefixstore.store.bundles.push import push
from prefixstore.store.garbage import collect
from prefixstore.store.records import Settings
from prefixstore.store.store import Store
from prefixstore.store.summary import summarise

PROMPTS, CONCURRENCY = 1000, 16
# For ratios near 1, which a noisy machine would otherwise drown.
CLOSE_REPEATS = 31
RNG = random.Random(0)


def tokens(length: int, seed: int | None = None) -> list[int]:
    return (RNG if seed is None else random.Random(seed)).choices(range(300, 30000), k=length)


def zipf_requests(number: int) -> list[list[int]]:
    ranks = RNG.choices(range(PROMPTS), [1 / (rank + 1) for rank in range(PROMPTS)], k=number)
    return [tokens(455, rank) + tokens(24) for rank in ranks]


def spread(values: Sequence[float]) -> str:
    """The median and the range. With enough values, also the median's 95% confidence interval."""
    ordered, n = sorted(values), len(values)
    text = f"{statistics.median(values):.3f} ({ordered[0]:.3f}-{ordered[-1]:.3f}"
    if n >= 30:
        outside = int(n / 2 - 0.98 * n**0.5) - 1
        text += f"; 95% {ordered[outside]:.3f}-{ordered[-1 - outside]:.3f}"
    return text + ")"


def burst(server: Client, prompts: list[list[int]]) -> Burst:
    return send(server, prompts, "bench", CONCURRENCY, 1)


def race(number: int, *sides: tuple[Client, list[list[int]]]) -> list[Burst]:
    """One burst for each side. Odd rounds run them backwards, so that none is always first."""
    done = {}
    for server, prompts in sides[:: (-1) ** number]:
        done[server] = burst(server, prompts)
        wait_until_at_rest(server)
    return [done[server] for server, _ in sides]


def metric(server: Client, name: str) -> dict[str, float]:
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = (s for f in families for s in f.samples if s.name == f"vllm:prefixstore_{name}")
    return {s.labels.get("tier") or s.labels.get("reason", ""): s.value for s in samples if s.value}


def resident_mib(server: Client) -> float:
    (parent,) = (p for p in psutil.Process().children() if server.socket in p.cmdline())
    return float(
        sum(p.memory_info().rss for p in (parent, *parent.children(recursive=True))) / 2**20
    )


def register(store: Store, server: Client, prefixes: dict[str, list[int]]) -> None:
    prompts = [
        Prompt(n, json.dumps({"prompt_token_ids": p}), common=True) for n, p in prefixes.items()
    ]
    service.register(
        store, prompts, Settings(), service.OnRunningEngine(find_engine(store.folder, server))
    )


class Jobs:
    def __init__(self, model: str, store: Store, vllm_args: list[str], stack: ExitStack) -> None:
        self._model, self._store, self._stack = model, store, stack
        self._args = [*vllm_args, "--disable-uvicorn-access-log", "--enable-prompt-tokens-details"]

    @contextmanager
    def server(self, store: Store, budget: int | None = None) -> Iterator[Client]:
        store.folder.create()
        options = ConnectorOptions(store.path, host_budget=budget)
        with private_server(["serve"], self._model, connector_arguments(options, self._args)) as it:
            yield it

    @functools.cached_property
    def stock(self) -> Client:
        return self._stack.enter_context(private_server(["serve"], self._model, self._args))

    @functools.cached_property
    def scratch(self) -> tuple[Store, Client]:
        store = Store(Path(self._stack.enter_context(tempfile.TemporaryDirectory())))
        return store, self._stack.enter_context(self.server(store))

    @functools.cached_property
    def budget(self) -> int:
        """Memory for a tenth of the thousand prompts, which are built if need be."""
        if len(self._store.names()) < PROMPTS:
            with self.server(self._store) as server:
                register(self._store, server, {f"{n:04}": tokens(455, n) for n in range(PROMPTS)})
        return sum(each.bytes for each in summarise(self._store)) // 10

    def compare(
        self, title: str, ours: Client, make: Callable[[], list[list[int]]], repeats: int
    ) -> None:
        """The same requests to both servers, in alternating order, after one untimed round."""
        rounds = []
        for repeat in range(repeats + 1):
            prompts = make()
            rounds.append(race(repeat, (self.stock, prompts), (ours, prompts)))
        ratios = [a.seconds / b.seconds for a, b in rounds[1:]]
        sides = [
            f"{len(prompts) * repeats / sum(b.seconds for b in side):.1f}/s with "
            f"{sum(b.cached_tokens for b in side) / len(prompts) / repeats:.0f} cached"
            for side in zip(*rounds[1:], strict=True)
        ]
        print(f"{title}: {spread(ratios)} x stock; stock {sides[0]}, ours {sides[1]}", flush=True)

    def lengths(self) -> None:
        """One token past a block is where stock vLLM has least to lose."""
        store, ours = self.scratch
        block = find_engine(store.folder, ours).facts.fingerprint.block_size
        for length in (16, block + 1, 2560 // block * block + 1, 7680 // block * block + 1, 8000):
            prefix = tokens(length, length)
            register(store, ours, {"p": prefix})

            def make(prefix: list[int] = prefix) -> list[list[int]]:
                return [prefix + tokens(24) for _ in range(CONCURRENCY)]

            for server in (self.stock, ours):
                burst(server, make()[:1])
            self.compare(f"prefix {length}", ours, make, 15 if length < 7000 else 7)

    def floor(self) -> None:
        """Against the suffix alone, with more repeats than `bench` can afford beside stock."""
        store, ours = self.scratch
        register(store, ours, {"p": (prefix := tokens(455, 0))})
        ratios = []
        for repeat in range(CLOSE_REPEATS + 1):
            suffixes = [tokens(24) for _ in range(CONCURRENCY)]
            prompts = [prefix + each for each in suffixes]
            alone, hit = race(repeat, (self.stock, suffixes), (ours, prompts))
            assert hit.cached_tokens == 455 * CONCURRENCY
            ratios.append(alone.seconds / hit.seconds)
        print(f"455 + 24: {spread(ratios[1:])} x the suffix alone", flush=True)

    def unmatched(self) -> None:
        store, ours = self.scratch
        register(store, ours, {"p": tokens(455, 0)})
        self.compare(
            "unmatched", ours, lambda: [tokens(24) for _ in range(CONCURRENCY)], CLOSE_REPEATS
        )

    def zipf(self) -> None:
        with self.server(self._store, 0) as empty:
            burst(empty, [tokens(24) for _ in range(64)])
            without = resident_mib(empty)
        with self.server(self._store, self.budget) as ours:
            burst(ours, [tokens(24) for _ in range(64)])
            extra = resident_mib(ours) - without
            burst(ours, zipf_requests(400))
            self.compare("zipf", ours, lambda: zipf_requests(32), 5)
            used = metric(ours, "bytes")["host"]
            print(f"budget {self.budget / 2**20:.1f} MiB; host tier {used / 2**20:.1f} MiB")
            print(f"resident memory beyond a server with no budget: {extra:.1f} MiB")
            print({name: metric(ours, f"{name}_total") for name in ("evictions", "misses")})

    def restart(self) -> None:
        """Start-up with all the prompts, and with only as many as fit; then the first request."""
        budget, folder = self.budget, Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
        push(self._store, str(folder / "bundle"))
        pull(tenth := Store(folder / "tenth"), str(folder / "bundle"))
        tenth.remove(tenth.names()[PROMPTS // 10 :])
        collect(tenth)
        starts: list[float] = []
        firsts: list[float] = []
        for store in (self._store, tenth, tenth, self._store):
            started = time.perf_counter()
            with self.server(store, budget) as server:
                starts.append(time.perf_counter() - started)
                for _ in range(3):
                    burst(server, [tokens(24)])  # a warm engine, that has not seen the prompt
                first, *steady = (burst(server, [tokens(455, 0) + tokens(24)]) for _ in range(12))
                assert first.cached_tokens == 455
                firsts.append(first.seconds / statistics.median(each.seconds for each in steady))
        print(f"start-up, all prompts: {starts[0]:.1f} s, {starts[3]:.1f} s")
        print(f"start-up, a tenth: {starts[1]:.1f} s, {starts[2]:.1f} s")
        print(f"first request: {spread(firsts)} x a steady one")

    def soak(self) -> None:
        with self.server(self._store, self.budget) as server:
            started, served = time.monotonic(), 0
            for minute in range(1, 12):  # the first minute warms up
                while time.monotonic() < started + 60 * minute:
                    served += len(burst(server, zipf_requests(64)).texts)
                print(
                    f"minute {minute}: {resident_mib(server):.1f} MiB, {served} served", flush=True
                )


if __name__ == "__main__":
    words = [*sys.argv[1:], "--"]
    model_name, store_name, *names = words[: words.index("--")]
    with ExitStack() as servers:
        jobs = Jobs(
            model_name, Store(Path(store_name).absolute()), words[len(names) + 3 : -1], servers
        )
        for job in names:
            getattr(jobs, job)()
