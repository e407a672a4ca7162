"""Telling the learned texts that are still in use from those that `keep --all` should leave out."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from prefixstore.engine.learning.places import GRID
from prefixstore.protocol.messages import LearnedState

# A text has gone quiet once it has missed out on so many hits, at the rate that it used to have.
_HITS_OVERDUE = 10
# A batch job may send one prompt's requests after another's, so a short quiet proves nothing.
_LONG_QUIET_SECONDS = 24 * 3600
# One text takes another's place if it has this share of the other's runs of a few tokens. Prompts
# for different tasks often share a long preamble, so only a small edit or an addition counts.
_ALIKE_SHARE, _RUN_TOKENS = 0.95, 4


class Text(NamedTuple):
    """What would be stored of some learned prefixes."""

    tokens: list[int]
    adapter: str
    prefixes: list[LearnedState]

    @property
    def hits(self) -> int:
        return sum(each.hits for each in self.prefixes)

    @property
    def seconds_since_hit(self) -> float:
        ages = (each.seconds_since_hit for each in self.prefixes)
        return min((each for each in ages if each is not None), default=math.inf)

    def is_short_of(self, other: "Text") -> bool:
        """Whether it is the same text, cut off at a multiple of 16 tokens."""
        length = len(self.tokens)
        is_within_a_step = length % GRID == 0 and 0 < len(other.tokens) - length < GRID
        is_its_start = other.adapter == self.adapter and other.tokens[:length] == self.tokens
        return is_within_a_step and is_its_start

    def is_mostly_in(self, other: "Text") -> bool:
        own = _runs(self.tokens)
        in_both = own & _runs(other.tokens)
        return other.adapter == self.adapter and len(in_both) >= _ALIKE_SHARE * len(own)


def why_leave_out(text: Text, every_text: Sequence[Text]) -> str:
    """Empty if it is worth keeping."""
    if not text.hits:
        return "it has never hit"
    is_quiet = all(each.hits_overdue >= _HITS_OVERDUE for each in text.prefixes)
    if is_quiet and text.seconds_since_hit > _LONG_QUIET_SECONDS:
        return "it has stopped hitting"
    if is_quiet or text.hits == 1:
        newer = (each for each in every_text if each.seconds_since_hit < text.seconds_since_hit)
        if (successor := next(filter(text.is_mostly_in, newer), None)) is not None:
            fate = "it hit only once" if text.hits == 1 else "it has stopped hitting"
            return f"{fate}, and {successor.prefixes[0].id} has taken its place"
    return ""


def _runs(tokens: Sequence[int]) -> set[tuple[int, ...]]:
    return {tuple(tokens[at : at + _RUN_TOKENS]) for at in range(len(tokens) - _RUN_TOKENS + 1)}
