"""What prefixstore adds to vLLM's API server. Clients' requests pass straight through."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, MutableMapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import httpx
from prometheus_client import REGISTRY

from prefixstore.client.diagnose.proof import ProofError
from prefixstore.client.frontends.client import Client
from prefixstore.client.frontends.connection import TIMEOUT, bearer
from prefixstore.common import arguments
from prefixstore.common.errors import PrefixStoreError, UsageError
from prefixstore.common.log import log
from prefixstore.common.threads import in_thread
from prefixstore.compat.server import ServerFacts, read_server
from prefixstore.server.admin.handlers import add_admin_routes
from prefixstore.server.keeper.collectors import FollowMetrics
from prefixstore.server.keeper.keeper import TICK_SECONDS, Keeper
from prefixstore.server.keeper.roster import Roster
from prefixstore.server.render_route import add_render_route
from prefixstore.store.folder import Folder

Message = MutableMapping[str, Any]
Send = Callable[[Message], Awaitable[None]]

_ENGINE_LOST = (
    "this server's engine does not answer, so nothing is built. It has died, or it serves as stock "
    "vLLM would. The engine's own lines in this log have the cause."
)
_NO_ENGINE = (
    "this server's engines are on other nodes, so nothing is built here. Run `prefixstore attach` "
    "on each of them."
)


class RenderRoute:
    """ASGI middleware that adds the render route, for servers that our commands start."""

    def __init__(self, app: Any) -> None:
        self._app, self._stopped = app, threading.Event()

    async def __call__(self, scope: Message, receive: Any, send: Send) -> None:
        if scope["type"] != "lifespan":
            await self._app(scope, receive, send)
            return

        async def send_when_ready(message: Message) -> None:
            if message["type"] == "lifespan.startup.complete":
                try:
                    await self._start(scope["app"])
                except (ProofError, UsageError) as error:
                    message = {
                        "type": "lifespan.startup.failed",
                        "message": f"prefixstore: {error}",
                    }
            await send(message)

        async def receive_and_stop() -> Any:
            if (message := await receive())["type"] == "lifespan.shutdown":
                self._stopped.set()
            return message

        await self._app(scope, receive_and_stop, send_when_ready)

    async def _start(self, app: Any) -> None:
        with _unless_vllm_has_moved("renders through vLLM's own routes"):
            add_render_route(app)


class BuildBeforeServing(RenderRoute):
    """Hosts the keeper, and holds back the end of start-up until that has caught up."""

    async def _start(self, app: Any) -> None:
        await super()._start(app)
        server = None
        with _unless_vllm_has_moved("builds nothing here. Run `prefixstore attach` beside it"):
            server = read_server(app.state)
        if server is not None:
            await self._host_keeper(app, server)

    async def _host_keeper(self, app: Any, server: ServerFacts) -> None:
        if server.options is None:
            raise UsageError(
                "The middleware needs the connector. Add all that `prefixstore config --args` "
                "prints."
            )
        http = httpx.Client(
            transport=_OwnRoutes(app, asyncio.get_running_loop()),
            base_url="http://localhost",
            headers=bearer(server.api_keys[0]),
            timeout=TIMEOUT,
        )
        folder = Folder(server.options.store)
        roster = Roster(folder, [Client(http, folder=folder)])
        add_admin_routes(app, roster, server.api_keys)
        if not server.is_first:
            await asyncio.wrap_future(in_thread(lambda: _await_first_server(roster)))
            return
        model = arguments.located(server.model, Path.cwd())
        follow_metrics = cache(lambda: FollowMetrics(REGISTRY))
        keeper = Keeper(roster, self._stopped, model, lambda each: follow_metrics().show(each))
        await asyncio.wrap_future(in_thread(keeper.catch_up))
        if not roster.engines:
            log.warning("prefixstore: %s", _ENGINE_LOST if server.has_local_engines else _NO_ENGINE)
        in_thread(keeper.run)


def _await_first_server(roster: Roster) -> None:
    """It hosts the keeper. If it dies, vLLM ends this process too."""
    with suppress(PrefixStoreError):
        while not all(each.status().keeper.has_caught_up for each in roster.refresh()):
            time.sleep(TICK_SECONDS)


@contextmanager
def _unless_vllm_has_moved(consequence: str) -> Iterator[None]:
    """Only for code that reads vLLM's internals. Our own errors must not pass for vLLM's."""
    try:
        yield
    except (AttributeError, ImportError, TypeError) as error:
        log.warning("prefixstore: this vLLM gave %r, so prefixstore %s.", error, consequence)


class _OwnRoutes(httpx.BaseTransport):
    """Lets a thread call the server's routes, even before there is a socket to call them on."""

    def __init__(self, app: Any, loop: asyncio.AbstractEventLoop) -> None:
        self._asgi = httpx.ASGITransport(app, raise_app_exceptions=False)
        self._loop = loop

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        response = asyncio.run_coroutine_threadsafe(self._handle(request), self._loop)
        try:
            return response.result(TIMEOUT.read)
        except TimeoutError:
            response.cancel()
            raise httpx.ReadTimeout("timed out", request=request) from None

    async def _handle(self, request: httpx.Request) -> httpx.Response:
        response = await self._asgi.handle_async_request(request)
        return httpx.Response(response.status_code, content=await response.aread())
