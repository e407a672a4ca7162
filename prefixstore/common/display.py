"""Sizes and other people's text, made fit for a terminal or a log."""

import re

from prefixstore.common.errors import UsageError

_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_SIZE = re.compile(r"(\d{1,19}(?:\.\d{1,9})?)\s*(?:([kmgt])(i?))?(b?)", re.ASCII | re.IGNORECASE)


def parse_size(value: object, what: str) -> int:
    """Bytes in `2GiB`, `500MB` or a plain count. As in vLLM's flags, `2G` is binary."""
    match = _SIZE.fullmatch(str(value).strip())
    if match is None:
        raise UsageError(f"{what} is {value!r}, which is not a size. Write it like 2GiB or 500MB.")
    number, unit, binary, suffix = match.groups()
    base = 1000 if suffix and not binary else 1024
    size = int(float(number) * base ** _UNITS[(unit or "").lower()])
    if size > 2**50:
        raise UsageError(f"{what} is {value!r}. Give a size of at most 1024TiB.")
    return size


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def printable(text: str, keep: str = "\n\t") -> str:
    """`text` with control characters escaped, so that it cannot steer a terminal."""
    return "".join(
        c if c.isprintable() or c in keep else c.encode("unicode_escape").decode() for c in text
    )


def visible(text: str) -> str:
    """`text` on one line, with every kind of whitespace shown."""
    return printable(text, keep="").replace(" ", "·")
