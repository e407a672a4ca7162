"""The keeper: it builds and follows for one server, in whichever process hosts it.

Each look compares what should be with what is, and does the next small piece of the difference.
It needs only the server's public routes and its engines' sockets.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from prefixstore.client.diagnose.proof import ProofError, prove_if_needed
from prefixstore.client.frontends.frontend import Frontend
from prefixstore.client.frontends.live_engine import LiveEngine
from prefixstore.common.errors import NotListeningError, PrefixStoreError
from prefixstore.protocol.channel import Address
from prefixstore.protocol.messages import FollowFigures, KeeperReport
from prefixstore.server.keeper.following import Follower
from prefixstore.server.keeper.missing_states import MissingStates
from prefixstore.server.keeper.retries import STORE_SECONDS, Backoff, Complaints, Logged
from prefixstore.server.keeper.roster import Roster
from prefixstore.store.store import Store

TICK_SECONDS = 0.25
_LONGEST_RETRY_SECONDS = 4.0
_START_SECONDS = 1800.0
T = TypeVar("T")


@dataclass
class _KeptEngine:
    """What the keeper knows of one engine."""

    engine: LiveEngine[Frontend]
    missing: MissingStates
    faults: Complaints
    retries: Backoff = field(default_factory=lambda: Backoff(longest=_LONGEST_RETRY_SECONDS))
    has_begun: bool = False
    has_caught_up: bool = False
    is_ready: bool = False
    """As in `KeeperReport`. Both stay true through later changes."""
    stepped_at_version: int | None = None


class Keeper:
    def __init__(
        self,
        roster: Roster,
        stopped: threading.Event,
        model: str = "",
        show_follow: Callable[[FollowFigures], None] = lambda figures: None,
    ) -> None:
        """`model` is the name that the server was started with, if the host knows it."""
        self._roster, self._stopped, self._model = roster, stopped, model
        self._show_follow, self._started = show_follow, time.monotonic()
        self._store = Store(roster.folder.path, Logged(), STORE_SECONDS)
        self._engines: dict[Address, _KeptEngine] = {}
        self._follower: Follower | None = None
        self._faults = Complaints(self._store.progress)
        self._retries = Backoff(longest=_LONGEST_RETRY_SECONDS)

    def catch_up(self) -> None:
        """Return once nothing is left that can be done now. Only `ProofError` is raised."""
        while not self._stopped.is_set() and self._look():
            pass

    def run(self) -> None:
        while not self._stopped.is_set():
            self.catch_up()
            self._stopped.wait(TICK_SECONDS)

    def _look(self) -> bool:
        """Whether there may be more to do."""
        self._surviving("reach the server", self._update_engines)
        for kept in self._engines.values():
            if not kept.has_begun:
                self._surviving("check the store's states", partial(self._begin, kept), kept)
        self._surviving("follow the source", self._look_at_source)
        self._report()
        if self._follower is not None and self._follower.has_work:
            self._follower.build_some()
            return True
        engines = self._engines.values()
        built = [self._surviving("build states", kept.missing.build_some, kept) for kept in engines]
        if any(built):
            return True
        for kept in engines:
            kept.has_caught_up = True
            kept.is_ready |= kept.has_begun and not kept.missing.has_work
            self._surviving("refresh vLLM's metrics", partial(_refresh_gauges, kept), kept)
        self._report()
        return False

    def _update_engines(self) -> None:
        try:
            self._roster.refresh()
        except NotListeningError:  # a server loads its model first
            if time.monotonic() > self._started + _START_SECONDS:
                raise
        finally:
            engines = {each.address: each for each in self._roster.engines}
            for address in self._engines.keys() - engines.keys():
                del self._engines[address]
        for address in sorted(engines.keys() - self._engines.keys()):
            engine = engines[address]
            missing = MissingStates(self._store, engine, self._model or engine.identity.model)
            self._engines[address] = _KeptEngine(engine, missing, Complaints(self._store.progress))

    def _begin(self, kept: _KeptEngine) -> None:
        prove_if_needed(kept.engine)
        kept.missing.begin()
        kept.has_begun = True

    def _look_at_source(self) -> None:
        if self._follower is not None and self._follower.engine.address not in self._engines:
            self._follower = None
        if self._follower is None:
            engines = [w.engine for w in self._engines.values() if w.engine.identity.follow]
            if not engines:
                return
            self._follower = Follower(self._store, engines[0])
        self._follower.look_if_due()

    def _report(self) -> None:
        figures = None if self._follower is None else self._follower.figures
        if figures is not None:
            self._surviving("show its metrics", partial(self._show_follow, figures))
        for kept in self._engines.values():
            # An engine that does not answer has gone, as the next look will find.
            with suppress(PrefixStoreError):
                kept.engine.ask(KeeperReport(kept.has_caught_up, kept.is_ready, figures))

    def _surviving(
        self, task: str, job: Callable[[], T], kept: _KeptEngine | None = None
    ) -> T | None:
        """None if the job failed, now or so lately that it was not tried."""
        retries = self._retries if kept is None else kept.retries
        faults = self._faults if kept is None else kept.faults
        if not retries.is_due(task):
            return None
        try:
            result = job()
        except ProofError:
            raise
        except Exception as error:  # no fault here may stop the server, or the keeper
            retries.attempted(task)
            if not self._stopped.is_set():
                cause = str(error) if isinstance(error, PrefixStoreError) else repr(error)
                faults.say(task, f"cannot {task}. {cause}")
            return None
        faults.clear(task)
        return result


def _refresh_gauges(kept: _KeptEngine) -> None:
    """vLLM takes our figures only after a step, so an idle engine is given one."""
    status = kept.engine.status()
    is_news = status.catalog_version != kept.stepped_at_version
    if status.gauges_lag and is_news and not kept.engine.frontend.is_rust:
        kept.stepped_at_version = status.catalog_version
        kept.engine.step()
