"""Keeping a store the same as a bundle or a manifest, whichever of the two has changed."""

import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from prefixstore.client.building import service
from prefixstore.client.building.planning import BuildPlanner
from prefixstore.client.frontends.frontend import Frontend
from prefixstore.client.frontends.live_engine import LiveEngine
from prefixstore.prompts.manifest import no_prompts_listed
from prefixstore.prompts.prompt import Prompt
from prefixstore.protocol.messages import FollowFigures
from prefixstore.server.keeper.retries import Complaints
from prefixstore.server.keeper.turns import PROMPTS_IN_A_TURN, turn_to_build
from prefixstore.store.bundles.pull import commit
from prefixstore.store.bundles.sources import Offer, open_source
from prefixstore.store.folder import GENERATION_BYTES
from prefixstore.store.origins import Origin
from prefixstore.store.store import Store
from prefixstore.store.transaction import Transaction

_SOURCE = "source"


class Follower:
    def __init__(self, store: Store, engine: LiveEngine[Frontend]) -> None:
        self._store, self.engine = store, engine
        self._url, self._interval = engine.identity.follow, engine.identity.follow_interval
        self._source, self._origin = open_source(self._url), Origin(store.folder, self._url)
        self._offer: Offer | None = None
        self._agreed_at: bytes | None = None
        """The store's generation when it was last seen to hold all of the offer."""
        self._to_build: deque[Prompt] = deque()
        self._has_failed_prompts = False
        self._look_at = 0.0
        self._source_faults = Complaints(store.progress)
        self._prompt_faults = Complaints(store.progress)
        given = self._origin.read()
        self.figures = FollowFigures(given.version, given.created)

    @property
    def has_work(self) -> bool:
        return bool(self._to_build)

    def look_if_due(self) -> None:
        """Compare the store with the source. Whatever needs no build is put right at once."""
        if time.monotonic() < self._look_at:
            return
        try:
            self._look()
        except Exception as error:  # what the store holds goes on serving
            self._fail(error)
        self._look_at = time.monotonic() + self._interval

    def build_some(self) -> None:
        size = min(len(self._to_build), PROMPTS_IN_A_TURN)
        prompts = [self._to_build.popleft() for _ in range(size)]
        store = self._store
        try:
            with turn_to_build(store):
                errors = service.adopt(store, BuildPlanner(self.engine), prompts, store.progress)
            failed = {error.name: error for error in errors}
            for prompt in prompts:
                if prompt.name in failed:
                    self._has_failed_prompts = True
                    message = f"cannot follow the source in full. {failed[prompt.name]}"
                    self._prompt_faults.say(prompt.name, message)
                else:
                    self._prompt_faults.clear(prompt.name)
            if not self._to_build:
                self._settle()
        except Exception as error:
            self._fail(error)
        if not self._to_build:  # or prompts that are slow to fail would be due again at once
            self._look_at = time.monotonic() + self._interval

    def _look(self) -> None:
        if self._source.has_news():
            self._take_offer()
        assert self._offer is not None
        generation = self._generation()
        if self._to_build or generation == self._agreed_at:
            return
        self._remove_withdrawn(self._offer)
        differing = self._differing(list(self._offer.prompts.values()))
        self._has_failed_prompts = False
        if differing:
            self.figures = replace(self.figures, is_up=False)
            self._to_build = deque(self._apply_flags(differing))
        else:
            self._agreed_at = generation
        if not self._to_build:
            self._settle()

    def _take_offer(self) -> None:
        """States that fit this engine are committed with their prompts, and need no build."""
        store = self._store
        store.folder.require_writable()
        with (
            self._source.offer(store, BuildPlanner(self.engine).engine) as offer,
            store.write() as txn,
        ):
            sources = {each.prompt.name: each.prompt.source for each in offer.built}
            commit(txn, self._origin, sources, offer.built)
        self._offer, self._agreed_at = offer._replace(built=[]), None
        self._to_build.clear()
        self._prompt_faults.keep_only(offer.prompts)

    def _remove_withdrawn(self, offer: Offer) -> None:
        with self._store.read() as txn:
            withdrawn = self._origin.withdrawn(txn, offer.prompts)
        if withdrawn:
            if not offer.may_remove:
                raise no_prompts_listed(self._url)
            self._store.remove(withdrawn)
            self._store.progress.note(f"removed {', '.join(map(repr, withdrawn))[:1000]}.")

    def _differing(self, prompts: Sequence[Prompt]) -> list[Prompt]:
        def compare(txn: Transaction, batch: Sequence[Prompt]) -> list[Prompt]:
            return [prompt for prompt in batch if txn.intact_prompt(prompt.name) != prompt]

        return [each for batch in self._store.in_batches(prompts, compare) for each in batch]

    def _apply_flags(self, prompts: Sequence[Prompt]) -> list[Prompt]:
        """Returns those whose text differs. Their old text serves until the new one is built."""
        new_texts = []
        with self._store.write() as txn:
            self._origin.claim(txn, {prompt.name: prompt.source for prompt in prompts})
            for prompt in prompts:
                held = txn.intact_prompt(prompt.name)
                if held is not None and held.source == prompt.source:
                    txn.put_prompt(prompt)
                    continue
                new_texts.append(prompt)
                if held is not None and held.common and not prompt.common:
                    txn.put_prompt(replace(held, common=False))
        self._store.await_servers()
        return new_texts

    def _settle(self) -> None:
        """Every prompt of the offer is now in the store, or has failed."""
        offer, figures = self._offer, self.figures
        assert offer is not None
        self._store.await_servers()
        if figures.version != offer.version:
            figures = replace(figures, version=offer.version, created=offer.created)
            self._store.progress.note(f"following version {offer.version}.")
        self._origin.settle(offer.prompts, figures.version, figures.created)
        if self._source_faults.clear(_SOURCE):
            self._store.progress.note("following the source again.")
        failures = figures.failures + self._has_failed_prompts
        self.figures = replace(figures, is_up=not self._has_failed_prompts, failures=failures)

    def _fail(self, error: Exception) -> None:
        self._agreed_at = None
        self._to_build.clear()
        self.figures = replace(self.figures, is_up=False, failures=self.figures.failures + 1)
        self._source_faults.say(_SOURCE, f"cannot follow the source, and serves on. {error}")

    def _generation(self) -> bytes:
        with suppress(OSError), self._store.folder.generation.open("rb") as file:
            return file.read(GENERATION_BYTES)
        return b""
