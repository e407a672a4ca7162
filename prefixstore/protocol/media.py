"""The images, videos and audio clips of a prompt. Their placeholder tokens do not say which."""

from collections.abc import Sequence
from typing import NamedTuple


class Media(NamedTuple):
    """One item, which takes `length` of the prompt's tokens from `offset` on."""

    offset: int
    length: int
    kind: str = ""
    """vLLM's modality."""
    identifier: str = ""
    """vLLM's own, whole. If it is empty, no state may hold the item."""

    @property
    def end(self) -> int:
        return self.offset + self.length


def media_before(media: Sequence[Media], token: int) -> tuple[Media, ...]:
    """Those that a prefix of so many tokens holds, whole or in part."""
    return tuple(each for each in media if each.offset < token) if media else ()


def is_inside(media: Sequence[Media], token: int) -> bool:
    """Whether a prefix of so many tokens holds only a part of some item."""
    return any(each.offset < token < each.end for each in media)
