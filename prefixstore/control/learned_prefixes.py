"""Asking running engines about their learned prefixes. `show` and `remove` take their ids too."""

from collections.abc import Sequence
from contextlib import suppress

from prefixstore.control.channel import Address
from prefixstore.control.messages import Forget, LearnedState, ListLearned
from prefixstore.errors import PrefixStoreError
from prefixstore.prompts.prompt import normal_name
from prefixstore.store import summary
from prefixstore.store.records import unpack_tokens
from prefixstore.store.store import Store


def learned_states(engines: Sequence[Address]) -> list[LearnedState]:
    answers = [each.ask(ListLearned(), list[LearnedState] | None) for each in engines]
    if all(each is None for each in answers):
        raise PrefixStoreError(
            "No server that learns is running on this store. Start one with `prefixstore serve "
            "--learn`, or name one with --store or --url."
        )
    return [state for each in answers for state in each or ()]


def show(store: Store, engines: Sequence[Address], name: str) -> summary.Shown:
    if (state := _learned_among(store, engines, [name]).get(name)) is None:
        return summary.show(store, name)
    tokens, adapter = unpack_tokens(state.tokens), state.adapter or None
    info = summary.PromptInfo(
        name, len(tokens), state.stock_tokens, state.size, False, False, adapter
    )
    return summary.Shown(info, {"prompt_token_ids": tokens}, [], learned=True)


def remove(store: Store, engines: Sequence[Address], names: Sequence[str]) -> None:
    """All of these prompts and learned prefixes, or none."""
    learned = _learned_among(store, engines, names)
    if prompts := [name for name in names if name not in learned]:
        store.remove(prompts)
    if learned:
        for engine in engines:
            engine.ask(Forget(list(learned)))


def _learned_among(
    store: Store, engines: Sequence[Address], names: Sequence[str]
) -> dict[str, LearnedState]:
    """A stored prompt's name comes before a learned prefix's id."""
    with suppress(PrefixStoreError):  # no server learns, so these can only be prompts
        with store.read() as txn:
            others = {name for name in names if txn.prompt(normal_name(name)) is None}
        if others:
            return {each.id: each for each in learned_states(engines) if each.id in others}
    return {}
