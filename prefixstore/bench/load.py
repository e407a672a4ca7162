"""Sending timed requests to one server, with vLLM's own benchmark client."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import aiohttp
import psutil
from prometheus_client.parser import text_string_to_metric_families

from prefixstore.client.frontends.client import Client
from prefixstore.common.errors import PrefixStoreError

# A server is at rest once it uses less than this share of a core, for this long.
_RESTING_SHARE, _LOOK_SECONDS = 0.25, 0.1
_LONGEST_WAIT_SECONDS = 5


@dataclass(frozen=True)
class Burst:
    seconds: float
    first_token_seconds: list[float]
    texts: list[str]
    cached_tokens: float
    api_seconds: float
    """The API server's CPU time."""


def send(
    server: Client,
    prompts: Sequence[str | list[int]],
    salt: str,
    concurrency: int,
    output_tokens: int,
) -> Burst:
    from vllm.benchmarks.lib import endpoint_request_func as client

    generates = server.generates

    async def run() -> tuple[float, list[client.RequestFuncOutput]]:
        gate = asyncio.Semaphore(concurrency)
        connector = aiohttp.UnixConnector(str(server.socket), limit=0)
        async with aiohttp.ClientSession(
            connector=connector, timeout=aiohttp.ClientTimeout()
        ) as http:

            async def pooled(request: client.RequestFuncInput) -> client.RequestFuncOutput:
                """vLLM's own client drops the answer. Its largest component stands for it here."""
                body = {"model": request.model, "input": request.prompt, **request.extra_body}
                output, started = client.RequestFuncOutput(), time.perf_counter()
                async with http.post(request.api_url, json=body) as response:
                    answer = await response.json()
                output.ttft, output.prompt_len = time.perf_counter() - started, request.prompt_len
                output.success, output.error = response.ok, str(answer.get("error"))
                if response.ok:
                    values = answer["data"][0]["data"]
                    best = values.index(max(values)) if len(values) > 1 else round(values[0], 1)
                    output.generated_text = str(best)
                return output

            async def one(prompt: str | list[int]) -> client.RequestFuncOutput:
                request = client.RequestFuncInput(
                    prompt,
                    "http://vllm" + ("/v1/completions" if generates else "/pooling"),
                    len(prompt),
                    output_tokens,
                    server.model,
                    extra_body={"cache_salt": salt, "add_special_tokens": False}
                    | ({"temperature": 0} if generates else {}),
                )
                async with gate:
                    if generates:
                        return await client.async_request_openai_completions(request, http)
                    return await pooled(request)

            started = time.perf_counter()
            outputs = await asyncio.gather(*map(one, prompts))
            return time.perf_counter() - started, outputs

    before = _cached_tokens(server)
    busy = cpu_seconds(server)
    seconds, outputs = asyncio.run(run())
    busy = cpu_seconds(server) - busy
    if failed := [output for output in outputs if not output.success]:
        raise PrefixStoreError(
            f"A request failed: {failed[0].error[-200:]}. Check "
            "that --max-model-len leaves room for the prompt, its padding and the output."
        )
    return Burst(
        seconds,
        [output.ttft for output in outputs],
        [output.generated_text for output in outputs],
        _cached_tokens(server) - before,
        busy,
    )


def wait_until_at_rest(server: Client) -> None:
    """A vLLM that has just worked spins for a second, and would slow the next that is timed."""
    parent = psutil.Process(server.process)
    processes = [parent, *parent.children(recursive=True)]
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    while time.monotonic() < deadline:
        before = _family_cpu_seconds(processes)
        time.sleep(_LOOK_SECONDS)
        if _family_cpu_seconds(processes) - before < _RESTING_SHARE * _LOOK_SECONDS:
            return


def _family_cpu_seconds(processes: Sequence[psutil.Process]) -> float:
    total = 0.0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total += times.user + times.system
    return total


def cpu_seconds(server: Client) -> float:
    """From the process's own clock, as `clock_getcpuclockid` names it. Ticks are too coarse."""
    return time.clock_gettime(~server.process << 3 | 2)


def _cached_tokens(server: Client) -> float:
    lines = server.http.get("/metrics").text.splitlines()
    wanted = "\n".join(line for line in lines if line.startswith("vllm:prompt_tokens_cached_total"))
    return float(sum(s.value for f in text_string_to_metric_families(wanted) for s in f.samples))
