"""--admin-port: readiness, our metrics and the admin routes, whatever vLLM's front end is.

It keeps nothing itself. Each answer comes from the engines' sockets.
"""

import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.exceptions import HTTPException

from prefixstore.common.errors import PrefixStoreError
from prefixstore.common.threads import in_thread
from prefixstore.protocol.messages import GetMetrics, GetStatus, KeeperReport, Metrics, Status
from prefixstore.server.admin.handlers import add_admin_routes
from prefixstore.server.admin.protocol import AdminPort
from prefixstore.server.keeper.collectors import EngineMetrics, FollowMetrics
from prefixstore.server.keeper.roster import Roster

_ANSWER_SECONDS = 5.0


@contextmanager
def serving(where: AdminPort, roster: Roster) -> Iterator[None]:
    config = uvicorn.Config(
        make_app(roster, where.inference_keys),
        log_config=None,
        access_log=False,
        lifespan="off",
        ssl_certfile=where.certificate,
        ssl_keyfile=where.private_key,
    )
    family = socket.AF_INET6 if ":" in where.host else socket.AF_INET
    try:
        config.load()
        listening = socket.create_server((where.host, where.port), family=family)
    except (OSError, UnicodeError, TypeError) as error:
        raise PrefixStoreError(
            f"Cannot listen on port {where.port} of {where.host}: {error}. Check --admin-port, "
            "--host and any certificate."
        ) from None
    server = uvicorn.Server(config)
    in_thread(lambda: server.run([listening]))
    try:
        yield
    finally:
        server.should_exit = True


def make_app(roster: Roster, inference_keys: Sequence[str]) -> FastAPI:
    app = FastAPI(title="prefixstore", docs_url=None, redoc_url=None)

    def keeper_reports() -> list[KeeperReport]:
        """Empty if any engine does not answer."""
        with suppress(PrefixStoreError):
            addresses = [engine.address for engine in roster.engines]
            return [each.ask(GetStatus(), Status, _ANSWER_SECONDS).keeper for each in addresses]
        return []

    def ready() -> Response:
        """200 once the server is up, and each prompt is built or has been logged as failed."""
        if not (reports := keeper_reports()):
            return PlainTextResponse("Waiting for the server.\n", 503)
        if not all(each.is_ready for each in reports):
            return PlainTextResponse("Building states.\n", 503)
        return PlainTextResponse("Ready.\n")

    def metrics() -> Response:
        """Prometheus metrics."""
        registry, answers = CollectorRegistry(), []
        for engine in roster.engines:
            with suppress(PrefixStoreError):
                figures = engine.address.ask(GetMetrics(), Metrics, _ANSWER_SECONDS)
                answers.append((engine.identity, figures))
        registry.register(EngineMetrics(answers))
        if follows := [each.follow for each in keeper_reports() if each.follow]:
            FollowMetrics(registry).show(follows[0])
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    def as_vllm_would(request: Request, error: HTTPException) -> Response:
        return JSONResponse({"error": {"message": error.detail}}, error.status_code, error.headers)

    app.get("/ready")(ready)
    app.get("/metrics")(metrics)
    app.add_exception_handler(HTTPException, as_vllm_would)
    add_admin_routes(app, roster, inference_keys)
    return app
