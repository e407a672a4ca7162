"""What a store holds, as reports show it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from prefixstore.prompts.prompt import Prompt
from prefixstore.prompts.served import Served
from prefixstore.store.bindings import Engine, ranked_bindings
from prefixstore.store.records import Binding, Fingerprint
from prefixstore.store.store import Store, require_prompt
from prefixstore.store.transaction import Transaction


@dataclass(frozen=True)
class StopInfo:
    """One of a prompt's states."""

    tokens: int
    kind: str
    ending: str
    """The text of its last few tokens."""


@dataclass(frozen=True)
class PromptInfo:
    """A registered prompt. The counts are 0 while it has no state."""

    name: str
    tokens: int
    """Tokens that a matching request skips."""
    stock_tokens: int
    """How many of them vLLM's own block-sized cache could hold."""
    bytes: int
    """The size of its states, over all ranks, spellings and stops."""
    pin: bool
    common: bool
    adapter: str | None
    stops: tuple[StopInfo, ...] = field(default=(), compare=False)
    """Empty for a prompt of token ids, which has one state."""


@dataclass(frozen=True)
class Registered:
    """What registering one prompt came to."""

    prompt: PromptInfo
    built: bool
    """False if the prompt already had these states."""
    warnings: tuple[str, ...] = ()
    serves: Served | None = None


def with_doubts(results: Sequence[Registered], doubts: Mapping[str, str]) -> list[Registered]:
    """Each with the warning about its file first, if there is one."""
    return [
        replace(each, warnings=(doubt, *each.warnings))
        if (doubt := doubts.get(each.prompt.name))
        else each
        for each in results
    ]


@dataclass(frozen=True)
class OnEngine:
    fingerprint: str
    tokens: int
    bytes: int
    ranks: int
    engine: dict[str, str]


@dataclass(frozen=True)
class Shown:
    prompt: PromptInfo
    source: dict[str, Any]
    states: list[OnEngine]
    learned: bool = False
    text: str | None = None
    """That of a prompt of token ids, where a tokenizer is at hand."""


def show(store: Store, name: str) -> Shown:
    with store.read() as txn:
        prompt, known = require_prompt(txn, name), txn.fingerprints()
        engines = [
            OnEngine(each.id, on.tokens, on.bytes, each.ranks, each.fields)
            for binding in txn.bindings(prompt.name)
            if (each := known.get(binding.fingerprint))
            for on in [describe(txn, prompt, binding, known)]
        ]
        info = describe_best(txn, prompt, Engine.of_last_build(txn.settings()), known)
    return Shown(info, prompt.request(), engines)


def summarise(store: Store, names: Sequence[str] | None = None) -> list[PromptInfo]:
    """Each prompt, or those named, on the engine of the last build."""
    with store.read() as txn:
        engine = Engine.of_last_build(txn.settings())

    def read(txn: Transaction, batch: Sequence[str]) -> list[PromptInfo]:
        fingerprints = txn.fingerprints()
        return [describe_best(txn, prompt, engine, fingerprints) for prompt in txn.prompts(batch)]

    batches = store.in_batches(store.names() if names is None else names, read)
    return [info for batch in batches for info in batch]


def describe_best(
    txn: Transaction, prompt: Prompt, engine: Engine, fingerprints: dict[str, Fingerprint]
) -> PromptInfo:
    """The prompt on this engine, or else on the engine that built it last."""
    best = next((each.binding for each in ranked_bindings(txn, prompt, engine)), None)
    return describe(txn, prompt, best, fingerprints)


def describe(
    txn: Transaction, prompt: Prompt, binding: Binding | None, fingerprints: dict[str, Fingerprint]
) -> PromptInfo:
    found = [txn.state(each) for each in (binding.states if binding else ())]
    states, stops = (
        [*filter(None, found)],
        zip(found, binding.stops if binding else (), strict=False),
    )
    tokens = states[0].length if states else 0
    fingerprint = fingerprints.get(binding.fingerprint) if binding else None
    return PromptInfo(
        prompt.name,
        tokens,
        fingerprint.stock_tokens(tokens) if fingerprint else 0,
        sum(state.size for state in states),
        prompt.pin,
        prompt.common,
        prompt.adapter or None,
        tuple(StopInfo(state.length, stop.kind, stop.ending) for state, stop in stops if state),
    )
