"""Making registered prompts of learned prefixes: `keep`."""

import json
import time
from collections.abc import Sequence
from typing import NamedTuple

from prefixstore.client.building import service
from prefixstore.client.frontends.frontend import Frontend
from prefixstore.client.learned_prefixes import list_learned, states_by_id
from prefixstore.common.display import count, printable
from prefixstore.common.errors import PrefixStoreError, UsageError
from prefixstore.common.progress import Progress
from prefixstore.engine.learning.choosing import MIN_TOKENS
from prefixstore.engine.learning.places import GRID
from prefixstore.prompts.prompt import Prompt, check_name, normal_name
from prefixstore.prompts.user_turns import UserTurns
from prefixstore.protocol.channel import Address
from prefixstore.protocol.messages import GetStatus, LearnedState, Status
from prefixstore.store.records import digest, pack_tokens, unpack_tokens
from prefixstore.store.store import Store
from prefixstore.store.summary import Registered, summarise

_BUILD_SECONDS = 300
_NO_MEDIA = "Images and videos are never stored, so it has only text from before the first one."


class _Prefix(NamedTuple):
    id: str
    tokens: list[int]
    adapter: str
    had_media: bool = False

    def is_short_of(self, other: "_Prefix") -> bool:
        """Whether it is the same text, cut off at a multiple of 16 tokens."""
        length = len(self.tokens)
        is_within_a_step = length % GRID == 0 and 0 < len(other.tokens) - length < GRID
        is_its_start = other.adapter == self.adapter and other.tokens[:length] == self.tokens
        return is_within_a_step and is_its_start


class _Kept(NamedTuple):
    prompt: Prompt
    prefixes: list[_Prefix]
    """Those that have its text."""

    @property
    def warnings(self) -> tuple[str, ...]:
        return (_NO_MEDIA,) if any(each.had_media for each in self.prefixes) else ()


class FromLearned(NamedTuple):
    store: Store
    engines: Sequence[Address]
    name: str | None
    common: bool
    progress: Progress

    def these(self, ids: Sequence[str]) -> list[Registered]:
        states = states_by_id(self.engines)
        for wanted in ids:
            if wanted not in states:
                raise PrefixStoreError(
                    f"No learned prefix has the id {wanted[:80]!r}; it may have given way to "
                    "another. `prefixstore learned` lists them."
                )
            if states[wanted].salt and not self.common:
                raise PrefixStoreError(
                    f"{wanted} was learned under a cache_salt, and a registered prompt serves "
                    "every tenant. If they may all share it, add --common."
                )
            if (media := states[wanted].media) and media[0].offset < MIN_TOKENS:
                raise PrefixStoreError(
                    f"{wanted} has fewer than {MIN_TOKENS} tokens before its {media[0].kind}, and "
                    "only text is stored. After a restart, the server will learn it again."
                )
        return self._register([_text_of(states[each]) for each in ids])

    def before_users(self, frontend: Frontend) -> list[Registered]:
        """Of every learned prefix, the text that comes before any user's turn."""
        states = states_by_id(self.engines)
        allowed = [each for each in states.values() if self.common or not each.salt]
        if salted := len(states) - len(allowed):
            self.progress.warn(
                f"Left out {count(salted, 'salted one')}. --common keeps them, for all."
            )
        turns = UserTurns(frontend.render, frontend.decode)
        starts, not_whole = [], set()
        for prefix in map(_text_of, allowed):
            if (tokens := turns.start_before(prefix.tokens)) != prefix.tokens:
                not_whole.add(prefix.id)
                name = digest(prefix.adapter.encode() + pack_tokens(tokens))[:10]
                prefix = prefix._replace(id=name, tokens=tokens)
            if len(tokens) >= MIN_TOKENS:
                starts.append(prefix)
        if not_whole:
            rest = (
                each for each in list_learned(self.engines, frontend.decode) if each.id in not_whole
            )
            lines = (f"\n  {each.id}  …{printable(each.end, keep='')}" for each in rest)
            self.progress.warn(
                "These may hold a user's words, so only any text before a user's turn is kept. "
                f"Read one with `prefixstore show ID`, and keep it with `keep ID`:{''.join(lines)}"
            )
        return self._register([s for s in starts if not any(map(s.is_short_of, starts))])

    def _register(self, prefixes: Sequence[_Prefix]) -> list[Registered]:
        """A server's keeper builds whatever text is stored."""
        store = self.store
        if not (kept := self._prompts(prefixes)):
            return []
        prompts = [each.prompt for each in kept]
        names = [prompt.name for prompt in prompts]
        before = service.register(store, prompts, service.prepare(store, prompts), None)
        deadline = time.monotonic() + _BUILD_SECONDS
        while not all(info.tokens for info in summarise(store, names)):
            if time.monotonic() > deadline or not any(map(_has_keeper, self.engines)):
                self.progress.warn(
                    "Warning: it is kept, but not built. With the connector alone, run "
                    "`prefixstore attach` beside the server. Otherwise, see the server's log."
                )
                break
            time.sleep(0.05)
        store.await_servers()
        rows = zip(kept, before, summarise(store, names), strict=True)
        return [Registered(new, new != old.prompt, each.warnings) for each, old, new in rows]

    def _prompts(self, prefixes: Sequence[_Prefix]) -> list[_Kept]:
        """One for each text, under however many salts it was learned, and however often kept."""
        stored = {prompt.name: prompt for prompt in self.store.prompts()}
        by_source = {} if self.name else {prompt.source: prompt for prompt in stored.values()}
        prompts: dict[str, _Kept] = {}
        for prefix in prefixes:
            name = check_name(
                normal_name(f"learned-{prefix.id}" if self.name is None else self.name)
            )
            body = json.dumps({"prompt_token_ids": prefix.tokens})
            new = Prompt(name, body, common=self.common, adapter=prefix.adapter)
            if (held := by_source.get(new.source)) is not None:
                new = Prompt(held.name, body, held.pin, held.common or self.common, held.adapter)
            elif stored.get(name, new).source != new.source:
                raise PrefixStoreError(
                    f"Another prompt is called {name!r}. Choose another name, or remove it first."
                )
            prompts.setdefault(new.source, _Kept(new, [])).prefixes.append(prefix)
        if self.name is not None and len(prompts) > 1:
            raise UsageError(
                f"One name cannot serve {len(prompts)} prefixes. Leave it out, or give one."
            )
        return list(prompts.values())


def _text_of(state: LearnedState) -> _Prefix:
    """All of it, or what comes before its first image."""
    end = state.media[0].offset if state.media else None
    return _Prefix(
        state.id, unpack_tokens(state.shared_tokens)[:end], state.adapter, bool(state.media)
    )


def _has_keeper(engine: Address) -> bool:
    return bool(engine.ask(GetStatus(), Status).keeper.has_caught_up)
