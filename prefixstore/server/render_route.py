"""A route that gives any request's tokens without running it, for our own commands."""

from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse

from prefixstore.client.frontends.client import RENDER_ROUTE
from prefixstore.common.errors import PrefixStoreError, RefusedError
from prefixstore.compat.rendering import ServerRenderer
from prefixstore.prompts.passages import first_media
from prefixstore.prompts.requests import checked_request


def add_render_route(app: FastAPI) -> None:
    renderer = ServerRenderer(app.state)

    async def render(request: Request) -> Any:
        if request.method == "GET":
            return JSONResponse({"pools_every_token": renderer.pools_every_token})
        try:
            body = checked_request(await request.json(), "The request")
            if first_media(body):
                raise PrefixStoreError("Only text can be rendered here.")
            return JSONResponse(await renderer.render(body))
        except (AttributeError, ImportError) as error:  # this vLLM renders such a body another way
            return JSONResponse({"error": {"message": str(error)}}, 501)
        except (PrefixStoreError, ValueError) as error:
            message = error.cause if isinstance(error, RefusedError) else str(error)
            return JSONResponse(
                {
                    "error": {
                        "message": " ".join(message.split()),
                        "param": getattr(error, "parameter", None),
                    }
                },
                400,
            )

    app.add_api_route(RENDER_ROUTE, render, methods=["GET", "POST"], include_in_schema=False)
