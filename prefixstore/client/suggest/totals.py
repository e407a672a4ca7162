"""How many of a log's prompt tokens each cache would save, and whether ours is worth having.

The requests go, one at a time, through a model of caches that never run out of room.
"""

import hashlib
from bisect import insort
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from prefixstore.client.suggest.ranking import Chosen
from prefixstore.client.suggest.sampling import Input, Sample
from prefixstore.engine.learning.branches import Tree, Visit
from prefixstore.engine.learning.checkpoints import Checkpoints
from prefixstore.engine.learning.choosing import MIN_DEEPER, MIN_TOKENS
from prefixstore.engine.learning.places import GRID, MAX_TOKENS, ON_GRID
from prefixstore.engine.learning.wanted import MIN_GAIN
from prefixstore.protocol.caching import Caching
from prefixstore.store.records import TOKEN_BYTES

Verdict = Literal["register", "learn", "register_and_learn", "no_help", "unknown"]
# To be worth having, a saving must be this share of what is still computed, and so many tokens a
# request. Even vLLM's smallest block can leave a request nearly that many to compute again.
LEAST_SHARE, LEAST_TOKENS = 0.1, 16
_NO_LIMIT = 2**62


@dataclass(frozen=True)
class Totals:
    """Each saving is on top of those before it."""

    inputs: int
    prompt_tokens: int
    saved_by_vllm: int
    saved_by_registering: int
    """Less the tokens that it takes to build the states."""
    saved_by_learning: int
    is_partial: bool = False
    """Whether it is blind to some of what requests may share: images, or requests not sampled."""

    @property
    def saved_by_prefixstore(self) -> int:
        return self.saved_by_registering + self.saved_by_learning

    @property
    def left_by_vllm(self) -> int:
        return self.prompt_tokens - self.saved_by_vllm

    def share(self, tokens: int) -> float:
        return tokens / max(self.prompt_tokens, 1)

    @property
    def verdict(self) -> Verdict:
        left, registering = self.left_by_vllm, self.saved_by_registering
        if not self._is_worth_having(self.saved_by_prefixstore, left):
            return "unknown" if self.is_partial else "no_help"
        if not self._is_worth_having(registering, left):
            return "learn"
        learns = self._is_worth_having(self.saved_by_learning, left - registering)
        return "register_and_learn" if learns else "register"

    def _is_worth_having(self, saved: int, computed: int) -> bool:
        return saved >= max(LEAST_SHARE * computed, LEAST_TOKENS * self.inputs, 1)


def add_up(
    sample: Sample, chosen: Sequence[Chosen], caching: Caching, is_recurrent: bool, common: bool
) -> Totals:
    """`common` says that the chosen prompts would serve salted requests too."""
    registered: defaultdict[str, _Prefixes] = defaultdict(_Prefixes)
    for each in chosen:
        for state in each.states:
            registered[each.prompt.adapter].add(state, len(state) // TOKEN_BYTES)
    built = sum(len(state) for each in chosen for state in each.states) // TOKEN_BYTES
    sampled = {each.tokens for each in sample.traffic}

    def saved(registers: bool, learns: bool) -> int:
        scopes: defaultdict[tuple[str, str], _Caches]
        scopes = defaultdict(lambda: _Caches(caching, is_recurrent, learns))

        def hit(request: Input, tokens: bytes) -> int:
            may_use = registers and (common or not request.salt)
            stored = registered[request.adapter].longest(tokens) if may_use else 0
            return scopes[request.adapter, request.salt].serve(tokens, stored)

        total = 0
        for each in (each for each in sample.traffic if each.can_hit):
            if each.last_turns_tokens and each.last_turns_tokens not in sampled:
                hit(each, each.last_turns_tokens)
            total += hit(each, each.tokens)
        return round(total * sample.weight) - built * registers

    stock = saved(registers=False, learns=False)
    with_registered = max(stock, saved(registers=True, learns=False))
    with_learned = max(with_registered, saved(registers=with_registered > stock, learns=True))
    lengths = [len(each.tokens) // TOKEN_BYTES + 1 for each in sample.traffic]
    inputs, tokens = (round(n * sample.weight) for n in (len(lengths), sum(lengths)))
    is_partial = sample.weight > 1 or any(each.has_media for each in sample.traffic)
    by_registering, by_learning = with_registered - stock, with_learned - with_registered
    return Totals(inputs, tokens, stock, by_registering, by_learning, is_partial)


class _Prefixes:
    """A set of token sequences, kept as digests because many are long."""

    def __init__(self) -> None:
        self._lengths: list[int] = []
        self._digests: dict[int, set[bytes]] = {}

    def add(self, tokens: bytes, length: int) -> None:
        if length not in self._digests:
            insort(self._lengths, length)
        digest = hashlib.sha256(tokens[: length * TOKEN_BYTES]).digest()
        self._digests.setdefault(length, set()).add(digest)

    def longest(self, tokens: bytes) -> int:
        """The length of the longest one that `tokens` start with, or 0."""
        found, done, so_far = 0, 0, hashlib.sha256()
        for length in self._lengths:
            if (end := length * TOKEN_BYTES) > len(tokens):
                break
            so_far.update(tokens[done:end])
            done = end
            if so_far.digest() in self._digests[length]:
                found = length
        return found


class _Caches:
    """What vLLM and the learner hold for the requests of one salt and adapter."""

    def __init__(self, caching: Caching, is_recurrent: bool, learns: bool) -> None:
        self._caching, self._is_recurrent, self._learns = caching, is_recurrent, learns
        self._history = Tree(ON_GRID.step, _NO_LIMIT, stub=0)
        self._checkpoints, self._learned = _Prefixes(), _Prefixes()
        self._extra_checkpoints = Checkpoints()

    def serve(self, tokens: bytes, stored: int) -> int:
        """How many tokens a request is spared, if a registered state offers it `stored`.

        `tokens` lack its last one, which is always computed.
        """
        caching, length = self._caching, len(tokens) // TOKEN_BYTES + 1
        visit = self._history.add(tokens[: (length - 1) // GRID * ON_GRID.step])
        shared = visit.fork.end // TOKEN_BYTES
        own = blocks = caching.whole_blocks(shared)
        if self._is_recurrent:  # attention blocks are no use without a state at their end
            own = self._checkpoints.longest(tokens[: (shared + GRID) * TOKEN_BYTES])
        start = max(own, stored, self._learned.longest(tokens[: shared * TOKEN_BYTES]))
        if self._is_recurrent and caching.block:
            # vLLM keeps a state near the prompt's end, and one where it found blocks without one.
            branch = blocks if blocks > own else self._extra_checkpoint(visit, length, shared)
            for place in (branch, caching.checkpoint(length)):
                if place > start:
                    self._checkpoints.add(tokens, place)
        if self._learns and not visit.is_next_turn and self._is_learned(shared, start):
            self._learned.add(tokens, shared)
        return start

    def _extra_checkpoint(self, visit: Visit, length: int, shared: int) -> int:
        """The learner asks vLLM for one more state in a long prompt that is new."""
        if not self._learns:
            return 0
        if visit.fork.ways == 2 and not visit.is_next_turn and self._caching.whole_blocks(shared):
            self._extra_checkpoints.note_fork(visit.fork)
        return self._extra_checkpoints.choose(self._caching, length, shared)

    def _is_learned(self, shared: int, start: int) -> bool:
        is_past_vllms = shared - self._caching.whole_blocks(shared) >= MIN_GAIN
        return is_past_vllms and max(MIN_TOKENS, start + MIN_DEEPER) <= shared <= MAX_TOKENS
