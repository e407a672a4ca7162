"""Sending the prefixes that an engine's learner asks for through that engine."""

import threading
from contextlib import suppress
from functools import partial

from prefixstore.control.channel import Address, Build, BuildReturned, NextBuild
from prefixstore.errors import PrefixStoreError
from prefixstore.frontends.frontend import Frontend, Prefill
from prefixstore.store.records import unpack_tokens
from prefixstore.threads import in_thread

_START_TOKENS, _START_CHARACTERS = 64, 200


def run_builds(engine: Address, frontend: Frontend, stopped: threading.Event) -> None:
    """Errors are not logged, as they may quote the prefix. The learner counts them."""

    def run(build: Build) -> None:
        tokens, start = unpack_tokens(build.tokens), ""
        with suppress(Exception):
            try:
                start = frontend.decode(tokens[:_START_TOKENS])[:_START_CHARACTERS]
                engine.ask(BuildReturned(build.id, "", start))
                frontend.prefill([Prefill(tokens, build.salt, build.adapter)])
            finally:
                engine.ask(BuildReturned(build.id, build.salt, start))

    while not stopped.is_set():
        try:
            if build := engine.ask(NextBuild(), Build | None):
                in_thread(partial(run, build))
        except PrefixStoreError:
            stopped.wait(1)
