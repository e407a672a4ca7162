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
_USER, _OWN_TEXTS = {"role": "user", "content": MARKER}, ("Be brief (¶)", "7")
# Each shape of request, with every one of the application's own texts.
_CHATS: Sequence[Sequence[Body]] = (
    [{"messages": [_USER]}],
    [{"messages": [{"role": "system", "content": text}, _USER]} for text in _OWN_TEXTS],
    [{"messages": [_USER, {"role": "assistant", "content": MARKER}]}],
)
_SCORES: Sequence[Sequence[Body]] = (
    [{"query": MARKER}],
    [{"instruction": text, "query": MARKER} for text in _OWN_TEXTS],
)


class UserTurns:
    """It tries the server's templates, to see how they open a request and a user's text."""

    def __init__(self, render: Render, decode: Callable[[list[int]], str]) -> None:
        self._decode = decode
        self._openings: list[list[int]] = []
        self._cues: list[str] = []
        plain = shared_start(_leads([{"prompt": MARKER}], render) or [[]])
        for shapes in (_CHATS, _SCORES):
            taken = [leads for shape in shapes if (leads := _leads(shape, render))]
            opening = shared_start([lead for leads in taken for lead in leads] or [[]])
            if len(opening) > len(plain):
                self._openings.append(opening)
                self._cues += map(self._cue, taken)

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

    def _cue(self, leads: list[list[int]]) -> str:
        ending = shared_start([lead[::-1] for lead in leads])[:_CUE_TOKENS][::-1]
        return self._decode(ending).rstrip(" ") if ending else ""


def _leads(bodies: Sequence[Body], render: Render) -> list[list[int]]:
    """Each one's tokens ahead of its input. Nothing if the server takes no such request."""
    with suppress(RefusedError):
        return [shared_start([render(with_input(b, probe)) for probe in PROBES]) for b in bodies]
    return []
