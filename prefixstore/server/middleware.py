"""Building missing states inside vLLM's API server, before it accepts a connection."""

import asyncio
import logging
import os
import threading
from collections.abc import Awaitable, Callable, MutableMapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx
from msgspec.structs import replace

from prefixstore import arguments
from prefixstore.build.builder import Builder
from prefixstore.build.client import TIMEOUT, Client, bearer
from prefixstore.control import presence
from prefixstore.display import count, printable
from prefixstore.errors import PrefixStoreError
from prefixstore.options import ConnectorOptions
from prefixstore.store.garbage import tidy
from prefixstore.store.store import Store

Message = MutableMapping[str, Any]
Send = Callable[[Message], Awaitable[None]]

log = logging.getLogger("vllm.prefixstore")


class BuildBeforeServing:
    """ASGI middleware that holds back the end of start-up. Requests pass straight through."""

    def __init__(self, app: Any) -> None:
        self._app = app

    async def __call__(self, scope: Message, receive: Any, send: Send) -> None:
        if scope["type"] != "lifespan":
            await self._app(scope, receive, send)
            return

        async def send_once_built(message: Message) -> None:
            if message["type"] == "lifespan.startup.complete":
                await _build_in_thread(scope["app"])
            await send(message)

        await self._app(scope, receive, send_once_built)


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
        try:
            http = httpx.Client(
                transport=_OwnRoutes(app, loop),
                base_url="http://localhost",
                headers=bearer(keys[0]),
                timeout=TIMEOUT,
            )
            _build_missing(Store(options.store), Client(http), app.state.args.model)
        except PrefixStoreError as error:
            log.warning("prefixstore: cannot build states. %s", printable(str(error)))
        finally:
            with suppress(RuntimeError):  # the server was stopped meanwhile
                loop.call_soon_threadsafe(done.set)

    # A daemon, so that a signal during a long build ends the process.
    threading.Thread(target=build, name="prefixstore-build", daemon=True).start()
    await done.wait()


def _build_missing(store: Store, client: Client, model: str) -> None:
    if not store.folder.writable():
        log.info("prefixstore: the store is read-only, so no states are built.")
        return
    with presence.sole_builder(store.folder):
        builder = Builder(store, client)
        missing = builder.missing()
        for number, prompt in enumerate(missing, 1):
            try:
                result = builder.rebuild(prompt)
            except PrefixStoreError as error:
                log.warning("prefixstore: %s", printable(str(error)))
                continue
            tokens = count(result.prompt.tokens, "token")
            log.info(
                "prefixstore: built %r, %s (%d of %d).", prompt.name, tokens, number, len(missing)
            )
            for warning in result.warnings:
                log.warning("prefixstore: %r: %s", prompt.name, warning)
        if missing:
            tidy(store)
        _note_engine(store, builder, model)


def _note_engine(store: Store, builder: Builder, model: str) -> None:
    """After an upgrade, `list` and `gc --old` should take this engine for the current one."""
    with store.write() as txn:
        settings = txn.settings()
        current = replace(settings, fingerprint=builder.fingerprint.id, renderer=builder.renderer)
        if current != settings and settings.model in ("", arguments.located(model, Path.cwd())):
            txn.put_settings(replace(current, inputs=""))
