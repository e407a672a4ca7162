"""A store's everyday operations."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from prefixstore.errors import DamageError, PrefixStoreError
from prefixstore.prompts.prompt import Prompt, normal_name
from prefixstore.store.database import Database
from prefixstore.store.folder import Folder
from prefixstore.store.garbage import sweep
from prefixstore.store.records import Binding, Buffer, Fingerprint, Settings, Shard, State
from prefixstore.store.transaction import Transaction


class Store(Database):
    def __init__(self, path: Path) -> None:
        super().__init__(Folder(path))
        self.path = path

    def settings(self) -> Settings:
        with self.read() as txn:
            return txn.settings()

    def prompts(self) -> list[Prompt]:
        with self.read() as txn:
            return txn.prompts()

    def commit(
        self,
        prompt: Prompt,
        binding: Binding,
        fingerprint: Fingerprint,
        captured: Mapping[bytes, Sequence[Buffer]],
        settings: Settings | None = None,
        only_if_present: bool = False,
    ) -> None:
        """Make a prompt and its states visible in one step.

        `captured` maps packed tokens to one shard per rank, for states not yet stored.
        `only_if_present` keeps a rebuild from undoing a removal or edit made meanwhile.
        """
        states = [
            (State(fingerprint.id, binding.adapter, tokens, tuple(map(Shard.of, shards))), shards)
            for tokens, shards in captured.items()
        ]
        with self.write() as txn:
            if not only_if_present:
                txn.put_prompt(prompt)
            elif (current := txn.prompt(prompt.name)) is None or current.source != prompt.source:
                return
            for state, shards in states:
                for shard, data in zip(state.shards, shards, strict=True):
                    for ref in shard.refs():
                        txn.put_chunk(ref, memoryview(data)[ref.offset : ref.offset + ref.size])
                txn.put_state(state)
                txn.changed = True
            if not all(txn.is_whole(each, deep=False) for each in binding.states):
                raise PrefixStoreError(
                    f"Another command removed a state of {prompt.name!r} while it was being "
                    "registered. Register it again."
                )
            txn.put_binding(binding, fingerprint)
            if settings is not None:
                txn.put_settings(settings)

    def remove(self, names: Iterable[str]) -> None:
        """Remove all of these prompts, or none."""
        self.folder.require()
        with self.write() as txn:
            for name in {require_prompt(txn, name).name for name in names}:
                txn.delete_prompt(name)
            sweep(txn)

    def read_shard(
        self, state_id: str, rank: int, size: int, sink: Callable[[int, Buffer], None]
    ) -> None:
        """Hand each verified chunk, with its offset, to `sink`, which must copy it."""
        with self.read() as txn:
            state = txn.state(state_id)
            if state is None or rank >= len(state.shards) or state.shards[rank].size != size:
                raise DamageError("its record is missing or damaged")
            for ref in state.shards[rank].refs():
                data = txn.chunk(ref)
                if data is None:
                    raise DamageError(f"chunk {ref.digest[:12]} is missing or fails its checksum")
                sink(ref.offset, data)


def require_prompt(txn: Transaction, name: str) -> Prompt:
    prompt = txn.prompt(normal_name(name))
    if prompt is None:
        raise PrefixStoreError(
            f"There is no prompt called {name!r}. To see the names, run: "
            f"{txn.folder.command('list')}"
        )
    return prompt
