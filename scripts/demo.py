"""Registers an example prompt, serves it, and compares the server with stock vLLM under load.

Then it sends a prompt that nobody registered, for the server to learn.
"""

import argparse
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import httpx

from miniatures import miniature
from prefixstore.common.display import printable

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
PROMPT = EXAMPLES / "intent.txt"
PREFIXSTORE = [sys.executable, "-m", "prefixstore_cli"]
VLLM = [sys.executable, "-m", "vllm.entrypoints.cli.main"]
CPU_ARGS = [
    *("--enforce-eager", "--block-size", "128"),
    "--kv-cache-memory-bytes",
    str(2**29),
    "--gpu-memory-utilization",
    "0.1",
]


ROUNDS, IN_FLIGHT = 5, 16


class Reply(NamedTuple):
    prompt_tokens: int
    cached: int
    text: str


class Run(NamedTuple):
    replies: list[Reply]
    seconds: float

    @property
    def computed(self) -> int:
        return sum(each.prompt_tokens - each.cached for each in self.replies)

    @property
    def requests_a_second(self) -> float:
        return len(self.replies) / self.seconds


@contextmanager
def server(words: list[str], log: Path) -> Iterator[httpx.Client]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with log.open("wb") as output:
        listen = ["--host", "127.0.0.1", "--port", str(port)]
        process = subprocess.Popen([*words, *listen], stdout=output, stderr=output)
    try:
        with httpx.Client(
            base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False
        ) as http:
            while process.poll() is None:
                with suppress(httpx.TransportError):
                    if http.get("/health").is_success:
                        break
                time.sleep(0.5)
            else:
                sys.exit(f"The server stopped. Its log ends:\n{log.read_text()[-3000:]}")
            yield http
    finally:
        process.terminate()
        process.wait()


def ask(http: httpx.Client, system: str, query: str, new_tokens: int) -> Reply:
    messages = [{"role": "system", "content": system}, {"role": "user", "content": query}]
    body = {"messages": messages, "max_tokens": new_tokens, "temperature": 0}
    body["chat_template_kwargs"] = {"enable_thinking": False}
    response = http.post("/v1/chat/completions", json=body).raise_for_status().json()
    usage, text = response["usage"], response["choices"][0]["message"]["content"] or ""
    return Reply(usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"], text)


def under_load(http: httpx.Client, queries: list[str], new_tokens: int) -> Run:
    system = PROMPT.read_text()
    with ThreadPoolExecutor(IN_FLIGHT) as clients:
        list(clients.map(lambda query: ask(http, "Warm up.", query, 1), queries[:IN_FLIGHT]))
        started = time.perf_counter()
        replies = list(clients.map(lambda query: ask(http, system, query, new_tokens), queries))
    return Run(replies, time.perf_counter() - started)


def report(stock: Run, ours: Run) -> None:
    print(f"\n{len(ours.replies)} requests behind one system prompt, {IN_FLIGHT} at a time:\n")
    print(f"{'':24}{'stock vLLM':>12}{'prefixstore':>13}")
    fewer = stock.computed / ours.computed
    print(
        f"{'Prompt tokens computed':24}{stock.computed:12,}{ours.computed:13,}  {fewer:.1f}x fewer"
    )
    slow, fast = stock.requests_a_second, ours.requests_a_second
    print(f"{'Requests a second':24}{slow:12.1f}{fast:13.1f}  {fast / slow:.1f}x more")
    same = sum(a.text == b.text for a, b in zip(stock.replies, ours.replies, strict=True))
    print(f"\n{same} of {len(ours.replies)} answers are the same.")
    if same < len(ours.replies):
        print("Splitting a prefill changes rounding, which can tip a near tie between two tokens.")


def show_labels(queries: list[str], ours: Run) -> None:
    print(f"\n{'Message':62}Label")
    for query, reply in zip(queries, ours.replies, strict=False):
        print(f"{query[:60]:62}{printable(reply.text.strip()[:24], keep='')}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/demo", description=__doc__)
    parser.add_argument("--model", help="a hub name or folder, instead of the default")
    parser.add_argument("--gpu", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    seeded = not (options.model or options.gpu)
    model = str(miniature("qwen3.5")) if seeded else options.model or "Qwen/Qwen3.5-0.8B"
    vllm_args = ["--max-model-len", "2048", *([] if options.gpu else CPU_ARGS)]
    # On CPU, both engines get the same cores, and one is left for the API server and the client.
    first, *others = sorted(os.sched_getaffinity(0))
    cores = ",".join(map(str, others[:8] or [first]))
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", cores)
    queries = (EXAMPLES / "queries.txt").read_text().splitlines()
    # No two are the same, as in real traffic.
    load = [f"{query} (ticket {number})" for number, query in enumerate(queries * ROUNDS)]

    with tempfile.TemporaryDirectory() as scratch:
        os.environ["PREFIXSTORE_STORE"] = f"{scratch}/store"
        print(f"$ prefixstore register examples/intent.txt --model {model}", flush=True)
        register = [*PREFIXSTORE, "register", str(PROMPT), "--model", model, "--", *vllm_args]
        if code := subprocess.call(register):
            sys.exit(code)
        runs = []
        for title, words in (
            ("vllm serve", [*VLLM, "serve", model, *vllm_args, "--enable-prompt-tokens-details"]),
            ("prefixstore serve --learn", [*PREFIXSTORE, "serve", "--learn"]),
        ):
            print(f"$ {title}", flush=True)
            with server(words, Path(scratch, "log")) as http:
                runs.append(under_load(http, load, 1 if seeded else 6))
                if "--learn" in words:
                    unregistered = "Answer in French.\n" + PROMPT.read_text()
                    learning = [ask(http, unregistered, query, 1) for query in queries[:5]]
    report(*runs)
    if seeded:
        print("There is no GPU here, so the model is a small Qwen3.5 with random weights.")
    else:
        show_labels(queries, runs[-1])
    computed = ", ".join(str(each.prompt_tokens - each.cached) for each in learning)
    print("\nThe server also learns a prompt that nobody registered, from its first two requests.")
    print(f"Tokens computed for five such requests: {computed}")


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        main()
