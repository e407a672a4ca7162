"""Capturing the states that some plans lack, and committing them, a batch at a time."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from prefixstore.client.building.capturing import Spooled, Wanted, capture
from prefixstore.client.building.planning import BuildError, Plan
from prefixstore.client.frontends.frontend import Frontend
from prefixstore.client.frontends.live_engine import LiveEngine
from prefixstore.common.errors import PrefixStoreError
from prefixstore.prompts.served import served_by
from prefixstore.protocol import suspects
from prefixstore.protocol.spool import open_spool
from prefixstore.store import space
from prefixstore.store.pages import shard_bytes
from prefixstore.store.records import TOKEN_BYTES, Built, Settings
from prefixstore.store.store import Store
from prefixstore.store.summary import Registered, describe
from prefixstore.store.transaction import Transaction

# A batch ends at either limit. Its states wait on disk, and an interruption loses only them.
BATCH_PROMPTS = 32
BATCH_BYTES = 256 * 2**20

Result = Registered | BuildError


@dataclass
class _Batch:
    plans: list[Plan] = field(default_factory=list)
    wanted: dict[str, Wanted] = field(default_factory=dict)
    size: int = 0


class Batches:
    def __init__(
        self,
        store: Store,
        engine: LiveEngine[Frontend],
        settings: Settings | None = None,
        force: bool = False,
        rebuild: bool = False,
    ) -> None:
        """`settings` are committed with the prompts. A `rebuild` is of stored prompts, and never
        undoes a removal or an edit that was made meanwhile."""
        self._rebuild = rebuild
        self._store, self._engine, self._settings, self._force = store, engine, settings, force
        self._fingerprint = engine.facts.fingerprint
        self._captured: set[str] = set()

    def build(self, plans: Iterable[Plan]) -> Iterator[Result]:
        batch = _Batch()
        for plan in plans:
            batch.plans.append(plan)
            for state in set(self._lacking(plan)) - batch.wanted.keys():
                batch.wanted[state] = Wanted(
                    plan.prefixes[state], plan.prompt.adapter, plan.binding.adapter
                )
                length = len(plan.prefixes[state]) // TOKEN_BYTES
                batch.size += shard_bytes(self._fingerprint.groups, length)
            if len(batch.plans) == BATCH_PROMPTS or batch.size >= BATCH_BYTES:
                yield from self._finish(batch)
                batch = _Batch()
        if batch.plans or self._settings is not None:
            yield from self._finish(batch)

    def _lacking(self, plan: Plan) -> list[str]:
        states = [each for each in plan.prefixes if each not in self._captured]
        if self._force:
            return states
        with self._store.read() as txn:
            reusable = set(filter(txn.is_whole, states))
            # Until it is collected, a removed prompt's state lingers, and it may have been wrong.
            if space.garbage_bytes(self._store.folder):
                reusable &= {each for b in txn.bindings(plan.prompt.name) for each in b.states}
        return [s for s in states if s not in reusable or self._store.damaged_chunks(s)]

    def _finish(self, batch: _Batch) -> list[Result]:
        with open_spool(self._engine.folder) as spool:
            results = capture(self._engine, spool, list(batch.wanted.values()))
            outcomes = dict(zip(batch.wanted, results, strict=True))
            captured = {state: c for state, c in outcomes.items() if isinstance(c, Spooled)}
            with self._store.filling() as put_chunks:
                put_chunks(chunk for each in captured.values() for chunk in each.chunks())
                with self._store.write() as txn:
                    done = [self._commit(txn, plan, outcomes) for plan in batch.plans]
                    if self._settings is not None:
                        txn.put_settings(self._settings)
        self._captured.update(captured)
        for plan, result in zip(batch.plans, done, strict=True):
            if isinstance(result, Registered):
                for state in plan.prefixes:
                    suspects.clear(self._store.folder, state)
        return done

    def _commit(
        self, txn: Transaction, plan: Plan, outcomes: dict[str, Spooled | PrefixStoreError]
    ) -> Result:
        prompt, binding, states = plan.prompt, plan.binding, []
        for outcome in (outcomes[each] for each in binding.states if each in outcomes):
            if isinstance(outcome, PrefixStoreError):
                return BuildError(prompt, outcome)
            states.append(outcome.state)
        if not self._rebuild:
            txn.put_prompt(prompt)
        elif (now := txn.intact_prompt(prompt.name)) is None or now.source != prompt.source:
            txn.garbage_bytes += sum(state.size for state in states)
            return BuildError(prompt, "It was edited or removed meanwhile.")
        same = [b for b in txn.bindings(prompt.name) if replace(binding, created=b.created) == b]
        binding = next(iter(same), binding)
        txn.put_built(Built(binding, self._fingerprint, tuple(states)))
        info = describe(txn, prompt, binding, {self._fingerprint.id: self._fingerprint})
        rebuilt = bool(states) or self._force
        return Registered(info, rebuilt or not same, plan.warnings, served_by(prompt))
