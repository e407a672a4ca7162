"""Asking running engines about their learned prefixes. `show` and `remove` take their ids too."""

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from msgspec.structs import replace

from prefixstore.common.display import count
from prefixstore.common.errors import PrefixStoreError
from prefixstore.prompts.prompt import normal_name
from prefixstore.prompts.starts import shared_start
from prefixstore.protocol.channel import Address
from prefixstore.protocol.media import Media
from prefixstore.protocol.messages import Forget, LearnedState, ListLearned
from prefixstore.store import summary
from prefixstore.store.records import pack_tokens, unpack_tokens
from prefixstore.store.store import Store

_START_TOKENS, _END_TOKENS = 64, 16


@dataclass(frozen=True)
class LearnedInfo:
    id: str
    tokens: int
    hits: int
    tokens_saved: int
    bytes: int
    salted: bool
    adapter: str | None
    start: str
    end: str
    cost: int
    """Tokens that the requests which taught it computed on the way."""
    seconds_since_hit: int | None
    images: int
    """Videos count too."""


def learned_states(engines: Sequence[Address]) -> list[LearnedState]:
    answers = [each.ask(ListLearned(), list[LearnedState] | None) for each in engines]
    if all(each is None for each in answers):
        raise PrefixStoreError(
            "No server that learns is running on this store. Start one with `prefixstore serve "
            "--learn`, or name one with --store or --url."
        )
    return [state for each in answers for state in each or ()]


def states_by_id(engines: Sequence[Address]) -> dict[str, LearnedState]:
    """Several engines may hold one prefix, which then counts once."""
    alike: dict[str, list[LearnedState]] = {}
    for state in learned_states(engines):
        alike.setdefault(state.id, []).append(state)
    return {name: _combined(states) for name, states in alike.items()}


def _combined(states: Sequence[LearnedState]) -> LearnedState:
    shared = shared_start([unpack_tokens(each.shared_tokens) for each in states])
    ages = [each.seconds_since_hit for each in states if each.seconds_since_hit is not None]
    return replace(
        states[0],
        shared_tokens=pack_tokens(shared),
        hits=sum(each.hits for each in states),
        tokens_saved=sum(each.tokens_saved for each in states),
        cost=sum(each.cost for each in states),
        seconds_since_hit=min(ages, default=None),
        hits_overdue=min(each.hits_overdue for each in states),
    )


def list_learned(
    engines: Sequence[Address], decode: Callable[[list[int]], str]
) -> list[LearnedInfo]:
    """Those that have saved most come first."""
    found = []
    for state in states_by_id(engines).values():
        tokens = unpack_tokens(state.tokens)
        pieces = _with_markers(tokens, state.media)
        info = LearnedInfo(
            state.id,
            len(tokens),
            state.hits,
            state.tokens_saved,
            state.size,
            bool(state.salt),
            state.adapter or None,
            _text(pieces[:_START_TOKENS], decode),
            _text(pieces[-_END_TOKENS:], decode),
            state.cost,
            None if state.seconds_since_hit is None else round(state.seconds_since_hit),
            len(state.media),
        )
        found.append(info)
    return sorted(found, key=lambda each: -each.tokens_saved)


def show(
    store: Store, engines: Sequence[Address], name: str, decode: Callable[[list[int]], str]
) -> summary.Shown:
    """`decode` gives an empty text if it has no tokenizer."""
    media: Sequence[Media] = ()
    if (state := _learned_among(store, engines, [name]).get(name)) is None:
        shown = summary.show(store, name)
    else:
        shown, media = _shown(state), state.media
    tokens = shown.source.get("prompt_token_ids") or ()
    return dataclasses.replace(shown, text=_text(_with_markers(tokens, media), decode) or None)


def _shown(state: LearnedState) -> summary.Shown:
    tokens, adapter = unpack_tokens(state.shared_tokens), state.adapter or None
    info = summary.PromptInfo(
        state.id, len(tokens), state.stock_tokens, state.size, False, False, adapter
    )
    return summary.Shown(info, {"prompt_token_ids": tokens}, [], learned=True)


def _with_markers(tokens: Sequence[int], media: Sequence[Media]) -> list[int | str]:
    """One marker takes the place of each image's tokens."""
    pieces: list[int | str] = [*tokens]
    for each in reversed(media):
        pieces[each.offset : each.end] = [f"[{each.kind}, {count(each.length, 'token')}]"]
    return pieces


def _text(pieces: Sequence[int | str], decode: Callable[[list[int]], str]) -> str:
    text = ""
    for kind, run in groupby(pieces, type):
        alike: list[Any] = [*run]
        text += "".join(alike) if kind is str else decode(alike)
    return text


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
            return {name: each for name, each in states_by_id(engines).items() if name in others}
    return {}
