"""Reading and editing a vLLM command line without importing vLLM."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

_SECRETS = ("--api-key", "--hf-token")
# A credential inside another option: a key of its JSON or dotted form, or a password in a URL.
_INNER_SECRET = re.compile(
    r"""(?:["'.]|^)(?:\w*_)?(?:api_?key|hf_token|password|secret|access_key(?:_id)?|session_token)"""
    r"""(?:["']\s*:|=)|://[^/\s:@]*:[^/\s@]+@""",
    re.IGNORECASE,
)
LISTENER = (
    *("--host", "--port", "--uds", "--api-key", "--root-path", "--api-server-count"),
    *("--ssl-keyfile", "--ssl-certfile", "--ssl-ca-certs", "--enable-ssl-refresh"),
)
_PATH_FLAGS = (
    *("--config", "--chat-template", "--tokenizer", "--lora-modules", "--hf-config-path"),
    *(
        "--download-dir",
        "--ssl-keyfile",
        "--ssl-certfile",
        "--ssl-ca-certs",
        "--tool-parser-plugin",
    ),
)


def _options(arguments: Sequence[str]) -> Iterator[tuple[str, list[str], list[str]]]:
    """Each option's flag as vLLM spells it, its values, and its words as written."""
    starts = [i for i, word in enumerate(arguments) if i == 0 or _is_flag(word)]
    for start, end in zip(starts, [*starts[1:], len(arguments)], strict=False):
        words = list(arguments[start:end])
        flag, equals, inline = words[0].partition("=")
        yield _spelt_out(flag), [inline] * len(equals) + words[1:], words


def _spelt_out(flag: str) -> str:
    """vLLM takes `_` for `-`, and any start of a flag that no other flag shares."""
    flag = flag.replace("_", "-")
    return next((s for s in _SECRETS if len(flag) > 3 and s.startswith(flag.lower())), flag)


def _is_flag(word: str) -> bool:
    return word.startswith("-") and word.lstrip("-")[:1].isalpha()


def values(arguments: Sequence[str], flag: str) -> list[str] | None:
    """The values of the flag's last use, which is the one that counts."""
    found = [given for name, given, _ in _options(arguments) if name == flag]
    return found[-1] if found else None


def value(arguments: Sequence[str], flag: str) -> str | None:
    return next(iter(values(arguments, flag) or ()), None)


def flags(arguments: Sequence[str]) -> list[str]:
    """Flags without the `.key` of vLLM's dotted form."""
    return [flag.partition(".")[0] for flag, _, _ in _options(arguments)]


def without(arguments: Sequence[str], *unwanted: str) -> list[str]:
    return [
        word for flag, _, words in _options(arguments) if flag not in unwanted for word in words
    ]


def without_secrets(arguments: Sequence[str]) -> tuple[str, ...]:
    """Without any option that holds a secret, even in a spelling that vLLM would reject."""
    kept: list[str] = []
    key_comes_next = False
    for flag, given, words in _options(arguments):
        pieces = re.split(r"""[\s='"]+""", " ".join(words))
        named = any(_spelt_out(piece.partition(".")[0].rstrip("+")) in _SECRETS for piece in pieces)
        inner = any(map(_INNER_SECRET.search, (words[0] + "=", *given)))
        if not (named or inner or (key_comes_next and not flag.startswith("--"))):
            kept += words
        key_comes_next = flag == "--api-key" and not given  # a key may start with a hyphen
    return tuple(kept)


def anchored(arguments: Sequence[str], base: Path) -> tuple[str, ...]:
    """The same arguments with paths made absolute, so that they work from any folder."""
    result: list[str] = []
    for flag, given, words in _options(arguments):
        if flag in _PATH_FLAGS:
            parts = (each.rpartition("=") for each in given)
            words = [flag, *(name + equals + located(path, base) for name, equals, path in parts)]
        result += words
    return tuple(result)


def located(name: str, base: Path) -> str:
    """The absolute path if `name` is a local file or folder. Links stay links."""
    path = os.path.abspath(base / os.path.expanduser(name))  # noqa: PTH100, PTH111
    return path if name and os.path.exists(path) else name  # noqa: PTH110  (never raises)
