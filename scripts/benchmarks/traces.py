"""Traces: JSON Lines of {"conversation", "prompt", "reply", "salt"}, in token ids.

Requests with the same `conversation` are sent one after another, in the file's order. Only
`prompt` is required. In a prompt, a run of one id of 2**30 or more stands for an image.
"""

import sys
from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import groupby
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
import numpy

from prefixstore.common.errors import PrefixStoreError
from prefixstore.protocol.media import Media

FIRST_IMAGE = 2**30
_PLACEHOLDER = 99
_Token = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class Line(msgspec.Struct, omit_defaults=True):
    prompt: Annotated[list[_Token], msgspec.Meta(min_length=1)]
    conversation: int | str | None = None
    reply: list[_Token] | None = None
    salt: str | None = None


class Turn(NamedTuple):
    prompt: "array[int]"
    reply: "array[int]"
    salt: str | None = None


Conversations = Sequence[Sequence[Turn]]


def turn(prompt: Sequence[int], reply: Sequence[int] | None, salt: str | None = None) -> Turn:
    """Every request generates at least one token."""
    return Turn(array("I", prompt), array("I", reply or [0]), salt or None)


def images_in(prompt: Sequence[int]) -> list[Media]:
    if max(prompt, default=0) < FIRST_IMAGE:
        return []
    found, offset = [], 0
    for token, run in groupby(prompt):
        length = len(list(run))
        if token >= FIRST_IMAGE:
            found.append(Media(offset, length, "image", f"{token} in {length} tokens"))
        offset += length
    return found


def with_placeholders(prompt: Sequence[int]) -> list[int]:
    """The tokens that vLLM has, in which all images look alike."""
    return [_PLACEHOLDER if token >= FIRST_IMAGE else token for token in prompt]


def read_trace(path: str, max_tokens: int) -> Conversations:
    """`-` is standard input."""
    conversations: dict[object, list[Turn]] = defaultdict(list)
    with nullcontext(sys.stdin) if path == "-" else Path(path).open(encoding="utf-8-sig") as file:
        for number, text in enumerate(file, 1):
            if text.isspace():
                continue
            try:
                line = msgspec.json.decode(text, type=Line)
            except msgspec.DecodeError as error:
                raise PrefixStoreError(
                    f"Line {number} of {path} is not a request: {error}. See --help for the format."
                ) from None
            request = turn(line.prompt, line.reply, line.salt)
            if len(request.prompt) + len(request.reply) > max_tokens:
                raise PrefixStoreError(
                    f"Line {number} of {path} has over {max_tokens:,} tokens. Leave it out."
                )
            alone = ("line", number)
            conversations[alone if line.conversation is None else line.conversation].append(request)
    if not conversations:
        raise PrefixStoreError(f"{path} has no requests. See --help for the format.")
    return list(conversations.values())


def least_possible(conversations: Conversations) -> int:
    """The prompt tokens that an endless cache would compute, if it kept every prompt and reply."""
    seen: dict[str | None, list[bytes]] = defaultdict(list)
    total = 0
    for prompt, reply, salt in (each for turns in conversations for each in turns):
        texts, text = seen[salt], (prompt + reply[:-1]).tobytes()
        place = bisect_left(texts, text)
        neighbours = texts[max(place - 1, 0) : place + 1]
        shared = max((_shared_tokens(text, each) for each in neighbours), default=0)
        total += max(1, len(prompt) - shared)
        texts.insert(place, text)
    return total


def _shared_tokens(one: bytes, other: bytes) -> int:
    count = min(len(one), len(other)) // 4
    differs = numpy.frombuffer(one, "I", count) != numpy.frombuffer(other, "I", count)
    return int(differs.argmax()) if differs.any() else count
