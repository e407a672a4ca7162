"""Making registered prompts of learned prefixes: `keep`."""

import json
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from prefixstore.client.building import service
from prefixstore.client.building.worth_keeping import Text, why_leave_out
from prefixstore.client.frontends.frontend import Frontend
from prefixstore.client.learned_prefixes import list_learned, states_by_id
from prefixstore.common.display import count, printable
from prefixstore.common.errors import PrefixStoreError, UsageError
from prefixstore.common.progress import Progress
from prefixstore.engine.learning.choosing import MIN_TOKENS
from prefixstore.prompts.prompt import Prompt, check_name, normal_name
from prefixstore.prompts.user_turns import UserTurns
from prefixstore.protocol.channel import Address
from prefixstore.protocol.messages import GetStatus, LearnedState, Status
from prefixstore.store.records import pack_tokens, unpack_tokens
from prefixstore.store.store import Store
from prefixstore.store.summary import Registered, summarise

_BUILD_SECONDS = 300
_NO_MEDIA = "Images and videos are never stored, so it has only text from before the first one."


@dataclass(frozen=True)
class Kept(Registered):
    learned_from: tuple[str, ...] = ()
    """The ids of the learned prefixes that have its text."""


class FromLearned(NamedTuple):
    store: Store
    engines: Sequence[Address]
    name: str | None
    common: bool
    progress: Progress
    builder: service.EngineSource | None = None
    """With none, a server's keeper builds whatever text is stored."""

    def these(self, ids: Sequence[str]) -> list[Kept]:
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
        return self._register(_texts((_storable(states[each]), states[each]) for each in ids))

    def before_users(self, frontend: Frontend) -> list[Kept]:
        """Of every learned prefix that is still in use, the text before any user's turn."""
        states = sorted(states_by_id(self.engines).values(), key=lambda each: len(each.tokens))
        allowed = [each for each in states if self.common or not each.salt]
        if salted := len(states) - len(allowed):
            self.progress.warn(
                f"Left out {count(salted, 'salted one')}. --common keeps them, for all."
            )
        turns = UserTurns(frontend.render, frontend.decode)
        starts = [(turns.start_before(_storable(each)), each) for each in allowed]
        if cut := [state.id for start, state in starts if start != _storable(state)]:
            ends = {each.id: each.end for each in list_learned(self.engines, frontend.decode)}
            lines = (f"\n  {each}  …{printable(ends.get(each, ''), keep='')}" for each in cut)
            self.progress.warn(
                "These may hold a user's words, so only any text before a user's turn is kept. "
                f"Read one with `prefixstore show ID`, and keep it with `keep ID`:{''.join(lines)}"
            )
        texts = _texts((start, state) for start, state in starts if len(start) >= MIN_TOKENS)
        return self._register(
            self._in_use([t for t in texts if not any(map(t.is_short_of, texts))])
        )

    def _in_use(self, texts: Sequence[Text]) -> list[Text]:
        reasons = [(text, why_leave_out(text, texts)) for text in texts]
        if lines := [f"\n  {text.prefixes[0].id}  {why}" for text, why in reasons if why]:
            self.progress.warn(f"These are left out. `keep ID` keeps one anyway:{''.join(lines)}")
        return [text for text, why in reasons if not why]

    def _register(self, texts: Sequence[Text]) -> list[Kept]:
        store = self.store
        if not (prompts := self._prompts(texts)):
            return []
        settings = service.prepare(store, prompts)
        registered = service.register(store, prompts, settings, self.builder)
        names = [prompt.name for prompt in prompts]
        if self.builder is None:
            self._await_builds(names)
        kept = []
        for text, first, now in zip(texts, registered, summarise(store, names), strict=True):
            warnings = (_NO_MEDIA,) if any(each.media for each in text.prefixes) else ()
            ids = tuple(each.id for each in text.prefixes)
            is_built = first.built or now != first.prompt
            kept.append(Kept(now, is_built, warnings, learned_from=ids))
        return kept

    def _await_builds(self, names: Sequence[str]) -> None:
        deadline = time.monotonic() + _BUILD_SECONDS
        while not all(info.tokens for info in summarise(self.store, names)):
            if time.monotonic() > deadline or not any(map(_has_keeper, self.engines)):
                self.progress.warn(
                    "Warning: it is kept, but not built. With the connector alone, run "
                    "`prefixstore attach` beside the server. In a program with an `LLM` object, "
                    "call PrefixStore.keep(llm). Otherwise, see the server's log."
                )
                break
            time.sleep(0.05)
        self.store.await_servers()

    def _prompts(self, texts: Sequence[Text]) -> list[Prompt]:
        """One for each text. A text that was kept before keeps its name."""
        if self.name is not None and len(texts) > 1:
            raise UsageError(
                f"One name cannot serve {len(texts)} prefixes. Leave it out, or give one."
            )
        stored = {prompt.name: prompt for prompt in self.store.prompts()}
        by_source = {} if self.name else {prompt.source: prompt for prompt in stored.values()}
        prompts = []
        for text in texts:
            name = check_name(normal_name(_name_for(text) if self.name is None else self.name))
            body = json.dumps({"prompt_token_ids": text.tokens})
            new = Prompt(name, body, common=self.common, adapter=text.adapter)
            if (held := by_source.get(new.source)) is not None:
                new = Prompt(held.name, body, held.pin, held.common or self.common, held.adapter)
            elif stored.get(name, new).source != new.source:
                raise PrefixStoreError(
                    f"Another prompt is called {name!r}. Choose another name, or remove it first."
                )
            prompts.append(new)
        return prompts


def _storable(state: LearnedState) -> list[int]:
    """All its tokens, or those before its first image."""
    end = state.media[0].offset if state.media else None
    return unpack_tokens(state.shared_tokens)[:end]


def _texts(starts: Iterable[tuple[list[int], LearnedState]]) -> list[Text]:
    """One for each start, under however many salts it was learned."""
    texts: dict[tuple[bytes, str], Text] = {}
    for tokens, state in starts:
        key = pack_tokens(tokens), state.adapter
        texts.setdefault(key, Text(tokens, state.adapter, [])).prefixes.append(state)
    return list(texts.values())


def _name_for(text: Text) -> str:
    first = text.prefixes[0]
    return f"learned-{first.id}" if text.tokens == _storable(first) else f"learned-{first.id}-start"


def _has_keeper(engine: Address) -> bool:
    return bool(engine.ask(GetStatus(), Status).keeper.has_caught_up)
