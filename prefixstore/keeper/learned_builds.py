"""Sending the prefixes that an engine's learner asks for through that engine."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from prefixstore.control.messages import Build, Describe, NextBuild
from prefixstore.errors import PrefixStoreError
from prefixstore.frontends.engine import LiveEngine
from prefixstore.frontends.frontend import Frontend, Prefill
from prefixstore.store.records import unpack_tokens
from prefixstore.threads import in_thread

_START_TOKENS, _START_CHARACTERS = 64, 200


def run_builds(engine: LiveEngine[Frontend], stopped: threading.Event) -> None:
    while not stopped.is_set():
        try:
            if build := engine.ask(NextBuild(), Build | None):
                in_thread(partial(_run, engine, build))
        except (PrefixStoreError, RuntimeError):  # the latter if no thread can be had
            stopped.wait(1)


def _run(engine: LiveEngine[Frontend], build: Build) -> None:
    """Errors are not logged, as they may quote the prefix. The learner counts them."""
    tokens = unpack_tokens(build.tokens)

    def send(salts: Sequence[str]) -> Sequence[str]:
        engine.frontend.prefill([Prefill(tokens, build.salt, build.adapter, build.priority)])
        return salts

    with suppress(PrefixStoreError):
        start = engine.frontend.decode(tokens[:_START_TOKENS])[:_START_CHARACTERS]
        engine.ask(Describe(build.id, start))
    try:
        engine.send_here([build.salt], send)
    except PrefixStoreError:
        engine.withdraw([build.salt])
