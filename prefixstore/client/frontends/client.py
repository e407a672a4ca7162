"""A vLLM server as a frontend."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from typing import Any, NamedTuple, Self, TypeVar

import httpx

from prefixstore.client.frontends.connection import NOT_SERVED, Connection, open_http, socket_of
from prefixstore.client.frontends.frontend import (
    CANARIES,
    TOP_TOKENS,
    Prefill,
    Scores,
    pooled_scores,
)
from prefixstore.client.frontends.live_engine import LiveEngine, find_engine
from prefixstore.client.frontends.public_routes import PublicRoutes
from prefixstore.common.errors import PrefixStoreError, RefusedError
from prefixstore.common.progress import SILENT, Progress
from prefixstore.common.threads import in_thread
from prefixstore.prompts.requests import rendered_fields, send_with_usable_tool_choice
from prefixstore.prompts.routes import Body
from prefixstore.protocol.tickets import Seen, Ticket, Trial
from prefixstore.store.folder import Folder
from prefixstore.store.records import unpack_tokens

# Under /v1, so that vLLM's API key guards it. It is between our own processes, and not public.
RENDER_ROUTE = "/v1/prefixstore/render"
_PAUSE_CHECK_SECONDS = 3

T = TypeVar("T")


def connect(
    url: str,
    api_key: str | None,
    folder: Folder,
    certificate: str = "",
    progress: Progress = SILENT,
) -> "Client":
    return Client(open_http(url, api_key, certificate), socket_of(url), folder, progress=progress)


class Client(Connection):
    def __init__(
        self,
        http: httpx.Client,
        socket: str | None = None,
        folder: Folder | None = None,
        rank: int | None = None,
        progress: Progress = SILENT,
    ) -> None:
        """`folder` is that of the store that the server is thought to run on."""
        super().__init__(http, socket, rank)
        self._folder, self._progress = folder, progress
        self.process = 0
        """The API server's, if we started it."""
        self._public = PublicRoutes(self, self._observed_tokens)

    def aimed_at(self, rank: int | None) -> Self:
        """It also forgets what was known of the server, which may have restarted."""
        return type(self)(self.http, self.socket, self._folder, rank, self._progress)

    def render(self, body: Body) -> list[int]:
        return send_with_usable_tool_choice(self._render, rendered_fields(body))

    def decode(self, tokens: list[int]) -> str:
        return str(self.post("/detokenize", {"tokens": tokens})["prompt"])

    def prefill(self, prefills: Sequence[Prefill]) -> None:
        self._send_all(prefills, {"max_tokens": 1, "temperature": 0} if self.generates else {})

    def scores(self, prefills: Sequence[Prefill]) -> list[Scores]:
        if self.generates:
            options = {"max_tokens": 1, "temperature": 0, "logprobs": TOP_TOKENS}
            answers = self._send_all(prefills, options | {"return_tokens_as_token_ids": True})
            return [each["choices"][0]["logprobs"]["top_logprobs"][0] for each in answers]
        outputs = (a["data"][0] for a in self._send_all(prefills, {"use_activation": False}))
        return [pooled_scores(o.get("probs") or o.get("embedding") or o["data"]) for o in outputs]

    def _send_all(self, prefills: Sequence[Prefill], options: Body) -> list[Any]:
        def send(each: Prefill) -> Any:
            body = {"prompt_token_ids": each.tokens, "cache_salt": each.salt} | options
            return self.send(body | {"model": each.adapter or self.model})

        jobs = [functools.partial(send, each) for each in prefills]
        answers = in_thread(functools.partial(at_once, jobs))
        while wait([answers], _PAUSE_CHECK_SECONDS).not_done:
            if self.is_paused():
                self._progress.note(
                    f"Waiting for the engine at {self.shown_url}. It is paused or asleep, and runs "
                    "nothing until it gets a POST to /resume or /wake_up."
                )
                break
        return answers.result()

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
            return self._public.tokenize(body)
        try:
            if self._about is not None:
                return list(self.call("POST", RENDER_ROUTE, body))
        except RefusedError as error:
            if error.status not in NOT_SERVED:
                raise
        return self._public.render(body)

    def _observed_tokens(self, body: Body) -> list[int]:
        if self._folder is None or not self._folder.writable():
            raise PrefixStoreError(
                "This server does not say how it renders such a request. Start it with "
                "`prefixstore serve`, or leave out --url and name the model with --model."
            )
        (result,) = run_trials(self._engine, body, Ticket(Trial()))
        return unpack_tokens(result.seen.tokens)

    @functools.cached_property
    def _engine(self) -> "LiveEngine[Client]":
        assert self._folder is not None
        return find_engine(self._folder, self)


class TrialResult(NamedTuple):
    response: Body
    seen: Seen


def run_trials(engine: LiveEngine[Client], body: Body, *tickets: Ticket) -> list[TrialResult]:
    """One input of any route, once for each trial's ticket, all at once."""

    def send(salts: Sequence[str]) -> list[Body]:
        bodies = (body | {"cache_salt": salt} for salt in salts)
        return at_once([functools.partial(engine.frontend.send, each) for each in bodies])

    results = engine.run(tickets, send)
    return [TrialResult(response, answer.seen) for response, answer in results]


def at_once(jobs: Sequence[Callable[[], T]]) -> list[T]:
    futures = [*map(in_thread, jobs)]
    wait(futures)
    return [each.result() for each in futures]
