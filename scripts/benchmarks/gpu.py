"""prefixstore on a GPU as its users run it, beside stock, primed and padded vLLM.

    scripts/gpu [--model Qwen/Qwen3.5-4B] [--banking77 FOLDER] [JOB...] [-- VLLM_ARGS]

The servers run one after another, with vLLM's own kernels and its default memory.

Jobs:
  registered  `register`, then `serve`: do hits begin at once, and agree with cold answers? Timed.
  alone       `vllm serve` with the connector alone: the same questions.
  learned     `vllm serve` with the connector alone, which learns. Timed.
  stock       vLLM's prefix caching: the prompt, the prompt padded to a block, and no prompt.
  primed      --prefix-match-unit, after the request that makes vLLM keep the prompt.
  kernels     A request's GPU time, by kind of kernel.
"""

import argparse
import csv
import json
import os
import random
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from gpu_servers import Body, Load, Server, cached_tokens, running
from workloads import random_tokens

from prefixstore.diagnose.comparing import distance
from prefixstore.errors import PrefixStoreError
from prefixstore.prompts.starts import common_length

JOBS = ("registered", "alone", "learned", "stock", "primed", "kernels")
EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
CLI = [sys.executable, "-m", "prefixstore_cli"]
VLLM = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve"]
VLLM_ARGS = [
    *("--max-model-len", "4096", "--language-model-only", "--served-model-name", "model"),
    *("--disable-uvicorn-access-log", "--enable-prompt-tokens-details"),
]
UNIT = 16
ONE_TOKEN = {"model": "model", "max_tokens": 1, "temperature": 0}
PREFIX, NEW_TOKENS, COMPARED_QUERIES = random_tokens(455), 24, 100
RANDOM = random.Random(0)


def read_task(banking77: Path | None) -> tuple[str, list[str]]:
    """A system prompt and its queries."""
    if banking77 is None:
        queries = (EXAMPLES / "queries.txt").read_text().splitlines()
        return (EXAMPLES / "intent.txt").read_text().strip(), queries
    intents = ", ".join(json.loads((banking77 / "categories.json").read_bytes()))
    with (banking77 / "test.csv").open(newline="", encoding="utf-8-sig") as file:
        queries = [row["text"] for row in csv.DictReader(file)]
    return f"Classify the customer's message. Answer with one of these intents: {intents}", queries


def after(prefix: list[int]) -> Callable[[], Body]:
    return lambda: ONE_TOKEN | {"prompt": prefix + random_tokens(NEW_TOKENS)}


class Benchmark:
    def __init__(self, options: argparse.Namespace, vllm_args: Sequence[str]) -> None:
        self._options, self._folder = options, options.output
        self._system, self._queries = read_task(options.banking77)
        self._model = options.model or str(self._folder / "model")
        if not (options.model or Path(self._model, "config.json").exists()):
            # In a process of its own, so that none of the GPU's memory stays taken.
            subprocess.run([sys.executable, "-m", "shapes", "4B", self._model], check=True)
        self._vllm_args = [*VLLM_ARGS, *vllm_args]
        self._env = {
            "PREFIXSTORE_STORE": str(self._folder / f"store-{options.front_end}"),
            "VLLM_USE_RUST_FRONTEND": str(int(options.front_end == "rust")),
        }

    def registered(self) -> None:
        (task := self._folder / "task.txt").write_text(self._system)
        (ids := self._folder / "ids.json").write_text(json.dumps({"prompt_token_ids": PREFIX}))
        files = [str(task), str(ids)]
        self._command("register", *files, "--model", self._model, "--", *self._vllm_args)
        with self._server("registered", [*CLI, "serve"]) as server:
            self._compare_with_cold("registered", server)
            self._time("registered", server, {"no prefix": after([])})

    def alone(self) -> None:
        words = self._vllm("--kv-transfer-config", self._command("config"))
        with self._server("alone", words) as server:
            self._compare_with_cold("alone", server)

    def learned(self) -> None:
        config = self._command("config", "--learn", "--store", str(self._folder / "empty"))
        with self._server("learned", self._vllm("--kv-transfer-config", config)) as server:
            self._time("learned", server, {})

    def stock(self) -> None:
        with self._server("stock", self._vllm()) as server:
            metrics = server.http.get("/metrics").text
            found = re.search(r'cache_config_info.*[{,]block_size="(\d+)"', metrics)
            if found is None:
                raise PrefixStoreError("vLLM's /metrics does not give its block size.")
            padded = random_tokens(-len(PREFIX) % int(found[1])) + PREFIX
            others = {f"padded to {len(padded)}": after(padded), "no prefix": after([])}
            self._time("stock", server, others | {"chat, no prompt": lambda: self._chat("")})

    def primed(self) -> None:
        unit = ["--prefix-match-unit", str(UNIT), "--enable-mamba-shared-prefix-checkpoint"]
        with self._server("primed", self._vllm(*unit)) as server:
            chats = (self._chat(self._system) for _ in range(9))
            tokens = [server.http.post("/tokenize", json=each).json()["tokens"] for each in chats]
            shared = min(common_length(tokens[0], each) for each in tokens)
            for prefix in (PREFIX, tokens[0][:shared]):
                # vLLM keeps a state at a prompt's last unit, so this one ends just past that.
                server.ask(ONE_TOKEN | {"prompt": [*prefix[: len(prefix) // UNIT * UNIT], 300]})
            self._time("primed", server, {})

    def kernels(self) -> None:
        script = Path(__file__).with_name("gpu_kernels.py")
        print(self._run([sys.executable, str(script), self._model]), flush=True)

    def _chat(self, system: str) -> Body:
        """A number keeps each query from repeating an earlier one."""
        query = f"{RANDOM.choice(self._queries)} ({RANDOM.randrange(1000)})"
        turns = [("system", system)] * bool(system) + [("user", query)]
        return ONE_TOKEN | {"messages": [{"role": role, "content": text} for role, text in turns]}

    def _compare_with_cold(self, job: str, server: Server) -> None:
        hits, same, worst = [], 0, 0.0
        for number in range(COMPARED_QUERIES):
            body = self._chat(self._system) | {"logprobs": True, "top_logprobs": 5}
            warm, cold = server.ask(body), server.ask(body | {"cache_salt": f"cold {number}"})
            if cached_tokens(cold):
                raise PrefixStoreError("A request that was to be cold was not.")
            ours, theirs = (each["choices"][0]["logprobs"]["content"][0] for each in (warm, cold))
            scores = ({t["token"]: t["logprob"] for t in e["top_logprobs"]} for e in (ours, theirs))
            hits.append(cached_tokens(warm))
            same += ours["token"] == theirs["token"]
            worst = max(worst, distance(*scores))
        if not min(hits):
            raise PrefixStoreError(f"{hits.count(0)} of {len(hits)} queries missed.")
        print(
            f"{job}: all {len(hits)} queries hit at least {min(hits)} tokens; {same} answers equal "
            f"cold ones, and log-probabilities differ by at most {worst:.2f}",
            flush=True,
        )

    def _time(self, job: str, server: Server, more: dict[str, Callable[[], Body]]) -> None:
        """The loads take turns. A first round, which is not counted, fills the caches."""
        options = self._options
        loads = {f"{len(PREFIX)} + {NEW_TOKENS}": after(PREFIX)}
        loads |= {"chat": lambda: self._chat(self._system)} | more
        rounds: list[dict[str, Load]] = [
            {
                name: server.load(make, options.clients, options.seconds)
                for name, make in loads.items()
            }
            for _ in range(options.repeats + 1)
        ][1:]
        for name, make in loads.items():
            rates = [each[name].per_second for each in rounds]
            alone = server.load(make, 1, options.seconds / 3)
            print(
                f"{job}, {name}: {statistics.median(rates):,.0f} requests/s "
                f"({min(rates):,.0f} to {max(rates):,.0f}), {rounds[-1][name].cached:.0f} cached; "
                f"one at a time {alone.median_ms:.1f} ms",
                flush=True,
            )

    def _vllm(self, *words: str) -> list[str]:
        return [*VLLM, self._model, *self._vllm_args, *words]

    def _server(self, job: str, words: Sequence[str]) -> AbstractContextManager[Server]:
        return running(words, self._env, self._folder / f"{job}-{self._options.front_end}.log")

    def _command(self, *words: str) -> str:
        return self._run([*CLI, *words])

    def _run(self, line: Sequence[str]) -> str:
        done = subprocess.run(line, env=os.environ | self._env, capture_output=True, text=True)
        if done.returncode:
            raise PrefixStoreError(f"{' '.join(line[1:4])} failed: {done.stderr[-2000:]}")
        return done.stdout.strip()


def main(words: list[str]) -> int:
    ours = words[: words.index("--")] if "--" in words else words
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("jobs", nargs="*", metavar="JOB", help="Default: all.")
    parser.add_argument("--model", help="Default: seeded weights in the shape of Qwen3.5-4B.")
    parser.add_argument("--banking77", type=Path, metavar="FOLDER", help="Default: examples/.")
    parser.add_argument("--front-end", choices=("rust", "python"), default="rust")
    parser.add_argument("--clients", type=int, default=768, help="Requests in flight.")
    parser.add_argument("--seconds", type=float, default=3, help="Of each repeat of each load.")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--output", type=Path, default=Path(".gpu-benchmark"), help="For its files."
    )
    options = parser.parse_args(ours)
    if unknown := set(options.jobs) - set(JOBS):
        parser.error(f"{unknown.pop()!r} is not a job. They are {', '.join(JOBS)}.")
    if min(options.clients, options.seconds, options.repeats) <= 0:
        parser.error("--clients, --seconds and --repeats must be above 0.")
    try:
        options.output = options.output.absolute()
        options.output.mkdir(parents=True, exist_ok=True)
        benchmark = Benchmark(options, words[len(ours) + 1 :])
        for job in options.jobs or JOBS:
            began = time.monotonic()
            getattr(benchmark, job)()
            print(f"({job} took {time.monotonic() - began:.0f} s)", file=sys.stderr)
    except (PrefixStoreError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
