"""The one place where users' files become text and JSON."""

import gzip
import io
import json
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from prefixstore.common.display import format_size
from prefixstore.common.errors import PrefixStoreError

STDIN = "-"
MAX_FILE_BYTES = 16 * 2**20
MAX_NESTING = 64


def label(path: str) -> str:
    return "standard input" if path == STDIN else path


def read_text(path: str) -> str:
    """The whole file, with its line endings as saved."""
    with opened(path) as stream:
        text = stream.read(MAX_FILE_BYTES + 1)
    if len(text.encode()) > MAX_FILE_BYTES:
        raise PrefixStoreError(
            f"{label(path)} is larger than the limit of {format_size(MAX_FILE_BYTES)}. "
            "Check that it is the file you meant."
        )
    if not text.strip():
        raise PrefixStoreError(f"{label(path)} is empty. Check that it was saved.")
    return _not_binary(text, path)


def read_lines(path: str) -> Iterator[str]:
    """Each line with its ending, streamed."""
    with opened(path) as stream:
        yield from lines_of(stream, path)


def lines_of(stream: TextIO, path: str, start: str = "") -> Iterator[str]:
    """`start` has been read from the stream already."""
    for source in (io.StringIO(start + stream.readline(MAX_FILE_BYTES + 1), newline=""), stream):
        while line := source.readline(MAX_FILE_BYTES + 1):
            if len(line) > MAX_FILE_BYTES:
                raise too_long(path)
            yield _not_binary(line, path)


def too_long(path: str) -> PrefixStoreError:
    return PrefixStoreError(
        f"{label(path)} has a line or item longer than the limit of {format_size(MAX_FILE_BYTES)}. "
        "Put one request on each line."
    )


def parse_json(text: str, where: str) -> Any:
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise PrefixStoreError(
            f"{where} is not valid JSON: {error.msg} (line {error.lineno}, column {error.colno}). "
            "Correct it there."
        ) from None
    except ValueError:
        raise PrefixStoreError(f"{where} holds a number too long to read. Shorten it.") from None
    except RecursionError:
        raise _too_deep(where) from None
    return check_nesting(value, where) if text.count("[") + text.count("{") > MAX_NESTING else value


def check_nesting(value: Any, where: str) -> Any:
    if _depth(value) > MAX_NESTING:
        raise _too_deep(where)
    return value


def _too_deep(where: str) -> PrefixStoreError:
    return PrefixStoreError(f"{where} nests deeper than the limit of {MAX_NESTING}. Flatten it.")


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [c for item in level for c in (item.values() if isinstance(item, dict) else item)]
    return depth


def _not_binary(text: str, path: str) -> str:
    if "\0" in text:
        raise PrefixStoreError(
            f"{label(path)} holds zero bytes, so it is binary. Save it as UTF-8 text."
        )
    return text


@contextmanager
def opened(path: str) -> Iterator[TextIO]:
    if "\0" in path:
        raise PrefixStoreError(f"{path!r} holds a zero byte, as no file's name can. Correct it.")
    try:
        source = sys.stdin.fileno() if path == STDIN else path
        with open(source, "rb", closefd=path != STDIN) as file:
            raw: Any = gzip.GzipFile(fileobj=file) if path.lower().endswith(".gz") else file
            # By a byte-order mark, or by where the zero bytes of UTF-16 or UTF-32 fall.
            yield io.TextIOWrapper(raw, encoding=json.detect_encoding(raw.peek(4)), newline="")
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise PrefixStoreError(f"{path} is not whole gzip: {error}. Copy it again.") from None
    except FileNotFoundError:
        raise PrefixStoreError(f"{path} does not exist. Check the path.") from None
    except OSError as error:
        raise PrefixStoreError(
            f"Cannot read {label(path)}: {error.strerror}. Give a readable file."
        ) from None
    except UnicodeError:
        raise PrefixStoreError(
            f"{label(path)} is not UTF-8 text: it is binary, or in an encoding that cannot be "
            "told for certain, such as Windows-1252. Save it as UTF-8, or if it is gzip, "
            "end its name with .gz."
        ) from None
