"""Keeping the scheduler's catalog up with the store, without reading it on the engine's thread."""

from concurrent.futures import Future, ThreadPoolExecutor, wait
from time import monotonic

from prefixstore.connector.log import log
from prefixstore.display import printable
from prefixstore.runtime.catalog import Catalog, read_catalog
from prefixstore.store.records import Fingerprint
from prefixstore.store.store import Store

# New requests wait this long for a changed store to be read, so that the first one after a
# `register` hits. A slower read, say behind `gc`, goes on in the background.
PATIENCE_SECONDS = 0.25
RETRY_SECONDS = 5.0


class CatalogWatcher:
    def __init__(self, store: Store, fingerprint: Fingerprint) -> None:
        self._store, self._fingerprint = store, fingerprint
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="prefixstore-catalog")
        self._reading: Future[Catalog | None] | None = None
        self._patient_until = 0.0
        self._retry_at: float | None = None
        self._last_fault = ""
        self._generation = store.folder.generation()
        self.first = self._read() or Catalog()

    @property
    def worth_waiting(self) -> bool:
        return self._reading is not None and monotonic() < self._patient_until

    def poll(self, engine_idle: bool) -> Catalog | None:
        """A newer catalog, once there is one."""
        self._start_if_due()
        if engine_idle and self._reading is not None and self.worth_waiting:
            wait([self._reading], timeout=0.005)  # a spinning engine would starve the thread
        if self._reading is None or not self._reading.done():
            return None
        catalog, self._reading = self._reading.result(), None
        self._start_if_due()  # an idle engine may have left that result lying for a long time
        return catalog

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _start_if_due(self) -> None:
        if self._reading is not None:
            return
        generation = self._store.folder.generation()
        if generation != self._generation:
            self._generation, self._patient_until = generation, monotonic() + PATIENCE_SECONDS
        elif self._retry_at is None or monotonic() < self._retry_at:
            return
        self._reading = self._thread.submit(self._read)

    def _read(self) -> Catalog | None:
        try:
            with self._store.read() as txn:
                catalog = read_catalog(txn, self._fingerprint)
        except Exception as fault:  # no fault of the store may stop the engine
            if str(fault) != self._last_fault:
                log.warning(
                    "prefixstore: serving only what is in memory. %s", printable(str(fault))
                )
            self._last_fault, self._retry_at = str(fault), monotonic() + RETRY_SECONDS
            return None
        self._last_fault, self._retry_at = "", None
        return catalog
