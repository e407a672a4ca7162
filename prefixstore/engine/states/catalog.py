"""The states that one engine may serve. An update costs what it changes, in any size of catalog."""

import threading
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from prefixstore.engine.eligibility import Miss, Traits, refusal
from prefixstore.engine.states.index import PrefixIndex
from prefixstore.engine.states.listings import Listing, Stored, Update
from prefixstore.protocol.caching import Caching
from prefixstore.store.bindings import Standing
from prefixstore.store.records import TOKEN_BYTES, Fingerprint, revised_state

# A request that agrees with all but this many of a prefix's last tokens is a near miss.
NEAR_TOKENS = 16
LEARNED = "(learned)"
"""The name of every learned state's `Entry`."""


class Priority(NamedTuple):
    """The lowest comes first to memory at start-up, and names a state that prompts share."""

    unpinned: bool
    spelling: int
    age: int
    name: str


class Entry(msgspec.Struct, frozen=True, gc=False):
    revision: str
    name: str
    tokens: bytes
    length: int
    size: int
    """Bytes on one rank."""
    pin: bool = False
    common: bool = False
    adapter: str = ""
    start: int = 0
    """A learned state leaves this many first tokens to vLLM's own blocks."""


class Census(NamedTuple):
    ready: int
    stale: int
    """Prompts with no state for this engine, and those counted next."""
    other_renderer: int
    other_engines: frozenset[str]
    """The fingerprints that stale prompts have states for."""
    bytes: int
    pinned_bytes: int
    too_large: int
    """Stale prompts that have a state, which fits in no tier."""


class Catalog:
    """One thread may update it while another looks requests up."""

    def __init__(self, updates: Iterable[Update] = ()) -> None:
        self._lock = threading.Lock()
        self._listings: dict[str, Listing] = {}
        self._owners: dict[str, set[str]] = {}
        self._entries: dict[str, Entry] = {}
        self._index: PrefixIndex[list[Entry]] = PrefixIndex()
        """The states that share tokens are those of different adapters."""
        self.longest = 0
        """The length of the longest state that it has ever had."""
        self._standings: Counter[Standing] = Counter()
        self._other_engines: Counter[str] = Counter()
        self._bytes = self._pinned_bytes = self._with_adapters = self._too_large = 0
        self._touched: set[str] = set()
        self._unbuilt: set[str] = set()
        self.version = 0
        self.census = self._take_census()
        for update in updates:
            self.apply(update)

    @property
    def has_adapters(self) -> bool:
        return self._with_adapters > 0

    def lookup(self, tokens: bytes, length: int, traits: Traits) -> list[Entry] | Miss:
        """For a request that is not barred, the states that it may use, longest first, or why
        there is none. `length` counts its generated tokens too, after a preemption."""
        if not self._entries:
            return Miss.NO_STATES
        with self._lock:
            usable, reason = [], None
            for alike in self._index.matches(tokens):
                for entry in alike:
                    why = refusal(traits, entry.length, entry.common, entry.adapter)
                    if why is None and entry.length < length:
                        usable.append(entry)
                    elif reason in (None, Miss.ADAPTER):
                        reason = why or Miss.NO_NEW_TOKEN
            return usable or reason or self._mismatch(tokens)

    def entry(self, revision: str) -> Entry | None:
        entry = self._entries.get(revised_state(revision))
        return entry if entry is not None and entry.revision == revision else None

    def by_priority(self) -> list[Entry]:
        with self._lock:
            return [self._entries[each] for each in sorted(self._entries, key=self._priority)]

    def entries_of(self, names: Iterable[str]) -> list[Entry]:
        with self._lock:
            listings = [self._listings[name] for name in names if name in self._listings]
            states = [state for each in listings for state in each.states]
            return [self._entries[state] for state in states if state in self._entries]

    def names(self, limit: int) -> list[str]:
        """Those of its prompts, or none if they are more than `limit`."""
        with self._lock:
            return list(self._listings) if len(self._listings) <= limit else []

    def listings(self) -> dict[str, Listing]:
        with self._lock:
            return dict(self._listings)

    def unbuilt(self) -> list[str]:
        """The prompts that lack a state for this engine and its renderer."""
        with self._lock:
            return list(self._unbuilt)

    def take_touched(self) -> set[str]:
        """The revisions that have gone, or been pinned or unpinned, since the last call."""
        with self._lock:
            touched, self._touched = self._touched, set()
        return touched

    def apply(self, update: Update) -> None:
        with self._lock:
            states = set(update.states)
            for name, listing in update.listings.items():
                if (old := self._listings.pop(name, None)) is not None:
                    self._count(old, -1)
                    self._unbuilt.discard(name)
                    states.update(old.states)
                    for state in old.states:
                        self._owners[state].remove(name)
                if listing is not None:
                    self._listings[name] = listing
                    self._count(listing, 1)
                    if listing.standing is not Standing.CURRENT:
                        self._unbuilt.add(name)
                    for state in listing.states:
                        self._owners.setdefault(state, set()).add(name)
            for state in states:
                old_entry = self._entries.get(state)
                self._replace(state, self._entry(state, update.states.get(state, old_entry)))
            self.census = self._take_census()
            self.version += 1

    def _entry(self, state: str, stored: Stored | Entry | None) -> Entry | None:
        if not self._owners.get(state):
            self._owners.pop(state, None)
            return None
        if stored is None:
            return None
        sharing = [self._listings[name] for name in self._owners[state]]
        return Entry(
            stored.revision,
            self._priority(state).name,
            stored.tokens,
            len(stored.tokens) // TOKEN_BYTES,
            stored.size,
            any(each.pin for each in sharing),
            any(each.common for each in sharing),
            stored.adapter,
        )

    def _priority(self, state: str) -> Priority:
        def of(name: str) -> Priority:
            listing = self._listings[name]
            spelling = listing.states.index(state)
            return Priority(not (listing.pin and not spelling), spelling, -listing.created, name)

        return min(map(of, self._owners[state]))

    def _replace(self, state: str, new: Entry | None) -> None:
        old = self._entries.get(state)
        if (either := new or old) is None or old == new:
            return
        tokens = either.tokens
        alike = [each for each in self._index.values.get(tokens, ()) if each is not old]
        if old is not None:
            self._weigh(old, -1)
            self._touched.add(old.revision)
        if new is None:
            del self._entries[state]
        else:
            self._entries[state] = new
            alike.append(new)
            self._weigh(new, 1)
            self.longest = max(self.longest, new.length)
            if new.pin:
                self._touched.add(new.revision)
        if alike:
            self._index.put(tokens, alike)
        else:
            self._index.remove(tokens)

    def _count(self, listing: Listing, sign: int) -> None:
        self._standings[listing.standing] += sign
        self._too_large += sign * (listing.too_large and listing.standing is Standing.CURRENT)
        for fingerprint in listing.other_engines:
            self._other_engines[fingerprint] += sign

    def _weigh(self, entry: Entry, sign: int) -> None:
        self._bytes += sign * entry.size
        self._pinned_bytes += sign * entry.size * entry.pin
        self._with_adapters += sign * bool(entry.adapter)

    def _take_census(self) -> Census:
        ready = self._standings[Standing.CURRENT] - self._too_large
        return Census(
            ready,
            len(self._listings) - ready,
            self._standings[Standing.OTHER_RENDERER],
            frozenset(+self._other_engines),
            self._bytes,
            self._pinned_bytes,
            self._too_large,
        )

    def _mismatch(self, query: bytes) -> Miss:
        for key in self._index.neighbours(query):
            length = len(key) // TOKEN_BYTES
            if query.startswith(key[: (length - min(NEAR_TOKENS, length // 4)) * TOKEN_BYTES]):
                return Miss.NEAR_MISS
        return Miss.NO_MATCH


def schedulable(entries: list[Entry], length: int, caching: Caching) -> list[Entry] | Miss:
    """Of the states that a request of `length` tokens may use, longest first, those that vLLM can
    go on from without a pass that a shorter one would spare."""
    usable = [each for each in entries if caching.can_resume(each.length, length)]
    if not usable:
        return Miss.UNSCHEDULABLE
    earlier = caching.quicker_start(usable[0].length, length)
    if earlier == 0:
        return Miss.EXTRA_PASS
    if earlier is not None and any(each.length == earlier for each in usable):
        return [each for each in usable if each.length <= earlier]
    return usable


def nearest_difference(engine: Fingerprint, others: Iterable[Fingerprint]) -> str:
    """How an engine differs from the most similar of some others."""
    return "; ".join(min(map(engine.differences, others), key=len, default=[])[:5])
