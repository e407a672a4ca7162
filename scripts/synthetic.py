"""Putting states into a store with no engine, for tests and benchmarks."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from prefixstore.prompts.prompt import Prompt
from prefixstore.store.records import (
    CHUNK_BYTES,
    Binding,
    Built,
    Fingerprint,
    Settings,
    Shard,
    State,
)
from prefixstore.store.store import Store


class MadeUp(NamedTuple):
    prompt: Prompt
    binding: Binding
    fingerprint: Fingerprint
    contents: Mapping[bytes, Sequence[bytes]]
    """For the packed tokens of each state, one shard for each rank."""

    def states(self) -> tuple[State, ...]:
        return tuple(
            State(self.fingerprint.id, self.binding.adapter, tokens, tuple(map(_shard, shards)))
            for tokens, shards in self.contents.items()
        )


def commit(store: Store, batch: Iterable[MadeUp], settings: Settings | None = None) -> None:
    """As a build commits, and with running servers told, but with no garbage collected."""
    made = [(each, each.states()) for each in batch]
    with store.filling() as put_chunks:
        put_chunks(
            (ref, memoryview(data)[ref.offset : ref.offset + ref.size])
            for each, states in made
            for state in states
            for shard, data in zip(state.shards, each.contents[state.tokens], strict=True)
            for ref in shard.refs()
        )
        with store.write() as txn:
            for each, states in made:
                txn.put_prompt(each.prompt)
                txn.put_built(Built(each.binding, each.fingerprint, states))
            if settings is not None:
                txn.put_settings(settings)
    store.await_servers()


def _shard(data: bytes) -> Shard:
    view = memoryview(data)
    return Shard.of(view[at : at + CHUNK_BYTES] for at in range(0, len(view), CHUNK_BYTES))
