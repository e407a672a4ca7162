"""A server on loopback, and a load generator that is light enough to saturate a GPU."""

import asyncio
import json
import re
import socket
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import uvloop
from gpu_processes import PATIENCE_SECONDS, child, last_error

from prefixstore.common.errors import PrefixStoreError

Body = dict[str, Any]
_REPLY_SECONDS = 600


class Reply(NamedTuple):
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
        # vLLM closes idle connections, so none is kept.
        limits = httpx.Limits(max_keepalive_connections=0)
        self._http = httpx.Client(
            base_url=self.url, timeout=_REPLY_SECONDS, limits=limits, trust_env=False
        )

    def close(self) -> None:
        self._http.close()

    def is_healthy(self) -> bool:
        with suppress(PrefixStoreError):
            return self._send("GET", "/health").is_success
        return False

    def ask(self, body: Body) -> Body:
        return dict(self._send("POST", _route(body), self._named(body)).json())

    def tokenize(self, body: Body) -> list[int]:
        return list(self._send("POST", "/tokenize", self._named(body)).json()["tokens"])

    def block_size(self) -> int:
        metrics = self._send("GET", "/metrics").text
        if found := re.search(r'cache_config_info.*[{,]block_size="(\d+)"', metrics):
            return int(found[1])
        raise PrefixStoreError("vLLM's /metrics does not give its block size.")

    def load(self, make: Callable[[], Body], clients: int, seconds: float) -> Load:
        """Each client sends one request after another for `seconds`, and at least one.

        The clock runs until the last reply, so a slow request lowers the rate and is no error.
        """

        async def run() -> list[list[Reply]]:
            until = time.perf_counter() + seconds
            loops = (self._client(lambda: self._named(make()), until) for _ in range(clients))
            return await asyncio.wait_for(asyncio.gather(*loops), seconds + _REPLY_SECONDS)

        self._named({})  # so that asking for the name is not timed
        began = time.perf_counter()
        try:
            replies = [reply for each in uvloop.run(run()) for reply in each]
        except (OSError, EOFError) as error:
            raise PrefixStoreError(f"The server stopped answering ({error!r}).") from None
        return Load(
            len(replies) / (time.perf_counter() - began),
            1000 * statistics.median(each.seconds for each in replies),
            statistics.mean(each.cached for each in replies),
        )

    @cached_property
    def _model(self) -> str:
        return str(self._send("GET", "/v1/models").json()["data"][0]["id"])

    def _named(self, body: Body) -> Body:
        return body | {"model": self._model}

    def _send(self, method: str, route: str, body: Body | None = None) -> httpx.Response:
        try:
            response = self._http.request(method, route, json=body)
        except httpx.TransportError as error:
            raise PrefixStoreError(f"The server stopped answering ({error!r}).") from None
        if response.is_error:
            raise PrefixStoreError(f"The server refused a request: {response.text[:300]}")
        return response

    async def _client(self, make: Callable[[], Body], until: float) -> list[Reply]:
        reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
        replies: list[Reply] = []
        with closing(writer):
            while (began := time.perf_counter()) < until or not replies:
                data = json.dumps(body := make()).encode()
                head = (
                    f"POST {_route(body)} HTTP/1.1\r\nhost: localhost\r\n"
                    f"content-type: application/json\r\ncontent-length: {len(data)}\r\n\r\n"
                )
                writer.write(head.encode() + data)
                response = await _read_response(reader)
                replies.append(Reply(time.perf_counter() - began, cached_tokens(response)))
        return replies


async def _read_response(reader: asyncio.StreamReader) -> Body:
    head = await reader.readuntil(b"\r\n\r\n")
    length = re.search(rb"content-length: (\d+)", head.lower())
    content = await reader.readexactly(int(length[1])) if length else b""
    if not content or head.split()[1] != b"200":
        said = (content or head)[:300].decode(errors="replace")
        raise PrefixStoreError(f"The server refused a request: {said}")
    return dict(json.loads(content))


@contextmanager
def running(command: Sequence[str], env: Mapping[str, str], log: Path) -> Iterator[Server]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    line = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with child(line, env, log) as process, closing(Server(port)) as server:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not server.is_healthy():
            if process.poll() is not None or time.monotonic() > deadline:
                raise PrefixStoreError(f"The server did not start. {last_error(log)}")
            time.sleep(0.2)
        yield server
