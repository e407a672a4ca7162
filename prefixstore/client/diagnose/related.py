"""As much of an engine's catalog as bears on one request, from one pass over a store."""

import heapq
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import msgspec

from prefixstore.engine.states.catalog import Catalog, nearest_difference
from prefixstore.engine.states.listings import Reader
from prefixstore.store.records import BINDINGS, STATES, TOKEN_BYTES, Fingerprint
from prefixstore.store.store import Store

_LOOKALIKES = 16
_PIECE_BYTES = 4 * TOKEN_BYTES


class _Binding(msgspec.Struct, gc=False):
    """Part of the record, which decodes faster than the whole."""

    name: str
    fingerprint: str
    adapter: str
    states: tuple[str, ...]


class _State(msgspec.Struct, gc=False):
    fingerprint: str
    tokens: bytes


@dataclass
class Nearby:
    fingerprint: Fingerprint | None = None
    catalog: Catalog = field(default_factory=Catalog)
    built: set[str] = field(default_factory=set)
    """The prompts that have states for this engine."""
    difference: str = ""
    """How the engine differs from one that the others have states for."""
    adapters: dict[str, str] = field(default_factory=dict)
    """The digest that each prompt with an adapter was built for."""


def find_nearby(store: Store, queries: Sequence[bytes], running: Fingerprint | None) -> Nearby:
    """For the `running` engine, if there is one."""
    with store.read() as txn:
        known = txn.fingerprints()
    if (fingerprint := running or _last_used(store, known)) is None:
        return Nearby()
    engine, states = fingerprint.ids, _related_states(store, fingerprint.ids, queries)
    found, names, others = Nearby(fingerprint), set[str](), dict[str, str]()
    for _, binding in store.scan(BINDINGS, _Binding):
        if binding.fingerprint not in engine:
            others[binding.name] = binding.fingerprint
            continue
        found.built.add(binding.name)
        if not states.isdisjoint(binding.states):
            names.add(binding.name)
        if binding.adapter:
            found.adapters[binding.name] = binding.adapter
    found.catalog = Catalog(Reader(store, fingerprint).updates(names))
    elsewhere = {each for name, each in others.items() if name not in found.built}
    found.difference = nearest_difference(fingerprint, (known[f] for f in known if f in elsewhere))
    return found


def likeness(queries: Sequence[bytes]) -> Callable[[bytes], int]:
    """Scores a prefix: its pieces that occur anywhere in the queries, less half of the others."""
    pieces = _pieces(queries)

    def score(tokens: bytes) -> int:
        starts = range(0, len(tokens) - _PIECE_BYTES + 1, TOKEN_BYTES)
        return sum(2 if tokens[at : at + _PIECE_BYTES] in pieces else -1 for at in starts)

    return score


def _pieces(queries: Sequence[bytes]) -> set[bytes]:
    return {q[at : at + _PIECE_BYTES] for q in queries for at in range(0, len(q), TOKEN_BYTES)}


def _related_states(store: Store, engine: frozenset[str], queries: Sequence[bytes]) -> set[str]:
    """The queries' prefixes, and the states most like them. Five pieces decide which to score."""
    pieces, score = _pieces(queries), likeness(queries)
    starts = {query[:TOKEN_BYTES] for query in queries}
    related, alike, best = [], [(-math.inf, b"")] * _LOOKALIKES, 0
    for key, state in store.scan(STATES, _State):
        if state.fingerprint in engine:
            tokens = state.tokens
            for query in queries if tokens[:TOKEN_BYTES] in starts else ():
                if query.startswith(tokens):
                    related.append(key)
            found = 0
            for at in range(0, len(tokens), (len(tokens) // TOKEN_BYTES // 5 + 1) * TOKEN_BYTES):
                found += tokens[at : at + _PIECE_BYTES] in pieces
            if found >= max(best - 1, 1) or not alike[0][1]:
                best = max(best, found)
                heapq.heappushpop(alike, (score(tokens), key))
    keys = (*related, *(key for _, key in alike))
    return {key[len(STATES) :].decode(errors="replace") for key in keys}


def _last_used(store: Store, known: dict[str, Fingerprint]) -> Fingerprint | None:
    """That of the last build, or else of the newest state."""
    if (last := store.settings().fingerprint) in known or len(known) < 2:
        return known.get(last) or next(iter(known.values()), None)
    with store.long_read() as txn:
        newest = max(txn.bindings(), key=lambda binding: binding.created, default=None)
    return None if newest is None else known.get(newest.fingerprint)
