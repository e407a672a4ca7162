"""HTTP to a vLLM server, with every failure turned into an error that says what to do."""

import functools
import os
import ssl
import time
from contextlib import suppress
from typing import Any

import httpx

from prefixstore.common.errors import NotListeningError, PrefixStoreError, RefusedError, UsageError
from prefixstore.prompts.equivalents import ORIGINAL, unusual_route
from prefixstore.prompts.requests import as_sent
from prefixstore.prompts.routes import Body, Route

TIMEOUT = httpx.Timeout(1800, connect=10)
# vLLM closes a connection after 5 idle seconds, and a request sent just then would be lost.
LIMITS = httpx.Limits(max_connections=100, max_keepalive_connections=20, keepalive_expiry=2)
# About half a minute in all.
_RETRY_DELAYS = (0.05, 0.1, 0.2, 0.4, *[0.5] * 60)
NOT_SERVED = (403, 404, 405, 501)
UNIX = "unix:"
CLASSIFY, EMBED = "/classify", "/v1/embeddings"


def bearer(key: str | None) -> dict[str, str]:
    if key and not (key.isascii() and key.isprintable()):
        raise UsageError("The key holds characters that HTTP cannot carry. Check it.")
    return {"Authorization": f"Bearer {key}"} if key else {}


def open_http(
    url: str, key: str | None, certificate: str = "", remote: bool = False
) -> httpx.Client:
    """`certificate` is a file with the server's own, which is then the only one trusted. Only
    a `remote` server is reached through the environment's proxy."""
    socket = socket_of(url)
    base = "http://localhost" if socket else url.rstrip("/").removesuffix("/v1")
    try:
        parsed = httpx.URL(base)
    except httpx.InvalidURL:
        parsed = httpx.URL()
    if parsed.scheme not in ("http", "https") or not parsed.host:
        raise UsageError(
            f"{url!r} is not a server's URL. Write it like http://127.0.0.1:8000 or unix:PATH."
        )
    verify = parsed.scheme == "https" and _trust(certificate)
    # With a transport of its own, httpx puts no proxy in between.
    direct = not remote or parsed.host in ("localhost", "127.0.0.1", "::1")
    transport = httpx.HTTPTransport(verify, uds=socket, limits=LIMITS) if direct else None
    return httpx.Client(
        base_url=base,
        headers=bearer(key),
        timeout=TIMEOUT,
        verify=verify,
        transport=transport,
        limits=LIMITS,
    )


def _trust(certificate: str) -> ssl.SSLContext:
    try:
        if not certificate:
            return httpx.create_ssl_context()
        context = ssl.create_default_context(cafile=certificate)
    except OSError as error:
        file = certificate or os.environ.get("SSL_CERT_FILE")
        raise PrefixStoreError(
            f"Cannot read certificates from {file}: {error}. Check it."
        ) from None
    context.check_hostname = False
    context.verify_flags = ssl.VERIFY_X509_PARTIAL_CHAIN
    return context


class Connection:
    def __init__(
        self, http: httpx.Client, socket: str | None = None, rank: int | None = None
    ) -> None:
        """`rank` is that of the data-parallel engine that requests are for."""
        self.http, self.socket = http, socket
        self._headers = {} if rank is None else {"X-data-parallel-rank": str(rank)}
        self._served: dict[str, bool] = {}

    @functools.cached_property
    def model(self) -> str:
        return str(self._cards()[0]["id"])

    @property
    def model_path(self) -> str:
        """Its hub name, or its folder on the server's machine."""
        return str(self._cards()[0].get("root") or self.model)

    @functools.cached_property
    def is_rust(self) -> bool:
        return self._cards()[0].get("owned_by") == "vllm-frontend-rs"

    def adapters(self) -> list[str]:
        """Asked anew each time, as they can be loaded while the server runs."""
        return [card["id"] for card in self._cards() if card.get("parent")]

    @property
    def generates(self) -> bool:
        return self.serves(Route.COMPLETION)

    def serves(self, route: str) -> bool:
        """Asked with the wrong method, so that nothing runs."""
        if route not in self._served:
            self._served[route] = self.request("GET", route).status_code == 405
        return self._served[route]

    def is_paused(self) -> bool:
        """A sleeping engine is paused too. False if the server does not say."""
        with suppress(PrefixStoreError, TypeError, KeyError):
            return bool(self._call_once("GET", "/is_paused", None)["is_paused"])
        return False

    def send(self, body: Body) -> Any:
        """Run one input, on whichever route it is for."""
        if (original := body.get(ORIGINAL)) and (path := unusual_route(original)):
            ours = {name: body[name] for name in ("model", "cache_salt") if name in body}
            # Requests that run together may not share an id.
            return self.post(path, {k: v for k, v in original.items() if k != "request_id"} | ours)
        route, sent = as_sent(body, self.generates)
        paths = (CLASSIFY, EMBED, route) if route is Route.INPUT else (route,)
        return self.post(next(filter(self.serves, paths), route), sent)

    def post(self, route: str, body: Body) -> Any:
        return self.call("POST", route, {"model": self.model} | body)

    def call(self, method: str, route: str, body: Body | None = None) -> Any:
        """A request that a busy server turns away is sent again, for a while."""
        for delay in _RETRY_DELAYS:
            try:
                return self._call_once(method, route, body)
            except RefusedError as error:
                if not error.is_passing:
                    raise
            time.sleep(delay)
        return self._call_once(method, route, body)

    def _call_once(self, method: str, route: str, body: Body | None) -> Any:
        response = self.request(method, route, body)
        may_be_down = response.is_server_error and response.status_code not in NOT_SERVED
        if may_be_down and not self._is_healthy():
            raise PrefixStoreError(
                f"The engine at {self.shown_url} is down ({response.status_code}). Its log has "
                "the cause."
            )
        if response.is_error:
            message, parameter = response.text, None
            with suppress(ValueError, KeyError, TypeError):
                error = response.json()["error"]
                message, parameter = str(error["message"]), error.get("param")
            raise RefusedError(message, response.status_code, parameter)
        try:
            return response.json()
        except ValueError:
            raise self._not_vllm() from None

    def request(self, method: str, route: str, body: Body | None = None) -> httpx.Response:
        try:
            response = self.http.request(method, route, json=body, headers=self._headers)
        except httpx.HTTPError as error:
            raise no_answer(self.shown_url, error) from None
        except ValueError as error:
            raise PrefixStoreError(f"The request cannot be sent: {error}. Correct it.") from None
        if response.status_code == 401:
            raise PrefixStoreError(
                f"The server at {self.shown_url} wants its API key. Give it in VLLM_API_KEY or "
                "with --api-key."
            )
        return response

    @property
    def shown_url(self) -> str:
        return UNIX + self.socket if self.socket else shown_url(self.http)

    def _is_healthy(self) -> bool:
        """A full queue and a dead engine can answer a request with the same status."""
        try:
            return not self.request("GET", "/health").is_server_error
        except PrefixStoreError:
            return False

    def _cards(self) -> list[Body]:
        try:
            cards = [card for card in self.call("GET", "/v1/models")["data"] if card["id"]]
        except (RefusedError, KeyError, TypeError):
            cards = []
        if not cards:
            raise self._not_vllm()
        return cards

    def _not_vllm(self) -> PrefixStoreError:
        return PrefixStoreError(f"{self.shown_url} does not answer as vLLM does. Check the URL.")


def open_connection(url: str, key: str | None) -> Connection:
    """To a server that may be on another machine."""
    return Connection(open_http(url, key, remote=True), socket_of(url))


def socket_of(url: str) -> str | None:
    return url.removeprefix(UNIX) if url.startswith(UNIX) else None


def shown_url(http: httpx.Client) -> str:
    return str(http.base_url.copy_with(username=None, password=None))


def no_answer(url: str, error: httpx.HTTPError) -> PrefixStoreError:
    cause: BaseException = error
    while (inner := cause.__cause__ or cause.__context__) is not None:
        cause = inner
    remedy = "Check that it is running and the URL is right."
    if isinstance(cause, ssl.SSLCertVerificationError):
        remedy = "For a private authority, set SSL_CERT_FILE to its certificate."
    is_absent = isinstance(cause, ConnectionRefusedError | FileNotFoundError)
    kind = NotListeningError if is_absent else PrefixStoreError
    return kind(f"No answer from the server at {url}: {error}. {remedy}")
