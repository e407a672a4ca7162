"""The API server's CPU time for each chat request, by the length of its system prompt.

    python scripts/benchmarks/front_end.py MODEL [-- VLLM_ARGS]

With `fastokens` installed, stock vLLM with VLLM_USE_FASTOKENS=1 is measured too. So is the Rust
front end, if this build of vLLM has it. REPEATS in the environment replaces the usual 31.
"""

import functools
import os
import statistics
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import psutil
import vllm
from serving import RNG, spread

from prefixstore.bench.load import cpu_seconds
from prefixstore.client.building import service
from prefixstore.client.frontends.client import Client, at_once
from prefixstore.client.frontends.live_engine import find_engine
from prefixstore.common.options import ConnectorOptions
from prefixstore.prompts.prompt import make_prompt
from prefixstore.server.launch.process import private_server
from prefixstore.server.launch.target import connector_arguments
from prefixstore.server.launch.vllm_flags import RENDER_ROUTE
from prefixstore.store.records import Settings
from prefixstore.store.store import Store

LENGTHS, BURST, REPEATS = (565, 1700, 8000), 8, int(os.environ.get("REPEATS", 31))
WORDS = (Path(__file__).parent.parent.parent / "examples" / "intent.txt").read_text().split()
HAS_RUST = any(Path(vllm.__file__).parent.glob("vllm-rs*"))


def words(number: int) -> str:
    return " ".join(RNG.choices(WORDS, k=number))


def cost(server: Client, systems: list[str]) -> float:
    def send(system: str) -> None:
        turns = [{"role": "system", "content": system}, {"role": "user", "content": words(10)}]
        server.send({"messages": turns[not system :], "max_tokens": 1, "temperature": 0})

    before = cpu_seconds(server)
    at_once([functools.partial(send, each) for each in systems])
    return (cpu_seconds(server) - before) / len(systems)


def main(model: str, vllm_args: list[str]) -> None:
    with ExitStack() as stack:
        store = Store(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        store.folder.create()
        options = ConnectorOptions(store.path)
        usual = [*vllm_args, "--disable-uvicorn-access-log", "--enable-prompt-tokens-details"]
        ours = [*connector_arguments(options, usual), *RENDER_ROUTE]
        kinds = {"stock": usual, "prefixstore": ours} | (
            {"fastokens": usual} if find_spec("fastokens") else {}
        )
        if HAS_RUST:
            kinds["Rust, with prefixstore"] = connector_arguments(options, vllm_args)
        servers = {}
        for name, line in kinds.items():
            os.environ["VLLM_USE_FASTOKENS"] = str(int(name == "fastokens"))
            rust = name.startswith("Rust")
            server = stack.enter_context(private_server(["serve"], model, line, rust, store.folder))
            if rust:
                children = psutil.Process(server.process).children(recursive=True)
                (server.process,) = (each.pid for each in children if each.name() == "vllm-rs")
            servers[name] = server
        first = servers["prefixstore"]
        systems = {0: ""}
        for length in LENGTHS:
            systems[length] = first.decode((first.render({"prompt": words(999)}) * 9)[: length - 8])
        bodies = {n: {"messages": [{"role": "system", "content": systems[n]}]} for n in LENGTHS}
        prompts = [make_prompt(str(n), body, "It") for n, body in bodies.items()]
        engine = service.OnRunningEngine(find_engine(store.folder, first))
        built = service.register(store, prompts, Settings(), engine)
        print("Prefixes of", [each.prompt.tokens for each in built], "tokens", flush=True)
        times: dict[tuple[str, int], list[float]] = defaultdict(list)
        for repeat in range(-2, REPEATS):
            cases = {n: [text] * (BURST if repeat >= 0 else 1) for n, text in systems.items()}
            cases[-1] = [words(60) for _ in range(BURST)]
            for length, texts in cases.items():
                for name in list(servers)[:: (-1) ** (repeat % 2)]:
                    times[name, length] += [cost(servers[name], texts)][: repeat >= 0]

    def ratios(a: tuple[str, int], b: tuple[str, int]) -> str:
        return spread([x / y for x, y in zip(times[a], times[b], strict=True)])

    for name in servers:
        print(f"{name}: {1000 * statistics.median(times[name, 0]):.2f} ms with no prompt")
        for length in LENGTHS:
            print(f"  as a share of that with {length}: {ratios((name, 0), (name, length))}")
        print(f"  stock's time for no match, as a share: {ratios(('stock', -1), (name, -1))}")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[3:])
