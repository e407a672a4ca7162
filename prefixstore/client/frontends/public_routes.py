"""Rendering on a server that lacks our render route, with as few prefills as can be."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec

from prefixstore.client.frontends.connection import NOT_SERVED, Connection
from prefixstore.common.errors import RefusedError
from prefixstore.prompts.passages import turns_field
from prefixstore.prompts.requests import as_sent, template_options, token_ids
from prefixstore.prompts.routes import TRUNCATING_FIELDS, Body, Route, route_of
from prefixstore.protocol.tickets import cold_salt

_TEXT = " Canary: café. \n"
_SCHEMA = {"type": "object"}
_TOOLS = {
    Route.CHAT: {"type": "function", "function": {"name": "f", "parameters": _SCHEMA}},
    Route.RESPONSES: {"type": "function", "name": "f", "parameters": _SCHEMA},
    Route.MESSAGES: {"name": "f", "input_schema": _SCHEMA},
}


class PublicRoutes:
    """/tokenize costs no prefill, but it takes only chat and completion bodies, and renders some
    options unlike the real routes. So each set of options is first tried on a short request."""

    def __init__(self, server: Connection, observe: Callable[[Body], list[int]]) -> None:
        """`observe` runs a request, and asks the engine what tokens it had."""
        self._server, self._observe = server, observe
        self._faithful: dict[str, bool] = {}

    def render(self, body: Body) -> list[int]:
        try:
            return self._render(body)
        except RefusedError as error:
            is_convertible = route_of(body) in (Route.MESSAGES, Route.RESPONSES)
            if not (is_convertible and error.status in NOT_SERVED and find_spec("vllm")):
                raise
        # The server lacks that route, so a gateway would send the same turns as a chat.
        return self._render(_as_chat(body))

    def _render(self, body: Body) -> list[int]:
        route, _ = as_sent(body, self._server.generates)
        if body.keys().isdisjoint(TRUNCATING_FIELDS) and route is not Route.SCORE:
            if route in (Route.COMPLETION, Route.INPUT) and "messages" not in body:
                options = {k: body[k] for k in ("add_special_tokens",) if k in body}
                text = body.get("prompt", body.get("input"))
                return token_ids(body) or self.tokenize({"prompt": text} | options)
            if self._is_faithful(body):
                return self.tokenize(body)
        return self._run(body)

    def tokenize(self, body: Body) -> list[int]:
        if "prompt" not in body:
            if route_of(body) is not Route.CHAT:
                body = _as_chat(body)
            special = {k: body[k] for k in ("add_special_tokens",) if k in body}
            ending = {"add_generation_prompt": True}
            body = ending | {"messages": body["messages"]} | template_options(body) | special
        return list(self._server.post("/tokenize", body)["tokens"])

    def _is_faithful(self, body: Body) -> bool:
        route = route_of(body)
        if route is not Route.CHAT and find_spec("vllm") is None:
            return False
        canary = _canary(body)
        if (key := json.dumps(canary, sort_keys=True)) not in self._faithful:
            self._faithful[key] = False
            with suppress(RefusedError, AttributeError, ImportError):  # also a vLLM that has moved
                self._faithful[key] = self._run(canary) == self.tokenize(canary)
        return self._faithful[key]

    def _run(self, body: Body) -> list[int]:
        route = route_of(body)
        if not self._server.generates or route not in (Route.CHAT, Route.COMPLETION):
            return self._observe(body)
        answer = self._server.send(body | {"return_token_ids": True, "cache_salt": cold_salt()})
        return list(answer.get("prompt_token_ids") or answer["choices"][0]["prompt_token_ids"])


def _as_chat(body: Body) -> Body:
    # Importing vLLM can log, by default into the command's own output.
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    from prefixstore.compat.rendering import as_chat

    return as_chat(body)


def _canary(body: Body) -> Body:
    """A short request of the same route and options."""
    route = route_of(body)
    route = Route.RESPONSES if route is Route.INPUT else route
    system = {Route.RESPONSES: "instructions", Route.MESSAGES: "system"}.get(route)
    turns = [{"role": role, "content": _TEXT} for role in ("system", "user")[bool(system) :]]
    canary = body | {"input" if route is Route.RESPONSES else turns_field(body): turns}
    if body.get("tools"):
        canary["tools"] = [_TOOLS[route]]
        if "name" in json.dumps(body.get("tool_choice")):
            return body
    return canary | ({system: _TEXT} if system else {})
