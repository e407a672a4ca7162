"""The thread in an API server that builds what the store lacks, and follows its source."""

import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial

from prefixstore.building import service
from prefixstore.building.in_memory import InMemory, build_prompts
from prefixstore.control import presence, renderer
from prefixstore.control.channel import Address
from prefixstore.display import printable
from prefixstore.errors import PrefixStoreError
from prefixstore.frontends.client import Client
from prefixstore.frontends.frontend import renderer_digest
from prefixstore.keeper.following import Follower
from prefixstore.keeper.learned_builds import run_builds
from prefixstore.keeper.metrics import FollowMetrics
from prefixstore.log import log
from prefixstore.options import ConnectorOptions
from prefixstore.progress import Progress
from prefixstore.store.repair import repair_if_in_the_way
from prefixstore.store.store import Store
from prefixstore.threads import in_thread

_TICK_SECONDS = 0.25


class Logged(Progress):
    def note(self, message: str) -> None:
        log.info("prefixstore: %s", printable(message, keep=""))

    def warn(self, message: str) -> None:
        log.warning("prefixstore: %s", printable(message, keep=""))


class Keeper:
    def __init__(
        self,
        options: ConnectorOptions,
        client: Client,
        engines: Mapping[Address, Client],
        model: str,
        stopped: threading.Event,
    ) -> None:
        """`engines` are those on this machine, each with a client that reaches it alone."""
        self._options, self._client, self._engines, self._model = options, client, engines, model
        self._store = Store(options.store, Logged())
        self._follower: Follower | None = None
        if options.follow:
            self._follower = Follower(self._store, options.follow, client, self._store.progress)
            self._metrics = FollowMetrics()
        self._failing = False
        self._wanted = self._wants()
        self._renderer: str | None = None
        self.stopped = stopped

    def catch_up(self, is_first: bool) -> None:
        """Before the server accepts a connection."""
        store = self._store
        for engine in self._engines.items() if self._options.learn and is_first else ():
            in_thread(partial(run_builds, *engine, self.stopped))
        try:
            with self._surviving():
                self._renderer = renderer_digest(self._client)
                if not store.folder.writable():
                    log.info("prefixstore: the store is read-only, so builds stay in memory.")
                    self._poll()
                    if is_first:
                        self._build()
                    return
                with presence.sole_builder(store.folder, store.progress.note):
                    repair_if_in_the_way(store)
                    self._poll()
                    service.rebuild(store, self._client, self._model, store.progress)
        finally:
            renderer.tell(self._renderer)

    def keep_up(self) -> None:
        """Of one engine's API servers, only one need do this."""
        due = time.monotonic() + self._options.follow_interval
        while not self.stopped.wait(_TICK_SECONDS):
            with self._surviving():
                if self._follower is not None:
                    self._metrics.age()
                    if time.monotonic() >= due:
                        due = time.monotonic() + self._options.follow_interval
                        self._poll()
                if (wanted := self._wants()) != self._wanted:
                    self._wanted = wanted
                    self._build()

    def _wants(self) -> bytes:
        """A read-only server is unknown to writers, so it looks after each of their changes."""
        folder = self._store.folder
        with suppress(OSError):
            if not folder.writable():
                return folder.generation.read_bytes()
        return presence.builds_wanted(folder)

    def _build(self) -> None:
        store = self._store
        if store.folder.writable():
            with presence.sole_builder(store.folder, store.progress.note):
                service.rebuild(store, self._client, self._model, store.progress)
        else:
            for engine in self._engines.items():
                build_prompts(store, InMemory.of(*engine), store.progress)

    def _poll(self) -> None:
        if self._follower is None:
            return
        failing = False
        try:
            self._follower.poll()
        except (PrefixStoreError, OSError) as error:
            failing = True
            if not (self._failing or self.stopped.is_set()):
                self._store.progress.warn(f"cannot follow the source, and serves on. {error}")
        if self._failing and not failing:
            self._store.progress.note("following the source again.")
        self._failing = failing
        self._metrics.polled(self._follower.origin, failing)

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # no fault here may stop the server, or this thread
            if not self.stopped.is_set():
                self._store.progress.warn(f"cannot build states. {error}")
