"""How far sequences of tokens or characters agree."""

from collections.abc import Sequence
from typing import Any, TypeVar

S = TypeVar("S", str, list[int])


def common_length(a: Sequence[Any], b: Sequence[Any]) -> int:
    differences = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differences, min(len(a), len(b)))


def shared_start(sequences: Sequence[S]) -> S:
    return sequences[0][: common_length(min(sequences), max(sequences))]
