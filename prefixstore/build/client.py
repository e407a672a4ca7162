"""A vLLM server as a frontend."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

import httpx

from prefixstore.build.connection import NOT_SERVED, UNIX, Connection, open_http
from prefixstore.build.frontend import CANARIES, Prefill
from prefixstore.build.plain import PlainRenderer
from prefixstore.control.tickets import Trial, open_mailbox, trial_ticket
from prefixstore.errors import PrefixStoreError, RefusedError
from prefixstore.prompts.requests import rendered_fields, without_tool_parser
from prefixstore.prompts.routes import Body
from prefixstore.store.folder import Folder
from prefixstore.store.records import unpack_tokens

# Under /v1, so that vLLM's API key guards it. It is between our own processes, and not public.
RENDER_ROUTE = "/v1/prefixstore/render"

T = TypeVar("T")


def connect(url: str, api_key: str | None, folder: Folder, certificate: str = "") -> "Client":
    socket = url.removeprefix(UNIX) if url.startswith(UNIX) else None
    return Client(open_http(url, api_key, certificate), socket, folder)


class Client(Connection):
    def __init__(
        self, http: httpx.Client, socket: str | None = None, folder: Folder | None = None
    ) -> None:
        """`folder` is that of the store that the server is thought to run on."""
        super().__init__(http, socket)
        self._folder = folder
        self._plain = PlainRenderer(self, self._observed_tokens)

    def render(self, body: Body) -> list[int]:
        body = rendered_fields(body)
        try:
            return self._render(body)
        except RefusedError as error:
            # With no tool parser, clients can only send tools with the choice "none".
            if "--tool-call-parser" not in str(error):
                raise
            return self._render(without_tool_parser(body))

    def decode(self, tokens: list[int]) -> str:
        return str(self.post("/detokenize", {"tokens": tokens})["prompt"])

    def prefill(self, prefills: Sequence[Prefill]) -> None:
        options = {"max_tokens": 1, "temperature": 0} if self.generates else {}

        def send(each: Prefill) -> None:
            body = {"prompt_token_ids": each.tokens, "cache_salt": each.salt} | options
            self.send(body | {"model": each.adapter or self.model})

        at_once([functools.partial(send, each) for each in prefills])

    @property
    def pools_every_token(self) -> bool:
        return bool(self._about and self._about["pools_every_token"])

    @functools.cached_property
    def _about(self) -> Body | None:
        """None if the server lacks our route."""
        try:
            return dict(self.call("GET", RENDER_ROUTE))
        except RefusedError as error:
            if error.status not in NOT_SERVED:
                raise
            return None

    def _render(self, body: Body) -> list[int]:
        # Stored renderer digests of pooling models come from /tokenize.
        if body in CANARIES and not self.generates:
            return self._plain.tokenize(body)
        if self._about is None:
            return self._plain.render(body)
        return list(self.call("POST", RENDER_ROUTE, body))

    def _observed_tokens(self, body: Body) -> list[int]:
        if self._folder is None or not self._folder.writable():
            raise PrefixStoreError(
                "This server does not say how it renders such a request. Start it with "
                "`prefixstore serve`, or leave out --url and name the model with --model."
            )
        with open_mailbox(self._folder) as mailbox:
            salt = mailbox.file(trial_ticket(Trial()))
            self.send(body | {"cache_salt": salt})
            return unpack_tokens(mailbox.answer(salt).seen.tokens)


def at_once(jobs: Sequence[Callable[[], T]]) -> list[T]:
    results: dict[int, T] = {}
    errors: list[Exception] = []

    def run(number: int) -> None:
        try:
            results[number] = jobs[number]()
        except Exception as error:
            errors.append(error)

    # Daemons, unlike an executor's threads, so that a signal ends the process at once.
    threads = [threading.Thread(target=run, args=[n], daemon=True) for n in range(len(jobs))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
    return [results[number] for number in range(len(jobs))]
