"""What prefixstore adds to vLLM's API server. Clients' requests pass straight through."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Iterator, MutableMapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import httpx

from prefixstore import arguments
from prefixstore.compat.plugging import vllm_version
from prefixstore.compat.server import (
    RANK_HEADER,
    ServerFacts,
    read_server,
    refuse_unasked_embeddings,
)
from prefixstore.control import renderer
from prefixstore.control.channel import Address, Trust
from prefixstore.diagnose.proof import ProofError, prove_if_needed
from prefixstore.errors import PrefixStoreError, UsageError
from prefixstore.frontends.client import Client
from prefixstore.frontends.connection import TIMEOUT, bearer
from prefixstore.keeper.admin_routes import add_admin_routes
from prefixstore.keeper.keeper import Keeper
from prefixstore.keeper.render_route import add_render_route
from prefixstore.log import log
from prefixstore.store.folder import Folder
from prefixstore.threads import in_thread
from prefixstore.versions import is_tested

Message = MutableMapping[str, Any]
Send = Callable[[Message], Awaitable[None]]


class RenderRoute:
    """ASGI middleware that adds the render route, and proves hits if this vLLM is untested."""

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
                    if renderer.is_awaited():
                        renderer.tell(None)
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
        with _unless_moved("renders through vLLM's own routes"):
            add_render_route(app)
            refuse_unasked_embeddings(app.state)
        with _unless_moved("builds nothing"):
            server, loop = read_server(app.state), asyncio.get_running_loop()

            def client(headers: dict[str, str]) -> Client:
                http = httpx.Client(
                    transport=_OwnRoutes(app, loop),
                    base_url="http://localhost",
                    headers=bearer(server.api_keys[0]) | headers,
                    timeout=TIMEOUT,
                )
                return Client(http, folder=Folder(server.options.store) if server.options else None)

            several = len(server.engines) > 1
            engines = {
                a: client({RANK_HEADER: str(r)} if several else {})
                for r, a in server.engines.items()
            }
            for engine in engines.items():
                await asyncio.wrap_future(in_thread(partial(prove_if_needed, *engine)))
            await self._go_on(app, server, client({}), engines)

    async def _go_on(
        self, app: Any, server: ServerFacts, client: Client, engines: dict[Address, Client]
    ) -> None:
        """Nothing more, here."""


class BuildBeforeServing(RenderRoute):
    """Holds back the end of start-up until every state is built, and then keeps them so."""

    async def _go_on(
        self, app: Any, server: ServerFacts, client: Client, engines: dict[Address, Client]
    ) -> None:
        if (options := server.options) is None:
            raise UsageError(
                "The middleware needs the connector. Add all that `prefixstore config --args` "
                "prints."
            )
        if not is_tested(vllm_version()) and not any(
            e.ask(Trust(), str) != "interface" for e in engines
        ):
            return  # the connector has stood down, and said why
        add_admin_routes(app, options.store, client, server.api_keys, list(engines))
        model = arguments.located(server.model, Path.cwd())
        keeper = Keeper(options, client, engines, model, self._stopped)
        await asyncio.wrap_future(in_thread(partial(keeper.catch_up, server.is_first)))
        if server.is_first:
            in_thread(keeper.keep_up)


@contextmanager
def _unless_moved(consequence: str) -> Iterator[None]:
    try:
        yield
    except (ProofError, UsageError):
        raise
    except (AttributeError, ImportError, TypeError, PrefixStoreError) as error:
        log.warning("prefixstore: %s, as this vLLM gave %r.", consequence, error)


class _OwnRoutes(httpx.BaseTransport):
    """Lets a thread call the server's routes, even before there is a socket to call them on."""

    def __init__(self, app: Any, loop: asyncio.AbstractEventLoop) -> None:
        self._asgi = httpx.ASGITransport(app, raise_app_exceptions=False)
        self._loop = loop

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        return asyncio.run_coroutine_threadsafe(self._handle(request), self._loop).result()

    async def _handle(self, request: httpx.Request) -> httpx.Response:
        response = await self._asgi.handle_async_request(request)
        return httpx.Response(response.status_code, content=await response.aread())
