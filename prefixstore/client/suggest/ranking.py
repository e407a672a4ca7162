"""Turning the places where a log's requests part ways into prompts, the most worthwhile first."""

import heapq
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from prefixstore.client.suggest.cutting import cut_prompt
from prefixstore.client.suggest.sampling import Input, Sample
from prefixstore.common.errors import PrefixStoreError, RefusedError
from prefixstore.common.progress import Progress
from prefixstore.engine.learning.branches import Node, Tree
from prefixstore.engine.learning.choosing import MIN_DEEPER, MIN_TOKENS, Candidate, choose, gain
from prefixstore.prompts.boundary import Render, find_prefixes
from prefixstore.prompts.passages import passages, replaced
from prefixstore.prompts.prompt import MARKER, Prompt, make_prompt
from prefixstore.prompts.requests import token_ids
from prefixstore.prompts.stops import find_stops
from prefixstore.prompts.warnings import misplaced_texts
from prefixstore.store.pages import shard_bytes
from prefixstore.store.records import TOKEN_BYTES, Fingerprint, pack_tokens, unpack_tokens

_PLACES_FOR_EACH_PROMPT = 5
_NO_LIMIT = 2**62
# Requests that first differ in a reply or a document are one user's question, with its candidates.
_ASKING = ("user", "query", "prompt")
_Texts = tuple[tuple[str, str | bytes], ...]
"""The role and text of each passage but the system's."""


class Chosen(NamedTuple):
    """The figures are those of the states that `register` would build."""

    prompt: Prompt
    tokens: int
    stock_tokens: int
    requests: int
    tokens_saved: int
    states: Sequence[bytes]
    bytes: int


class _Place(NamedTuple):
    node: Node
    example: Input
    is_system_common: bool
    only_system: bool
    """What follows the system text is one conversation's own."""


@dataclass(frozen=True)
class Ranking:
    sample: Sample
    render: Render
    engine: Fingerprint
    min_requests: int
    progress: Progress

    def best(self, top: int) -> list[Chosen]:
        if not self.sample.inputs:
            return []
        adapters = {each.adapter for each in self.sample.inputs}
        places = (place for adapter in sorted(adapters) for place in self._places(adapter))
        likeliest = heapq.nlargest(
            top * _PLACES_FOR_EACH_PROMPT, places, lambda each: each.node.weight * each.node.end
        )
        self._warn_of_misplaced_text()
        prompts: dict[Node, Prompt] = {}
        candidates = []
        for place in self.progress.over("Finding boundaries", likeliest):
            prompt, length = self._prompt_at(place)
            if prompt is not None and length >= MIN_TOKENS:
                prompts[place.node] = prompt
                candidates.append(Candidate(place.node, length, self._size(length)))
        chosen = choose(candidates, self.engine.block_size, top, self.min_requests, 1)
        return self._measured(list(dict.fromkeys(prompts[each.node] for each in chosen)))

    def _warn_of_misplaced_text(self) -> None:
        """The log's commonest system text may be out of reach."""
        body = _typical(self.sample.inputs)[0].body
        for passage in passages(body):
            if passage.role != "system":
                body = replaced(body, passage.path, MARKER)
        with suppress(RefusedError):
            for warning in misplaced_texts(body, self.render) if passages(body) else ():
                self.progress.warn(warning)

    def _places(self, adapter: str) -> Iterator[_Place]:
        """Each place where enough requests part ways, at some distance from the last."""
        inputs = [each for each in self.sample.inputs if each.adapter == adapter]
        tree = Tree(TOKEN_BYTES, _NO_LIMIT, stub=0)
        for each in inputs:
            tree.add(each.tokens)
        asked = Counter(map(_user_texts, inputs))
        stack = [(tree.root, inputs, 0, False)]
        while stack:
            node, members, reach, is_personal = stack.pop()
            members = [
                m for m in members if m.tokens.startswith(node.edge, node.end - len(node.edge))
            ]
            if node.end >= reach + MIN_DEEPER * TOKEN_BYTES and not _has_only_strays(node):
                is_fixed = _has_many_endings(members, asked, self.min_requests)
                if is_fixed or not is_personal:
                    example, alike = _typical(members)
                    yield _Place(node, example, alike >= self.min_requests, not is_fixed)
                reach, is_personal = node.end, not is_fixed
            busy = (each for each in node.children.values() if each.weight >= self.min_requests)
            stack += ((each, members, reach, is_personal) for each in busy)

    def _prompt_at(self, place: _Place) -> tuple[Prompt | None, int]:
        """With its length."""
        request, adapter = place.example.body, place.example.adapter
        tokens, shared = unpack_tokens(place.example.tokens), place.node.end // TOKEN_BYTES
        if token_ids(request):
            body, length = {"prompt_token_ids": tokens[:shared]}, 0 if place.only_system else shared
        elif cut := cut_prompt(
            request, tokens, shared, place.only_system, place.is_system_common, self.render
        ):
            body, length = cut.body, cut.length
        else:
            return None, 0
        try:
            return make_prompt("suggested", body, "A suggestion", adapter=adapter), length
        except PrefixStoreError as error:
            self.progress.warn(str(error))
            return None, 0

    def _measured(self, prompts: Sequence[Prompt]) -> list[Chosen]:
        """Each request counts for the longest state that it would hit."""
        states = {prompt: self._states(prompt) for prompt in prompts}
        every = [(state, prompt) for prompt in prompts for state in states[prompt]]
        every.sort(key=lambda each: -len(each[0]))
        gains: dict[Prompt, list[int]] = {prompt: [] for prompt in prompts}
        for each in self.sample.inputs:
            for state, prompt in every:
                if prompt.adapter == each.adapter and each.tokens.startswith(state):
                    gains[prompt].append(gain(len(state) // TOKEN_BYTES, 0, self.engine.block_size))
                    break
        found = []
        for prompt in (each for each in prompts if len(gains[each]) >= self.min_requests):
            lengths = [len(state) // TOKEN_BYTES for state in states[prompt]]
            requests = round(len(gains[prompt]) * self.sample.weight)
            saved = round(sum(gains[prompt]) * self.sample.weight)
            stock, size = self.engine.stock_tokens(lengths[0]), sum(map(self._size, lengths))
            found.append(Chosen(prompt, lengths[0], stock, requests, saved, states[prompt], size))
        return sorted(found, key=lambda each: -each.tokens_saved / each.bytes)

    def _states(self, prompt: Prompt) -> list[bytes]:
        prefixes = find_prefixes(prompt, self.render)
        if not prompt.is_token_ids:
            stops = find_stops(prompt.request(), prefixes, self.render)
            prefixes = [*prefixes, *(each.tokens for each in stops.found)]
        return [pack_tokens(each[: self.engine.fitted(len(each))]) for each in prefixes]

    def _size(self, tokens: int) -> int:
        return shard_bytes(self.engine.groups, tokens) * self.engine.ranks


def _has_only_strays(node: Node) -> bool:
    """Whether so few requests leave here that a place a few tokens on would save more."""
    near = (c for c in node.children.values() if len(c.edge) < MIN_DEEPER * TOKEN_BYTES)
    return any(each.weight * each.end > node.weight * node.end for each in near)


def _typical(members: Sequence[Input]) -> tuple[Input, int]:
    """One that has the commonest system text, and how many have it."""
    systems = [
        json.dumps([p.text for p in passages(m.body) if p.role == "system"]) for m in members
    ]
    ((commonest, number),) = Counter(systems).most_common(1)
    return members[systems.index(commonest)], number


def _user_texts(each: Input) -> _Texts:
    texts = tuple((p.role, p.text) for p in passages(each.body) if p.role != "system")
    return texts or (("prompt", each.tokens),)


def _has_many_endings(members: Sequence[Input], asked: Counter[_Texts], min_requests: int) -> bool:
    """Whether, in the first turn where these requests differ, they differ in enough ways to be
    many users'. A conversation that came this way may part ways with itself, by edits and retries.

    `asked` counts the whole sample's requests by their texts.
    """
    texts, conversations = [*map(_user_texts, members)], 0
    for turn in range(max(map(len, texts))):
        going_on = [each for each in texts if len(each) > turn]
        conversations = max(conversations, asked[going_on[0][:turn]])
        if len(ways := {each[turn] for each in going_on}) > 1:
            asking = [role for role, _ in ways if role in _ASKING]
            return len(asking) >= min_requests * (1 + conversations)
    return False
