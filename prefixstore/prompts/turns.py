"""Telling, from a prefix's tokens alone, how much of it comes before any user's turn."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import suppress

from prefixstore.errors import RefusedError
from prefixstore.prompts.boundary import PROBES, Render, with_input
from prefixstore.prompts.prompt import MARKER
from prefixstore.prompts.routes import Body
from prefixstore.prompts.starts import shared_start

# The tokens ahead of a user's text that are taken to announce it. More could depend on an option.
_CUE_TOKENS = 3
_USER, _OWN_TEXT = {"role": "user", "content": MARKER}, "Be brief (¶)"
_CHATS: Sequence[Body] = (
    {"messages": [_USER]},
    {"messages": [{"role": "system", "content": _OWN_TEXT}, _USER]},
    {"messages": [_USER, {"role": "assistant", "content": MARKER}]},
)
_SCORES: Sequence[Body] = ({"query": MARKER}, {"instruction": _OWN_TEXT, "query": MARKER})


class UserTurns:
    """It tries the server's templates, to see how they open a request and a user's text."""

    def __init__(self, render: Render, decode: Callable[[list[int]], str]) -> None:
        self._decode = decode
        self._openings: list[list[int]] = []
        self._cues: list[str] = []
        plain = _lead({"prompt": MARKER}, render) or []
        for bodies in (_CHATS, _SCORES):
            leads = [lead for body in bodies if (lead := _lead(body, render)) is not None]
            if leads and len(opening := shared_start(leads)) > len(plain):
                self._openings.append(opening)
                ending = shared_start([lead[::-1] for lead in leads])[:_CUE_TOKENS][::-1]
                self._cues.append(decode(ending).rstrip(" ") if ending else "")

    def start_before(self, tokens: list[int]) -> list[int]:
        """Nothing unless a template wrote them, since a plain completion has no turns to go by.

        A cue may also occur in the fixed text. The start is then too short, and never too long.
        """
        if not any(tokens[: len(each)] == each for each in self._openings):
            return []
        text = self._decode(tokens)
        end = min((text.index(cue) + len(cue) for cue in self._cues if cue in text), default=None)
        if end is None:
            return tokens
        lengths = range(1, len(tokens) + 1)
        return tokens[: bisect_right(lengths, end, key=lambda n: len(self._decode(tokens[:n])))]


def _lead(body: Body, render: Render) -> list[int] | None:
    """The tokens ahead of the input, or None if the server takes no such request."""
    with suppress(RefusedError):
        return shared_start([render(with_input(body, probe)) for probe in PROBES])
    return None
