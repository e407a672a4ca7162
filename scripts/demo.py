"""Registers an example prompt, serves it, and compares the server with stock vLLM.

Then it sends a prompt that nobody registered, for the server to learn.
"""

import argparse
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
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


class Reply(NamedTuple):
    cached: int
    milliseconds: float
    text: str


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
    started = time.perf_counter()
    response = http.post("/v1/chat/completions", json=body).raise_for_status().json()
    return Reply(
        response["usage"]["prompt_tokens_details"]["cached_tokens"],
        1000 * (time.perf_counter() - started),
        response["choices"][0]["message"]["content"] or "",
    )


def report(queries: list[str], stock: list[Reply], ours: list[Reply]) -> None:
    print(f"\n{'':44}{'stock vLLM':>16}{'prefixstore':>16}")
    print(f"{'query':44}{'cached':>9}{'ms':>7}{'cached':>9}{'ms':>7}  same  label")
    for query, a, b in zip(queries, stock, ours, strict=True):
        figures = "".join(f"{each.cached:9}{each.milliseconds:7.0f}" for each in (a, b))
        same = "yes" if a.text == b.text else "no"
        print(f"{query[:42]:44}{figures}  {same:4}  {printable(b.text.strip()[:24], keep='')}")
    slow, fast = (statistics.median(r.milliseconds for r in each) for each in (stock, ours))
    agreeing = sum(a.text == b.text for a, b in zip(stock, ours, strict=True))
    print(f"\nMedian latency: {slow:.0f} ms stock, {fast:.0f} ms prefixstore ({slow / fast:.1f}x).")
    print(f"Agreement: {agreeing} of {len(queries)} answers are the same.")
    if agreeing < len(queries):
        print("Splitting a prefill changes rounding, which can tip a near tie between two tokens.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/demo", description=__doc__)
    parser.add_argument("--model", help="a hub name or folder, instead of the default")
    parser.add_argument("--gpu", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    seeded = not (options.model or options.gpu)
    model = str(miniature("qwen3.5")) if seeded else options.model or "Qwen/Qwen3.5-0.8B"
    vllm_args = ["--max-model-len", "2048", *([] if options.gpu else CPU_ARGS)]
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:8]))
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", cores)  # equal threads on both sides
    queries = (EXAMPLES / "queries.txt").read_text().splitlines()

    with tempfile.TemporaryDirectory() as scratch:
        os.environ["PREFIXSTORE_STORE"] = f"{scratch}/store"
        print(f"$ prefixstore register examples/intent.txt --model {model}", flush=True)
        register = [*PREFIXSTORE, "register", str(PROMPT), "--model", model, "--", *vllm_args]
        if code := subprocess.call(register):
            sys.exit(code)
        replies = []
        for title, words in (
            ("vllm serve", [*VLLM, "serve", model, *vllm_args, "--enable-prompt-tokens-details"]),
            ("prefixstore serve --learn", [*PREFIXSTORE, "serve", "--learn"]),
        ):
            print(f"$ {title}", flush=True)
            with server(words, Path(scratch, "log")) as http:
                ask(http, "Warm up.", "Hello", 1)
                replies.append(
                    [ask(http, PROMPT.read_text(), q, 1 if seeded else 6) for q in queries]
                )
                if "--learn" in words:
                    unregistered = "Answer in French.\n" + PROMPT.read_text()
                    learning = [ask(http, unregistered, query, 1) for query in queries[:5]]
                    listing = subprocess.check_output([*PREFIXSTORE, "learned"], text=True)
    report(queries, *replies)
    if seeded:
        print(
            "There is no GPU here, so the model is a seeded Qwen3.5 miniature. Its labels mean "
            "nothing; the timings and the agreement are real."
        )
    print(f"\n{'A prompt that nobody registered':44}{'cached':>9}{'ms':>7}")
    for query, reply in zip(queries, learning, strict=False):
        print(f"{query[:42]:44}{reply.cached:9}{reply.milliseconds:7.0f}")
    print(f"\n$ prefixstore learned\n{listing}", end="")


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        main()
