"""Talking to a vLLM server through its ordinary HTTP routes."""

import functools
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import httpx

from prefixstore.build.frontend import CANARIES, Prefill
from prefixstore.control.tickets import cold_salt
from prefixstore.errors import PrefixStoreError, UsageError
from prefixstore.prompts.prompt import Body

TIMEOUT = httpx.Timeout(1800, connect=10)
_TOKENIZE_FIELDS = {"messages", "tools", "chat_template_kwargs", "add_special_tokens"}
_NOT_SERVED = (403, 404, 405, 501)


class RefusedError(PrefixStoreError):
    """The server answered with an error."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"vLLM refused the request ({status}): {message[:400]}")
        self.status = status


def bearer(api_key: str | None) -> dict[str, str]:
    if api_key and not (api_key.isascii() and api_key.isprintable()):
        raise UsageError("The API key holds characters that HTTP cannot carry. Check it.")
    return {"Authorization": f"Bearer {api_key}"} if api_key else {}


def connect(url: str, api_key: str | None) -> "Client":
    base = url.rstrip("/").removesuffix("/v1")
    try:
        parsed = httpx.URL(base)
    except httpx.InvalidURL:
        parsed = httpx.URL()
    if parsed.scheme not in ("http", "https") or not parsed.host:
        raise UsageError(f"{url!r} is not a server's URL. Write it like http://127.0.0.1:8000.")
    # The server shares the store, so it is on this machine, and no proxy belongs in between.
    return Client(
        httpx.Client(base_url=base, headers=bearer(api_key), timeout=TIMEOUT, trust_env=False)
    )


class Client:
    def __init__(self, http: httpx.Client, socket: str | None = None) -> None:
        self.http, self.socket = http, socket
        self._has_render_route = True
        self._generates = True

    def render(self, body: Body) -> list[int]:
        if "messages" not in body:
            return self._tokenize(body)
        if self._has_render_route:
            try:
                return self._render_route(body)
            except RefusedError as error:
                if error.status not in _NOT_SERVED:
                    raise
                self._has_render_route = False
        if body.keys() <= _TOKENIZE_FIELDS and self._tokenize_is_faithful:
            return self._tokenize(body)
        return self._tokens_of_real_request(body)

    def decode(self, tokens: list[int]) -> str:
        return str(self.post("/detokenize", {"tokens": tokens})["prompt"])

    def prefill(self, prefills: Sequence[Prefill]) -> None:
        errors: list[PrefixStoreError] = []

        def send(prefill: Prefill) -> None:
            try:
                self._prefill(*prefill)
            except PrefixStoreError as error:
                errors.append(error)

        # Daemons, unlike an executor's threads, so that a signal ends the process at once.
        threads = [threading.Thread(target=send, args=[each], daemon=True) for each in prefills]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        if errors:
            raise errors[0]

    def _prefill(self, tokens: list[int], salt: str, adapter: str) -> None:
        body: Body = {"cache_salt": salt} | ({"model": adapter} if adapter else {})
        if self._generates:
            try:
                self.post(
                    "/v1/completions", body | {"prompt": tokens, "max_tokens": 1, "temperature": 0}
                )
                return
            except RefusedError as error:
                if error.status not in _NOT_SERVED:
                    raise
                self._generates = False
        self.post("/pooling", body | {"input": tokens})

    def adapters(self) -> list[str]:
        return [card["id"] for card in self._models if card.get("parent")]

    def post(self, route: str, body: Body) -> Any:
        return self._call("POST", route, {"model": self.model} | body)

    @property
    def model(self) -> str:
        return str(self._models[0]["id"])

    @functools.cached_property
    def _models(self) -> list[Body]:
        try:
            cards = [card for card in self._call("GET", "/v1/models", None)["data"] if card["id"]]
        except (RefusedError, KeyError, TypeError):
            cards = []
        if not cards:
            raise self._not_vllm()
        return cards

    @functools.cached_property
    def _tokenize_is_faithful(self) -> bool:
        """/tokenize costs no prefill, but for some models it does not render as chat does."""
        with suppress(RefusedError):
            return self._tokens_of_real_request(CANARIES[1]) == self._tokenize(CANARIES[1])
        return True

    def _render_route(self, body: Body) -> list[int]:
        try:
            answer = self.post("/v1/chat/completions/render", body | {"max_tokens": 1})
        except RefusedError as error:
            # With no tool parser, clients can only send tools with the choice "none".
            if "tool_choice" in body or "--enable-auto-tool-choice" not in str(error):
                raise
            return self._render_route(body | {"tool_choice": "none"})
        return list(answer["token_ids"])

    def _tokenize(self, body: Body) -> list[int]:
        return list(self.post("/tokenize", body)["tokens"])

    def _tokens_of_real_request(self, body: Body) -> list[int]:
        extra = {"max_tokens": 1, "return_token_ids": True, "cache_salt": cold_salt()}
        return list(self.post("/v1/chat/completions", body | extra)["prompt_token_ids"])

    def _call(self, method: str, route: str, body: Body | None) -> Any:
        try:
            response = self.http.request(method, route, json=body)
        except httpx.HTTPError as error:
            raise PrefixStoreError(
                f"No answer from the server at {self._shown_url}: {error}. Check that it is "
                "running and the URL is right."
            ) from None
        except ValueError as error:
            raise PrefixStoreError(f"The request cannot be sent: {error}. Correct it.") from None
        if response.status_code == 401:
            raise PrefixStoreError(
                f"The server at {self._shown_url} wants its API key. Give it in VLLM_API_KEY or "
                "with --api-key."
            )
        if response.is_error:
            message = response.text
            with suppress(ValueError, KeyError, TypeError):
                message = str(response.json()["error"]["message"])
            raise RefusedError(response.status_code, message)
        try:
            return response.json()
        except ValueError:
            raise self._not_vllm() from None

    @property
    def _shown_url(self) -> str:
        return str(self.http.base_url.copy_with(username=None, password=None))

    def _not_vllm(self) -> PrefixStoreError:
        return PrefixStoreError(f"{self._shown_url} does not answer as vLLM does. Check the URL.")
