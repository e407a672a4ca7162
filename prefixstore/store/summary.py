"""What a store holds, as reports show it."""

from dataclasses import dataclass

from prefixstore.prompts.prompt import Prompt
from prefixstore.store.records import Binding, Fingerprint
from prefixstore.store.transaction import Transaction


@dataclass(frozen=True)
class PromptInfo:
    """A registered prompt. The counts are 0 while it has no state."""

    name: str
    tokens: int
    """Tokens that a matching request skips."""
    stock_tokens: int
    """How many of them vLLM's own block-sized cache could hold."""
    bytes: int
    """The size of its states, over all ranks and spellings."""
    pin: bool
    common: bool
    adapter: str | None


@dataclass(frozen=True)
class Registered:
    """What registering one prompt came to."""

    prompt: PromptInfo
    built: bool
    """False if the prompt already had these states."""
    warnings: tuple[str, ...] = ()


def summarise(txn: Transaction, prompts: list[Prompt]) -> list[PromptInfo]:
    """Each prompt on the engine of the last build, or else on the engine that built it last."""
    settings, fingerprints = txn.settings(), txn.fingerprints()

    def rank(binding: Binding) -> tuple[bool, bool, int]:
        same_engine = binding.fingerprint == settings.fingerprint
        return same_engine, binding.renderer == settings.renderer, binding.created

    return [
        describe(txn, prompt, max(txn.bindings(prompt.name), key=rank, default=None), fingerprints)
        for prompt in prompts
    ]


def describe(
    txn: Transaction, prompt: Prompt, binding: Binding | None, fingerprints: dict[str, Fingerprint]
) -> PromptInfo:
    states = [state for each in (binding.states if binding else ()) if (state := txn.state(each))]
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
    )
