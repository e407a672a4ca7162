"""A server on loopback, and a load generator that is light enough to saturate a GPU."""

import asyncio
import json
import os
import re
import signal
import socket
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import uvloop

from prefixstore.errors import PrefixStoreError

Body = dict[str, Any]
START_SECONDS = 1200
# Replies that are closer together than this come from one step of the engine.
_SAME_STEP_SECONDS = 0.005


class Reply(NamedTuple):
    ended: float
    seconds: float
    cached: int


class Load(NamedTuple):
    per_second: float
    median_ms: float
    cached: float


def _route(body: Body) -> str:
    return "/v1/chat/completions" if "messages" in body else "/v1/completions"


def cached_tokens(response: Body) -> int:
    return int((response["usage"].get("prompt_tokens_details") or {}).get("cached_tokens") or 0)


class Server:
    def __init__(self, port: int) -> None:
        self.url, self._port = f"http://127.0.0.1:{port}", port
        self.http = httpx.Client(base_url=self.url, timeout=600, trust_env=False)

    def ask(self, body: Body) -> Body:
        response = self.http.post(_route(body), json=body)
        if response.is_error:
            raise PrefixStoreError(f"The server refused a request: {response.text[:300]}")
        return dict(response.json())

    def load(self, make: Callable[[], Body], clients: int, seconds: float) -> Load:
        """A closed loop. The first quarter of the time warms it up, and is not counted."""
        start = time.perf_counter()

        async def run() -> list[list[Reply]]:
            loops = (self._client(make, start + seconds) for _ in range(clients))
            return await asyncio.gather(*loops)

        every = sorted(reply for replies in uvloop.run(run()) for reply in replies)
        replies = [each for each in every if start + seconds / 4 < each.ended < start + seconds]
        if len(replies) < 3:
            raise PrefixStoreError("Too few requests ended to be timed. Raise --seconds.")
        # Replies come a step at a time, so whole steps are counted: from the first one's end.
        gaps = (n for n in range(1, len(replies)) if _is_new_step(replies[n - 1], replies[n]))
        first = next(gaps, 1)
        return Load(
            (len(replies) - first) / (replies[-1].ended - replies[first - 1].ended),
            1000 * statistics.median(each.seconds for each in replies),
            statistics.mean(each.cached for each in replies),
        )

    async def _client(self, make: Callable[[], Body], until: float) -> list[Reply]:
        reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
        replies = []
        while (began := time.perf_counter()) < until:
            data = json.dumps(body := make()).encode()
            writer.write(
                f"POST {_route(body)} HTTP/1.1\r\nhost: localhost\r\n"
                f"content-type: application/json\r\ncontent-length: {len(data)}\r\n\r\n".encode()
                + data
            )
            head = await reader.readuntil(b"\r\n\r\n")
            length = re.search(rb"content-length: (\d+)", head.lower())
            if length is None or head.split()[1] != b"200":
                raise PrefixStoreError(f"The server refused a request: {head[:100]!r}")
            response = json.loads(await reader.readexactly(int(length[1])))
            ended = time.perf_counter()
            replies.append(Reply(ended, ended - began, cached_tokens(response)))
        writer.close()
        return replies


def _is_new_step(before: Reply, after: Reply) -> bool:
    return after.ended - before.ended > _SAME_STEP_SECONDS


@contextmanager
def running(command: Sequence[str], env: Mapping[str, str], log: Path) -> Iterator[Server]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    line = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with log.open("wb") as output:
        process = subprocess.Popen(
            line, stdout=output, stderr=output, env=os.environ | env, start_new_session=True
        )
    try:
        server, deadline = Server(port), time.monotonic() + START_SECONDS
        while not _is_healthy(server):
            if process.poll() is not None or time.monotonic() > deadline:
                raise PrefixStoreError(f"The server did not start. Its log is {log}.")
            time.sleep(0.2)
        yield server
    finally:
        for how in (signal.SIGTERM, signal.SIGKILL):
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, how)
                process.wait(30)


def _is_healthy(server: Server) -> bool:
    with suppress(httpx.TransportError):
        return server.http.get("/health").is_success
    return False
