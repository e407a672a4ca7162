"""What running engines have learned: listing it, and keeping it."""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from prefixstore.building import service
from prefixstore.control.channel import Address, sockets_on
from prefixstore.control.learned_prefixes import learned_states
from prefixstore.control.messages import GetStatus, LearnedState, Status
from prefixstore.errors import PrefixStoreError, UsageError
from prefixstore.progress import Progress
from prefixstore.prompts.prompt import Prompt, check_name, normal_name
from prefixstore.store.records import TOKEN_BYTES, unpack_tokens
from prefixstore.store.store import Store
from prefixstore.store.summary import Registered, summarise

_BUILD_SECONDS = 300
_START_TOKENS = 64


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
    cost: int = 0
    """Tokens that the requests which taught it computed on the way."""


def list_learned(
    engines: Sequence[Address], decode: Callable[[list[int]], str]
) -> list[LearnedInfo]:
    """Those that have saved most come first. A prefix that several engines hold is listed once."""
    alike: dict[str, list[LearnedState]] = {}
    for state in learned_states(engines):
        alike.setdefault(state.id, []).append(state)
    found = (
        LearnedInfo(
            name,
            len(states[0].tokens) // TOKEN_BYTES,
            sum(each.hits for each in states),
            sum(each.tokens_saved for each in states),
            states[0].size,
            bool(states[0].salt),
            states[0].adapter or None,
            decode(unpack_tokens(states[0].tokens[: _START_TOKENS * TOKEN_BYTES])),
            sum(each.cost for each in states),
        )
        for name, states in alike.items()
    )
    return sorted(found, key=lambda each: -each.tokens_saved)


def prompts_to_keep(
    store: Store, engines: Sequence[Address], ids: Sequence[str], name: str | None, common: bool
) -> list[Prompt]:
    if name is not None and len(set(ids)) != 1:
        raise UsageError(f"One name cannot serve {len(ids)} prefixes. Leave it out, or give one.")
    states, prompts = {state.id: state for state in learned_states(engines)}, []
    for wanted in dict.fromkeys(ids):
        if (state := states.get(wanted)) is None:
            raise PrefixStoreError(
                f"No learned prefix has the id {wanted[:80]!r}; it may have given way to another. "
                "`prefixstore learned` lists them."
            )
        if state.salt and not common:
            raise PrefixStoreError(
                f"{wanted} was learned under a cache_salt, and a registered prompt serves every "
                "tenant. If they may all share it, add --common."
            )
        body = json.dumps({"prompt_token_ids": unpack_tokens(state.tokens)})
        chosen = check_name(normal_name(f"learned-{wanted}" if name is None else name))
        prompts.append(Prompt(chosen, body, common=common, adapter=state.adapter))
        with store.read() as txn:
            if (held := txn.prompt(chosen)) is not None and held.source != prompts[-1].source:
                raise PrefixStoreError(
                    f"Another prompt is called {chosen!r}. Choose another name, or remove it first."
                )
    return prompts


def keep(store: Store, prompts: Sequence[Prompt], progress: Progress) -> list[Registered]:
    """A server's keeper builds whatever text is stored, so this needs no URL or key."""
    before = service.register(store, prompts, service.prepare(store, prompts), None)
    deadline = time.monotonic() + _BUILD_SECONDS
    while not all(info.tokens for info in summarise(store, [p.name for p in prompts])):
        if time.monotonic() > deadline or not any(map(_has_keeper, sockets_on(store.folder))):
            progress.warn(
                "Warning: it is kept, but not built. With the connector alone, run `prefixstore "
                "attach` beside the server. Otherwise, see the server's log."
            )
            break
        time.sleep(0.05)
    store.await_servers()
    after = summarise(store, [prompt.name for prompt in prompts])
    return [Registered(new, new != old.prompt) for old, new in zip(before, after, strict=True)]


def _has_keeper(engine: Address) -> bool:
    return bool(engine.ask(GetStatus(), Status).keeper.has_caught_up)
