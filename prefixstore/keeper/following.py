"""Keeping a running engine's store up with a source."""

from prefixstore.building import service
from prefixstore.building.capturing import Capturer
from prefixstore.building.planning import Planner
from prefixstore.bundles.sources import Offer, open_source
from prefixstore.errors import PrefixStoreError
from prefixstore.frontends.frontend import Frontend
from prefixstore.progress import Progress
from prefixstore.store.garbage import collect_if_due
from prefixstore.store.origins import Origin
from prefixstore.store.records import Built
from prefixstore.store.store import Store


class Follower:
    def __init__(self, store: Store, source: str, frontend: Frontend, progress: Progress) -> None:
        self._store, self._frontend, self._progress = store, frontend, progress
        self._source, self.origin = open_source(source), Origin(store.folder, source)
        self._unfinished: Offer | None = None

    def poll(self) -> None:
        """Raises if the store is not up with the source. What it holds then goes on serving."""
        if self._source.has_news():
            self._take()
        if self._unfinished is not None:
            self._finish(self._unfinished)

    def _take(self) -> None:
        store = self._store
        store.folder.require_writable()
        engine = Planner(Capturer(store.folder, self._frontend)).engine
        with self._source.offer(store, engine) as offer, store.write() as txn:
            self.origin.claim(txn, offer.texts)
            for entry in offer.built:
                assert entry.binding is not None and entry.fingerprint is not None
                txn.put_prompt(entry.prompt)
                txn.put_built(Built(entry.binding, entry.fingerprint, entry.states))
        # A prompt that could not be built is not offered again unless it changes.
        names = {prompt.name for prompt in offer.prompts}
        earlier = self._unfinished.prompts if self._unfinished else []
        left = [p for p in earlier if p.name not in names and offer.texts.get(p.name) == p.source]
        self._unfinished = offer._replace(prompts=offer.prompts + left, built=[])

    def _finish(self, offer: Offer) -> None:
        store = self._store
        failed = service.adopt(store, self._frontend, offer.prompts, self._progress)
        with store.read() as txn:
            withdrawn = self.origin.withdrawn(txn, offer.texts)
        if withdrawn:
            store.remove(withdrawn)
            self._progress.note(f"removed {', '.join(map(repr, withdrawn))[:1000]}.")
        version, created = self.origin.version()
        if version != offer.version:
            created = offer.created
            self._progress.note(f"following version {offer.version}.")
        self.origin.settle(offer.texts, offer.version, created)
        store.await_servers()
        collect_if_due(store)
        prompts = [prompt for prompt in offer.prompts if prompt.name in failed]
        self._unfinished = offer._replace(prompts=prompts) if failed else None
        if failed:
            raise PrefixStoreError(" ".join(map(str, list(failed.values())[:3])))
