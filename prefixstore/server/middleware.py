"""What prefixstore adds to vLLM's API server. Clients' requests pass straight through."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable, MutableMapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx

from prefixstore import arguments
from prefixstore.build.client import Client
from prefixstore.build.connection import TIMEOUT, bearer
from prefixstore.compat.config import channel_address
from prefixstore.options import ConnectorOptions
from prefixstore.server.admin_routes import add_admin_routes
from prefixstore.server.keeper import Keeper
from prefixstore.server.render_route import add_render_route
from prefixstore.store.folder import Folder

Message = MutableMapping[str, Any]
Send = Callable[[Message], Awaitable[None]]


class RenderRoute:
    """ASGI middleware that acts at the end of start-up, and at the start of shutdown."""

    def __init__(self, app: Any) -> None:
        self._app = app

    async def __call__(self, scope: Message, receive: Any, send: Send) -> None:
        if scope["type"] != "lifespan":
            await self._app(scope, receive, send)
            return

        async def send_when_ready(message: Message) -> None:
            if message["type"] == "lifespan.startup.complete":
                await self.start(scope["app"])
            await send(message)

        async def receive_and_stop() -> Any:
            if (message := await receive())["type"] == "lifespan.shutdown":
                self.stop()
            return message

        await self._app(scope, receive_and_stop, send_when_ready)

    async def start(self, app: Any) -> None:
        add_render_route(app)

    def stop(self) -> None:
        """Nothing runs in the background here."""


class BuildBeforeServing(RenderRoute):
    """Holds back the end of start-up until every state is built, and then keeps them so."""

    _keeper: Keeper | None = None

    async def start(self, app: Any) -> None:
        await super().start(app)
        loop, done, config = asyncio.get_running_loop(), asyncio.Event(), app.state.vllm_config
        options = ConnectorOptions.among(config.kv_transfer_config)
        keys = app.state.args.api_key or [os.environ.get("VLLM_API_KEY")]

        def client_with(headers: dict[str, str]) -> Client:
            http = httpx.Client(
                transport=_OwnRoutes(app, loop),
                base_url="http://localhost",
                headers=bearer(keys[0]) | headers,
                timeout=TIMEOUT,
            )
            return Client(http, folder=Folder(options.store))

        client, ranks = client_with({}), range(config.parallel_config.data_parallel_size)
        here = {r: each for r in ranks if (each := channel_address(config, r)).is_there()}
        engines = {
            address: client_with({"X-data-parallel-rank": str(rank)}) if len(here) > 1 else client
            for rank, address in here.items()
        }
        add_admin_routes(app, options.store, client, keys, list(engines))
        model = arguments.located(app.state.args.model, Path.cwd())
        keeper = self._keeper = Keeper(options, client, engines, model)

        def keep() -> None:
            is_first = config.parallel_config._api_process_rank <= 0
            try:
                keeper.catch_up(is_first)
            finally:
                with suppress(RuntimeError):  # the server was stopped meanwhile
                    loop.call_soon_threadsafe(done.set)
            if is_first:
                keeper.keep_up()

        # A daemon, so that a signal during a long build ends the process.
        threading.Thread(target=keep, name="prefixstore-keeper", daemon=True).start()
        await done.wait()

    def stop(self) -> None:
        if self._keeper is not None:
            self._keeper.stopped.set()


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
