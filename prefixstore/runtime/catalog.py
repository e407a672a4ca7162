"""The states that one engine may serve, as of one moment in the store."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from prefixstore.runtime.eligibility import Miss, Traits, refusal
from prefixstore.runtime.index import PrefixIndex
from prefixstore.store.records import TOKEN_BYTES, Fingerprint, pack_tokens
from prefixstore.store.transaction import Transaction
from prefixstore.transfer.pages import shard_bytes

# A request that agrees with all but this many of a prefix's last tokens is a near miss.
NEAR_TOKENS = 16


@dataclass(frozen=True, slots=True)
class Entry:
    id: str
    name: str
    tokens: bytes
    length: int
    size: int
    """Bytes on one rank."""
    pin: bool = False
    common: bool = False
    adapter: str = ""


class Catalog:
    def __init__(
        self,
        entries: Iterable[Entry] = (),
        ready: int = 0,
        stale: Sequence[str] = (),
        difference: str = "",
    ) -> None:
        self.entries = {entry.id: entry for entry in entries}
        """In the order in which they deserve memory at start-up."""
        self.size = sum(entry.size for entry in self.entries.values())
        self.ready = ready
        """How many prompts they serve."""
        self.stale = stale
        """Names of prompts with no state for this engine."""
        self.difference = difference
        """How this engine differs from the nearest one that has states for them."""
        by_tokens = defaultdict(list)
        for entry in self.entries.values():
            by_tokens[entry.tokens].append(entry)
        self._index = PrefixIndex(by_tokens)
        self._longest = max((entry.length for entry in self.entries.values()), default=0)
        self.has_adapters = any(entry.adapter for entry in self.entries.values())

    def lookup(self, tokens: Sequence[int], length: int, traits: Traits) -> list[Entry] | Miss:
        """The states that a request may use, longest first, or why there is none.

        `length` counts all the request's tokens, with those generated before a preemption.
        """
        if barred := refusal(traits, 0, True, traits.adapter or ""):  # from any state at all
            return barred
        if not self.entries:
            return Miss.NO_STATES
        query = self._query(tokens)
        usable, reason = [], None
        for entries in self._index.matches(query):
            for entry in entries:
                why = refusal(traits, entry.length, entry.common, entry.adapter)
                if why is None and entry.length < length:
                    usable.append(entry)
                elif reason in (None, Miss.ADAPTER):
                    reason = why or Miss.NO_NEW_TOKEN
        return usable or reason or self._mismatch(query)

    def nearest(self, tokens: Sequence[int]) -> list[Entry]:
        return [entries[0] for entries in self._index.neighbours(self._query(tokens))]

    def _query(self, tokens: Sequence[int]) -> bytes:
        # Tokens past the longest prefix change nothing, but cutting them off has a cost too.
        return pack_tokens(tokens[: self._longest] if len(tokens) > 2 * self._longest else tokens)

    def _mismatch(self, query: bytes) -> Miss:
        for entry, *_ in self._index.neighbours(query):
            shared = entry.length - min(NEAR_TOKENS, entry.length // 4)
            if query.startswith(entry.tokens[: shared * TOKEN_BYTES]):
                return Miss.NEAR_MISS
        return Miss.NO_MATCH


def read_catalog(txn: Transaction, fingerprint: Fingerprint) -> Catalog:
    prompts = {prompt.name: prompt for prompt in txn.intact_prompts()}
    bindings = [b for b in txn.bindings() if b.name in prompts]
    uses = sorted(
        (not (prompts[b.name].pin and not place), place, -b.created, b.name, state_id)
        for b in bindings
        if b.fingerprint == fingerprint.id and b.source == prompts[b.name].source
        for place, state_id in enumerate(b.states)
    )
    owners = defaultdict(list)
    for *_, name, state_id in uses:
        owners[state_id].append(prompts[name])
    entries = []
    served: set[str] = set()
    for state_id, sharing in owners.items():
        state = txn.state(state_id)
        if state is None or state.id != state_id or state.fingerprint != fingerprint.id:
            continue
        size = shard_bytes(fingerprint.groups, state.length)
        if [shard.size for shard in state.shards] == [size] * fingerprint.ranks:
            served.update(prompt.name for prompt in sharing)
            pin, common = any(p.pin for p in sharing), any(p.common for p in sharing)
            name, length = sharing[0].name, state.length
            entries.append(
                Entry(state_id, name, state.tokens, length, size, pin, common, state.adapter)
            )
    stale = [name for name in prompts if name not in served]
    others = {b.fingerprint for b in bindings if b.name not in served} - {fingerprint.id}
    differences = (
        fingerprint.differences(f) for f in txn.fingerprints().values() if f.id in others
    )
    return Catalog(
        entries, len(served), stale, "; ".join(min(differences, key=len, default=[])[:5])
    )
