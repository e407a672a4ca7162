"""States that have no copy on disk: a read-only store's, a batch's and a proof's."""

import secrets

from prefixstore.engine.states.catalog import Catalog, Entry
from prefixstore.engine.states.listings import Listing, Stored, Update
from prefixstore.engine.states.loads import Loads
from prefixstore.protocol.orders import Slot
from prefixstore.protocol.tickets import Answer, Ticket, ToProof
from prefixstore.store.pages import shard_bytes
from prefixstore.store.records import TOKEN_BYTES, Fingerprint


class MemoryState:
    """It owns a slot of a tier from its request's arrival until it is in the catalog."""

    def __init__(
        self, ticket: Ticket, fingerprint: Fingerprint, loads: Loads, catalog: Catalog
    ) -> None:
        self._to, self._loads, self._catalog = ticket.to, loads, catalog
        self._id = secrets.token_hex(16)
        length = len(ticket.tokens) // TOKEN_BYTES
        size = shard_bytes(fingerprint.groups, length)
        self._entry = Entry(f"{self._id}/memory", "", ticket.tokens, length, size)
        self._listed_as = ""

    def place(self) -> Slot | None:
        """The request has arrived. None says that there is no room."""
        slot = self._loads.reserve(self._entry, evict=isinstance(self._to, ToProof))
        if slot is not None:
            self._loads.residency.pin(slot.revision, True)
        return slot

    def built(self, answer: Answer) -> None:
        self._loads.residency.finish_load(self._entry.revision, ok=True)
        if answer.error:
            self.abandon()

    def abandon(self) -> None:
        """Call only once no step will write the slot."""
        if self._listed_as:
            self._catalog.apply(Update({self._listed_as: None}))
        self._loads.residency.drop(self._entry.revision)

    def stored(self, answer: Answer) -> dict[str, Stored]:
        """By the state's id."""
        entry = self._entry
        if isinstance(self._to, ToProof):
            # With the proof in an adapter's place, no client's request can match it.
            return {self._id: Stored(entry.revision, self._to.serves, entry.size, self._to.proof)}
        return {self._id: Stored(entry.revision, entry.tokens, entry.size, answer.adapter)}

    def list_as(self, name: str, answer: Answer) -> None:
        self._listed_as = name
        listing = Listing((self._id,), pin=True)
        self._catalog.apply(Update({name: listing}, dict(self.stored(answer))))
