"""Reading from a store what one engine may serve, a few prompts at a time."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from prefixstore.prompts.prompt import Prompt
from prefixstore.protocol.orders import footprint
from prefixstore.store.bindings import Engine, Ranked, Standing, ranked_bindings
from prefixstore.store.pages import shard_bytes
from prefixstore.store.records import Fingerprint
from prefixstore.store.store import Store
from prefixstore.store.transaction import Transaction


class Stored(msgspec.Struct, frozen=True, gc=False):
    """A state, without its bytes."""

    revision: str
    tokens: bytes
    size: int
    """Bytes on one rank."""
    adapter: str = ""


class Listing(msgspec.Struct, frozen=True, gc=False):
    """A prompt, as one engine sees it."""

    states: tuple[str, ...] = ()
    """The first is that of the text as written."""
    pin: bool = False
    common: bool = False
    created: int = 0
    standing: Standing = Standing.CURRENT
    renderer: str = ""
    too_large: bool = False
    """Its whole prefix fits in no tier."""
    other_engines: tuple[str, ...] = ()
    """If it has no state here, the fingerprints that it has states for."""


@dataclass
class Update:
    """The latest on some prompts and states. None says that one is gone."""

    listings: dict[str, Listing | None] = field(default_factory=dict)
    states: dict[str, Stored | None] = field(default_factory=dict)


class InMemory(NamedTuple):
    """States that were built for a prompt whose store cannot be written."""

    source: str
    renderer: str
    states: dict[str, Stored]


class Reader:
    def __init__(
        self,
        store: Store,
        fingerprint: Fingerprint,
        renderer: str | None = None,
        in_memory: dict[str, InMemory] | None = None,
        room: float = math.inf,
    ) -> None:
        """Whatever of `in_memory` turns out to be outdated is deleted from it."""
        self._room = room
        self._in_memory = {} if in_memory is None else in_memory
        self._store, self._fingerprint = store, fingerprint
        self.engine = Engine.of(fingerprint, renderer)

    def updates(self, names: Iterable[str], states: Iterable[str] = ()) -> Iterator[Update]:
        yield from self._store.in_batches(sorted(states), self._read_states)
        yield from self._store.in_batches(sorted(names), self._read_prompts)

    def _read_states(self, txn: Transaction, states: Sequence[str]) -> Update:
        return Update(states={each: self._stored(txn, each) for each in states})

    def _read_prompts(self, txn: Transaction, names: Sequence[str]) -> Update:
        update = Update()
        for name in names:
            update.listings[name] = None
            prompt, held = txn.intact_prompt(name), self._in_memory.get(name)
            if prompt is not None and held is not None and held.source == prompt.source:
                update.states |= held.states
                flags = (True, prompt.common)
                update.listings[name] = Listing(tuple(held.states), *flags, renderer=held.renderer)
                continue
            self._in_memory.pop(name, None)
            if prompt is not None:
                update.listings[name] = self._listing(txn, prompt, update.states)
        return update

    def _listing(
        self, txn: Transaction, prompt: Prompt, states: dict[str, Stored | None]
    ) -> Listing:
        """A state is right for its tokens under any renderer, so every one of them is served."""
        ranked = ranked_bindings(txn, prompt, self.engine)
        usable: dict[str, Ranked] = {}
        for each in ranked:
            for state in each.binding.states if each.standing >= Standing.OTHER_RENDERER else ():
                if state not in states:
                    states[state] = self._stored(txn, state)
                if states[state] is not None:
                    usable.setdefault(state, each)
        if not usable:
            others = {each.binding.fingerprint for each in ranked} - self.engine.aliases
            return Listing(standing=Standing.OTHER_ENGINE, other_engines=tuple(sorted(others)))
        standing, best = next(iter(usable.values()))
        flags, whole = (prompt.pin, prompt.common), states[next(iter(usable))]
        too_large = whole is not None and footprint(whole.size) > self._room
        return Listing(tuple(usable), *flags, best.created, standing, best.renderer, too_large)

    def _stored(self, txn: Transaction, state_id: str) -> Stored | None:
        state = txn.state(state_id)
        if state is None or not self.engine.has(state.fingerprint):
            return None
        revision, size = state.revision, shard_bytes(self._fingerprint.groups, state.length)
        fits = [shard.size for shard in state.shards] == [size] * self._fingerprint.ranks
        if not (fits and revision.startswith(state_id)):
            return None
        return Stored(revision, state.tokens, size, state.adapter)
