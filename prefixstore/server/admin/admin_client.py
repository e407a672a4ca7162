"""Reaching a server's store through its admin routes."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TypeVar
from urllib.parse import quote

import httpx
import msgspec

from prefixstore.client.building.from_learned import Kept
from prefixstore.client.building.manifests import Changed
from prefixstore.client.diagnose.explain import Explanation
from prefixstore.client.diagnose.savings import Savings
from prefixstore.client.diagnose.verify import Verified
from prefixstore.client.frontends.connection import no_answer, open_http, shown_url
from prefixstore.client.learned_prefixes import LearnedInfo
from prefixstore.common.display import format_size
from prefixstore.common.errors import PrefixStoreError
from prefixstore.common.options import ADMIN_VARIABLE
from prefixstore.common.progress import Progress
from prefixstore.prompts.prompt import Prompt
from prefixstore.prompts.routes import Body
from prefixstore.server.admin import protocol
from prefixstore.server.admin.protocol import (
    Keep,
    KeepAll,
    Line,
    Registration,
    Removal,
    Sent,
    Verification,
)
from prefixstore.store.summary import PromptInfo, Shown

T = TypeVar("T")


class Admin:
    def __init__(self, url: str, key: str) -> None:
        self._http = open_http(url, key, remote=True)

    def is_offered(self) -> bool:
        with suppress(httpx.HTTPError):
            return self._http.get(f"{protocol.PREFIX}/remove").status_code != 404
        return True

    def prompts(self) -> list[PromptInfo]:
        return self._call("GET", "/prompts", None, list[PromptInfo])

    def show(self, name: str) -> Shown:
        escaped = quote(name, safe="", errors="replace").replace(".", "%2E")
        return self._call("GET", f"/prompts/{escaped}", None, Shown)

    def remove(self, names: Sequence[str]) -> None:
        self._call("POST", "/remove", Removal(list(names)), dict)

    def explain(self, request: Body) -> Explanation:
        return self._call("POST", "/explain", request, Explanation)

    def learned(self) -> list[LearnedInfo]:
        return self._call("GET", "/learned", None, list[LearnedInfo])

    def status(self, minutes: int) -> Savings:
        return self._call("GET", f"/status?minutes={minutes}", None, Savings)

    def keep(self, ids: Sequence[str], name: str | None, common: bool) -> list[Kept]:
        return self._call("POST", "/keep", Keep(list(ids), name=name, common=common), list[Kept])

    def keep_all(self, name: str | None, common: bool, progress: Progress) -> list[Kept]:
        return self._follow("/keep-all", KeepAll(name=name, common=common), list[Kept], progress)

    def change(self, prompts: Sequence[Prompt], progress: Progress, **flags: bool) -> Changed:
        body = Registration([*map(Sent.of, prompts)], **flags)
        return self._follow("/prompts", body, Changed, progress)

    def verify(
        self, inputs: Sequence[Body], deep: bool, tolerance: float, progress: Progress
    ) -> Verified:
        requests = [msgspec.Raw(json.dumps(each).encode()) for each in inputs]
        return self._follow("/verify", Verification(requests, deep, tolerance), Verified, progress)

    def _follow(self, route: str, body: object, kind: type[T], progress: Progress) -> T:
        """For a long job, which answers with lines of progress."""
        with self._open("POST", route, body) as response:
            # Not `iter_lines`, which also splits at separators that JSON leaves in strings.
            rest = b""
            for piece in response.iter_bytes():
                *lines, rest = (rest + piece).split(b"\n")
                for line in (msgspec.json.decode(each, type=Line) for each in lines):
                    if line.result is not None:
                        return msgspec.convert(line.result, kind)
                    if line.error:
                        raise PrefixStoreError(line.error)
                    if line.note:
                        progress.note(line.note)
                    if line.stage:
                        progress.update(line.stage, line.done, line.total)
        raise PrefixStoreError("The server's answer broke off. See its log, and run this again.")

    def _call(self, method: str, route: str, body: object, kind: type[T]) -> T:
        with self._open(method, route, body) as response:
            return msgspec.json.decode(response.read(), type=kind)

    @contextmanager
    def _open(self, method: str, route: str, body: object) -> Iterator[httpx.Response]:
        url = shown_url(self._http)
        try:
            content = None if body is None else msgspec.json.encode(body)
            if len(content or b"") > protocol.MAX_BODY_BYTES:
                raise PrefixStoreError(
                    f"That is over the limit of {format_size(protocol.MAX_BODY_BYTES)} for one "
                    "admin request. Send fewer prompts at a time, or publish a bundle to follow."
                )
            headers = {"Content-Type": "application/json"}
            with self._http.stream(
                method, protocol.PREFIX + route, content=content, headers=headers
            ) as response:
                if not response.is_success:
                    raise _refusal(url, response)
                yield response
        except httpx.HTTPError as error:
            raise no_answer(url, error) from None
        except ValueError as error:
            raise PrefixStoreError(
                f"Cannot talk to {url}: {str(error)[:200]}. Check the URL and the input."
            ) from None


def _refusal(url: str, response: httpx.Response) -> PrefixStoreError:
    if response.status_code == 401:
        return PrefixStoreError(
            f"The server at {url} has another admin key. Check {ADMIN_VARIABLE}."
        )
    if response.status_code == 404:
        return PrefixStoreError(
            f"The server at {url} has no admin routes. Start it with {ADMIN_VARIABLE} set, by "
            "`prefixstore serve` or with what `prefixstore config --args` prints. Under "
            "the Rust front end or `attach`, give the URL of its --admin-port."
        )
    response.read()
    with suppress(ValueError, KeyError, TypeError):
        return PrefixStoreError(str(response.json()["error"]["message"])[:2000])
    return PrefixStoreError(f"The server at {url} answered {response.status_code}. Check the URL.")
