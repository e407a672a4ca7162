"""Routes that change and show the store, for whoever holds the admin key.

vLLM's own check does not cover them. No handler declares a body, so FastAPI reads none, and each
reads its own only after the key has been checked.
"""

import asyncio
import codecs
import hashlib
import os
import secrets
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, TypeVar

import msgspec
from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response
from fastapi.responses import StreamingResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.requests import ClientDisconnect

from prefixstore.client import learned_prefixes
from prefixstore.client.building import manifests, service
from prefixstore.client.building.from_learned import FromLearned
from prefixstore.client.building.manifests import Changed
from prefixstore.client.diagnose import trend
from prefixstore.client.diagnose.explain import explain
from prefixstore.client.diagnose.figures import ask_engines
from prefixstore.client.diagnose.verify import Verified
from prefixstore.common.display import format_size, printable
from prefixstore.common.errors import PrefixStoreError
from prefixstore.common.log import log
from prefixstore.common.options import ADMIN_VARIABLE
from prefixstore.common.progress import SILENT, Progress
from prefixstore.common.threads import in_thread
from prefixstore.prompts.prompt import Prompt
from prefixstore.prompts.requests import MAX_INPUTS, each_input, read_request
from prefixstore.prompts.routes import Body
from prefixstore.protocol.channel import Address
from prefixstore.server.admin import protocol
from prefixstore.server.admin.protocol import (
    Keep,
    KeepAll,
    Line,
    Registration,
    Removal,
    Verification,
)
from prefixstore.server.keeper.retries import ADMIN_STORE_SECONDS
from prefixstore.server.keeper.roster import Roster
from prefixstore.store.repair import find_damage
from prefixstore.store.store import Store
from prefixstore.store.summary import Shown, summarise

T = TypeVar("T")
_BODY_SECONDS = 120
_PULSE_SECONDS = 5
_PROGRESS_SECONDS = 0.2


def add_admin_routes(app: FastAPI, roster: Roster, inference_keys: Sequence[str | None]) -> None:
    if not (key := os.environ.get(ADMIN_VARIABLE, "").strip()):
        return
    if key in inference_keys:
        log.error("prefixstore: no admin routes, as %s is also an API key.", ADMIN_VARIABLE)
        return
    expected, routes = _hashed(key), _Routes(roster)
    scheme = HTTPBearer(scheme_name="AdminKey", auto_error=False)

    async def check_key(
        given: Annotated[HTTPAuthorizationCredentials | None, Depends(scheme)],
    ) -> None:
        if not secrets.compare_digest(_hashed(given.credentials if given else ""), expected):
            raise HTTPException(401, "This route needs the admin key.", {"Connection": "close"})

    router = APIRouter(
        prefix=protocol.PREFIX, tags=["prefixstore"], dependencies=[Depends(check_key)]
    )
    router.get("/prompts")(routes.list_prompts)
    router.get("/prompts/{name:path}")(routes.show_prompt)
    router.post("/prompts", openapi_extra=_takes(Registration))(routes.register)
    router.post("/remove", openapi_extra=_takes(Removal))(routes.remove)
    router.post("/explain", openapi_extra=_takes(dict))(routes.explain)
    router.get("/learned")(routes.list_learned)
    router.post("/keep", openapi_extra=_takes(Keep))(routes.keep)
    router.post("/keep-all", openapi_extra=_takes(KeepAll))(routes.keep_all)
    router.post("/verify", openapi_extra=_takes(Verification))(routes.verify)
    router.get("/status")(routes.status)
    app.include_router(router)
    app.openapi_schema = None


class _Routes:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._queue = threading.BoundedSemaphore(protocol.MAX_QUEUE)
        self._one_change = threading.Lock()

    async def list_prompts(self) -> Response:
        """List the registered prompts."""
        return _json(await self._run(None, lambda _: summarise(self._store())))

    async def show_prompt(self, name: str) -> Response:
        """Show a prompt's text and states."""

        def decode(tokens: list[int]) -> str:
            with suppress(PrefixStoreError):
                return self._roster.first().frontend.decode(tokens)
            return ""

        def job(_: bytes) -> Shown:
            return learned_prefixes.show(self._store(), self._known_sockets(), name, decode)

        return _json(await self._run(None, job))

    async def remove(self, request: Request) -> Response:
        """Remove all of these prompts and learned prefixes, or none."""

        def job(body: bytes) -> list[str]:
            names = _parsed(body, Removal).names
            learned_prefixes.remove(self._store(), self._known_sockets(), names)
            return names

        return _json({"removed": await self._run(request, job)})

    async def explain(self, request: Request) -> Response:
        """Say what the request in the body would hit, or why it would miss."""

        def job(body: bytes) -> object:
            sent = protocol.parse_request(body, "The request")
            return explain(self._store(), self._roster.first().frontend, sent, "The request")

        return _json(await self._run(request, job))

    async def list_learned(self) -> Response:
        """List the prefixes that the server has learned."""

        def job(_: bytes) -> object:
            return learned_prefixes.list_learned(
                self._sockets(), self._roster.first().frontend.decode
            )

        return _json(await self._run(None, job))

    async def keep(self, request: Request) -> Response:
        """Register learned prefixes."""

        def job(body: bytes) -> object:
            wanted = _parsed(body, Keep)
            return self._from_learned(wanted, SILENT).these(wanted.ids)

        return _json(await self._run(request, job))

    async def keep_all(self, request: Request) -> Response:
        """Register what comes before any user's turn. It answers as POST /prompts does."""
        wanted = await self._run(request, lambda body: _parsed(body, KeepAll))
        return self._stream(
            lambda lines: self._from_learned(wanted, lines).before_users(
                self._roster.first().frontend
            )
        )

    async def verify(self, request: Request) -> Response:
        """Check the store, and compare answers. It answers as POST /prompts does."""

        def check(body: bytes) -> tuple[Verification, list[Body]]:
            wanted, inputs = _parsed(body, Verification), []
            for number, data in enumerate(wanted.requests, 1):
                where = f"Request {number}"
                inputs += each_input(
                    read_request(protocol.parse_request(bytes(data), where), where)
                )
                if len(inputs) > MAX_INPUTS:
                    raise PrefixStoreError(f"That is over {MAX_INPUTS:,} inputs. Send fewer.")
            return wanted, inputs

        wanted, inputs = await self._run(request, check)

        def job(progress: Progress) -> Verified:
            store = self._store(progress)
            damage = find_damage(store, wanted.deep)
            found = Verified(damage.prompts, damage.states, damage.problems)
            if damage.problems:
                return found
            return found.with_answers(store, self._roster.all(), inputs, wanted.tolerance, progress)

        return self._stream(job)

    async def status(self, minutes: int = 0) -> Response:
        """Say what the server has saved: in the last minutes, or with 0 since it started."""

        def job(_: bytes) -> object:
            return trend.status(partial(ask_engines, self._sockets()), minutes)

        return _json(await self._run(None, job))

    async def register(self, request: Request) -> Response:
        """Add or replace prompts. The answer is JSON Lines: progress, then `result` or `error`."""

        def check(body: bytes) -> tuple[Registration, list[Prompt]]:
            change = _parsed(body, Registration)
            prompts = [each.checked() for each in change.prompts]
            if len({prompt.name for prompt in prompts}) < len(prompts):
                raise PrefixStoreError("Two prompts in the body have one name. Rename one.")
            return change, prompts

        change, prompts = await self._run(request, check)
        return self._stream(lambda lines: self._change(change, prompts, lines))

    def _stream(self, job: Callable[[Progress], object]) -> Response:
        lines = _Lines()
        started = self._start(lambda: job(lines))
        return StreamingResponse(lines.until(started), media_type="application/x-ndjson")

    def _from_learned(self, wanted: KeepAll, progress: Progress) -> FromLearned:
        return FromLearned(
            self._store(progress), self._sockets(), wanted.name, wanted.common, progress
        )

    def _store(self, progress: Progress = SILENT) -> Store:
        return Store(self._roster.folder.path, progress, ADMIN_STORE_SECONDS)

    def _sockets(self) -> list[Address]:
        return [engine.address for engine in self._roster.all()]

    def _known_sockets(self) -> list[Address]:
        """For work that the store can do while the server is down."""
        with suppress(PrefixStoreError):
            return self._sockets()
        return []

    def _change(self, change: Registration, prompts: list[Prompt], progress: Progress) -> Changed:
        with self._one_change:
            return manifests.apply(
                self._store(progress),
                prompts,
                lambda _: service.OnRunningEngine(self._roster.first()) if change.build else None,
                prune=change.prune,
                dry_run=change.dry_run,
                force=change.force,
                progress=progress,
            )

    async def _run(self, request: Request | None, job: Callable[[bytes], T]) -> T:
        self._enter_queue()
        try:
            body = b"" if request is None else await _read(request)
        finally:
            self._queue.release()
        try:
            return await self._start(lambda: job(body))
        except PrefixStoreError as error:
            raise HTTPException(400, printable(str(error))) from None

    def _start(self, job: Callable[[], T]) -> "asyncio.Future[T]":
        """It keeps its place in the queue until it ends, even if its client has gone."""
        self._enter_queue()
        result = in_thread(job)
        result.add_done_callback(lambda _: self._queue.release())
        return asyncio.wrap_future(result)

    def _enter_queue(self) -> None:
        if not self._queue.acquire(blocking=False):
            message = f"The limit of {protocol.MAX_QUEUE} admin requests are under way. Try later."
            raise HTTPException(429, message, {"Retry-After": "5"})


class _Lines(Progress):
    def __init__(self) -> None:
        self._lines: deque[Line] = deque(maxlen=1000)
        self._sent = 0.0

    def note(self, message: str) -> None:
        self._lines.append(Line(note=printable(message)))

    def update(self, stage: str, done: int, total: int) -> None:
        if done in (0, total) or time.monotonic() > self._sent + _PROGRESS_SECONDS:
            self._sent = time.monotonic()
            self._lines.append(Line(stage=stage, done=done, total=total))

    async def until(self, job: "asyncio.Future[object]") -> AsyncIterator[bytes]:
        """A pulse keeps proxies from closing a quiet connection."""
        pulse = 0.0
        while self._lines or not job.done():
            if self._lines or time.monotonic() > pulse:
                pulse = time.monotonic() + _PULSE_SECONDS
                yield msgspec.json.encode(self._lines.popleft() if self._lines else Line()) + b"\n"
            else:
                await asyncio.wait([job], timeout=_PROGRESS_SECONDS)
        try:
            last = Line(result=job.result())
        except (PrefixStoreError, OSError) as error:
            last = Line(error=printable(str(error)))
        except Exception as error:  # the status has been sent, so only a last line can tell
            log.exception("prefixstore: an admin request failed.")
            last = Line(error=f"The server met a {type(error).__name__}. See its log.")
        yield msgspec.json.encode(last) + b"\n"


async def _read(request: Request) -> bytes:
    limit, body = protocol.MAX_BODY_BYTES, bytearray()
    message = f"The body is over the limit of {format_size(limit)}. Send fewer prompts at a time."
    too_large = HTTPException(413, message, {"Connection": "close"})
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    with suppress(TimeoutError, ClientDisconnect):
        async with asyncio.timeout(_BODY_SECONDS):
            async for piece in request.stream():
                body += piece
                if len(body) > limit:
                    raise too_large
        return bytes(body).removeprefix(codecs.BOM_UTF8)
    raise HTTPException(408, f"The body did not arrive in {_BODY_SECONDS} seconds.")


def _parsed(body: bytes, kind: type[T]) -> T:
    if sum(map(body.count, b"[{")) > protocol.MAX_BRACKETS_IN_BODY:
        raise PrefixStoreError(
            f"The body has over the limit of {protocol.MAX_BRACKETS_IN_BODY:,} opening brackets. "
            "Send fewer prompts at a time."
        )
    try:
        return msgspec.json.decode(body, type=kind)
    except (ValueError, RecursionError) as error:
        raise PrefixStoreError(f"The body is not valid: {str(error)[:300]}. Correct it.") from None


def _json(value: object) -> Response:
    return Response(msgspec.json.encode(value), media_type="application/json")


def _hashed(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()


def _takes(kind: type) -> dict[str, Any]:
    """The body's schema, with nothing in it by reference."""
    (schema,), parts = msgspec.json.schema_components([kind], ref_template="{name}")

    def inlined(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        whole = parts[value["$ref"]] if "$ref" in value else value
        return {key: inlined(each) for key, each in whole.items()}

    content = {"application/json": {"schema": inlined(schema)}}
    return {"requestBody": {"required": True, "content": content}}
