"""Building missing states inside vLLM's API server, before it accepts a connection."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable, MutableMapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx

from prefixstore import arguments
from prefixstore.build import service
from prefixstore.build.client import Client
from prefixstore.build.connection import TIMEOUT, bearer
from prefixstore.build.frontend import renderer_digest
from prefixstore.control import renderer
from prefixstore.display import printable
from prefixstore.errors import PrefixStoreError
from prefixstore.log import log
from prefixstore.options import ConnectorOptions
from prefixstore.progress import Progress
from prefixstore.server.render_route import add_render_route
from prefixstore.store.folder import Folder
from prefixstore.store.store import Store

Message = MutableMapping[str, Any]
Send = Callable[[Message], Awaitable[None]]


class RenderRoute:
    """ASGI middleware that acts at the end of start-up. Requests pass straight through."""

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

        await self._app(scope, receive, send_when_ready)

    async def start(self, app: Any) -> None:
        add_render_route(app)


class BuildBeforeServing(RenderRoute):
    async def start(self, app: Any) -> None:
        await super().start(app)
        await _build_in_thread(app)


class _OwnRoutes(httpx.BaseTransport):
    """Lets a thread call the server's routes before there is a socket to call them on."""

    def __init__(self, app: Any, loop: asyncio.AbstractEventLoop) -> None:
        self._asgi = httpx.ASGITransport(app, raise_app_exceptions=False)
        self._loop = loop

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        return asyncio.run_coroutine_threadsafe(self._handle(request), self._loop).result()

    async def _handle(self, request: httpx.Request) -> httpx.Response:
        response = await self._asgi.handle_async_request(request)
        return httpx.Response(response.status_code, content=await response.aread())


async def _build_in_thread(app: Any) -> None:
    loop, done = asyncio.get_running_loop(), asyncio.Event()
    config = app.state.vllm_config
    options = ConnectorOptions.parse(config.kv_transfer_config.kv_connector_extra_config)
    keys = app.state.args.api_key or [os.environ.get("VLLM_API_KEY")]

    def build() -> None:
        digest = None
        try:
            http = httpx.Client(
                transport=_OwnRoutes(app, loop),
                base_url="http://localhost",
                headers=bearer(keys[0]),
                timeout=TIMEOUT,
            )
            client, store = (
                Client(http, folder=Folder(options.store)),
                Store(options.store, _Logged()),
            )
            digest = renderer_digest(client)
            if store.folder.writable():
                model = arguments.located(app.state.args.model, Path.cwd())
                service.rebuild(store, client, model, store.progress)
            else:
                log.info("prefixstore: the store is read-only, so no states are built.")
        except PrefixStoreError as error:
            log.warning("prefixstore: cannot build states. %s", printable(str(error)))
        finally:
            renderer.tell(digest)
            with suppress(RuntimeError):  # the server was stopped meanwhile
                loop.call_soon_threadsafe(done.set)

    # A daemon, so that a signal during a long build ends the process.
    threading.Thread(target=build, name="prefixstore-build", daemon=True).start()
    await done.wait()


class _Logged(Progress):
    def note(self, message: str) -> None:
        log.info("prefixstore: %s", printable(message))

    def warn(self, message: str) -> None:
        log.warning("prefixstore: %s", printable(message))
