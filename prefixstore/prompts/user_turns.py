"""Telling, from a prefix's tokens alone, how much of it comes before any user's turn.

A token counts only if a request with no user's words in it is seen to start with that token too.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from prefixstore.common.errors import RefusedError
from prefixstore.prompts.boundary import PROBES, Render, with_input
from prefixstore.prompts.prompt import MARKER
from prefixstore.prompts.routes import Body
from prefixstore.prompts.starts import common_length, shared_start

_OWN, _PRIVATE = "qzxj", "jxzq"
# More of what a template writes beside a text could depend on an option.
_ENDING_CHARACTERS = 10
_TOOLS = {
    "tools": [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
}
_USER, _REPLY = ({"role": role, "content": MARKER} for role in ("user", "assistant"))
_TURNS = ([_USER], [_USER, _REPLY], [_REPLY, _USER], [_REPLY], [_USER | {"name": _PRIVATE}])
Requests = Callable[[str], list[Body]]
"""Requests of one route that have this text of the application's, or none. The usual is first."""


def _chats(own: str) -> list[Body]:
    system = [{"role": "system", "content": own}] if own else []
    return [{"messages": [*system, *turns]} for turns in _TURNS]


def _scores(own: str) -> list[Body]:
    return [{"query": MARKER} | ({"instruction": own} if own else {})]


class _Frame(NamedTuple):
    """What a template writes around the application's own text."""

    requests: Requests
    opening: str
    endings: list[str]
    """What closes the application's text, and what comes just before each kind of turn."""

    def own_text(self, text: str) -> str:
        """Up to the first ending. One that occurs inside the text makes the result too short."""
        if not text.startswith(self.opening):
            return ""
        rest = text.removeprefix(self.opening)
        return min(
            (rest[: rest.index(each)] for each in self.endings if each in rest),
            key=len,
            default=rest,
        )


class UserTurns:
    def __init__(self, render: Render, decode: Callable[[list[int]], str]) -> None:
        self._render, self._decode = render, decode
        self._template_starts = [*map(self._before_input, [*_chats(""), *_scores("")])]
        chats = [*_chats(""), *_chats(_OWN)]
        with_tools = [body | _TOOLS for body in chats]
        private = self._texts([*chats, *with_tools, *_scores(""), *_scores(_OWN)])
        cues = [_cue(text) for text in private if _PRIVATE in text]
        private += self._texts([{"prompt": MARKER}])
        # A frame is of no use if a user's words can stand where it has the application's.
        self._frames = [
            frame
            for requests in (_chats, _scores)
            if (frame := self._frame(requests, cues))
            and not any(_PRIVATE in frame.own_text(text) for text in private)
        ]

    def start_before(self, tokens: list[int]) -> list[int]:
        """Nothing of a plain completion, which has no turns to go by."""
        text, starts = self._decode(tokens), list(self._template_starts)
        for frame in self._frames:
            if own := frame.own_text(text):
                starts.append(self._before_input(frame.requests(own)[0]))
        return tokens[: max(common_length(tokens, each) for each in starts)]

    def _frame(self, requests: Requests, cues: list[str]) -> _Frame | None:
        splits = [text.partition(_OWN) for text in self._texts(requests(_OWN)) if _OWN in text]
        if not splits:
            return None
        closing = shared_start([after for _, _, after in splits]).partition(_PRIVATE)[0]
        closing = closing[:_ENDING_CHARACTERS].rstrip(" ")
        return _Frame(requests, splits[0][0], [each for each in (closing, *cues) if each])

    def _texts(self, bodies: list[Body]) -> list[str]:
        """Of those that the server takes."""
        texts = []
        for body in bodies:
            with suppress(RefusedError):
                texts.append(self._decode(self._render(with_input(body, _PRIVATE))))
        return texts

    def _before_input(self, body: Body) -> list[int]:
        with suppress(RefusedError):
            return shared_start([self._render(with_input(body, probe)) for probe in PROBES])
        return []


def _cue(text: str) -> str:
    """What the template writes just before the first of a user's words."""
    before = text.partition(_PRIVATE)[0].rpartition(_OWN)[2]
    return before[-_ENDING_CHARACTERS:].rstrip(" ")
