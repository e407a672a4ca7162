"""Which of a prompt's bindings is current. Every command and every server asks here."""

from enum import IntEnum
from typing import NamedTuple

from prefixstore.prompts.prompt import Prompt
from prefixstore.store.records import Binding, Fingerprint, Settings
from prefixstore.store.transaction import Transaction


class Engine(NamedTuple):
    """What a binding is made for."""

    fingerprint: str
    renderer: str | None = None
    """None where it cannot be known, as in an engine whose API server has not told it."""
    aliases: frozenset[str] = frozenset()

    @classmethod
    def of(cls, fingerprint: Fingerprint, renderer: str | None = None) -> "Engine":
        return cls(fingerprint.id, renderer, fingerprint.ids)

    def has(self, fingerprint: str) -> bool:
        return fingerprint == self.fingerprint or fingerprint in self.aliases

    def renders_alike(self, prompt: Prompt, renderer: str) -> bool:
        return self.renderer in (None, renderer) or prompt.is_token_ids

    @classmethod
    def of_last_build(cls, settings: Settings) -> "Engine":
        return cls(settings.fingerprint, settings.renderer or None)


class Standing(IntEnum):
    """From worst to best."""

    OTHER_TEXT = 0
    OTHER_ENGINE = 1
    OTHER_RENDERER = 2
    """Its states are right for their tokens, but requests may no longer have those tokens."""
    CURRENT = 3


class Ranked(NamedTuple):
    standing: Standing
    binding: Binding


def standing(binding: Binding, prompt: Prompt, engine: Engine) -> Standing:
    if binding.source != prompt.source:
        return Standing.OTHER_TEXT
    if not engine.has(binding.fingerprint):
        return Standing.OTHER_ENGINE
    if engine.renders_alike(prompt, binding.renderer):
        return Standing.CURRENT
    return Standing.OTHER_RENDERER


def ranked_bindings(txn: Transaction, prompt: Prompt, engine: Engine) -> list[Ranked]:
    """The best first, and among equals the newest."""
    found = (Ranked(standing(each, prompt, engine), each) for each in txn.bindings(prompt.name))
    return sorted(found, key=lambda each: (each.standing, each.binding.created), reverse=True)


def current_binding(txn: Transaction, prompt: Prompt, engine: Engine) -> Binding | None:
    """The one that serves the prompt on this engine, if it has all its states."""
    for ranked in ranked_bindings(txn, prompt, engine):
        if ranked.standing is Standing.CURRENT and all(map(txn.is_whole, ranked.binding.states)):
            return ranked.binding
    return None


def lacks_stops(prompt: Prompt, binding: Binding) -> bool:
    return not (binding.stops or prompt.is_token_ids)
