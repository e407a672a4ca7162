"""Reading and editing a vLLM command line without importing vLLM."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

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
    *("--ssl-cert-reqs", "--ssl-ciphers"),
)
_ALIASES = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-dpl": "--data-parallel-size-local",
    "-dpm": "--data-parallel-multi-port-external-lb",
    "-ep": "--enable-expert-parallel",
    "-q": "--quantization",
    "-cc": "--compilation-config",
    "-sc": "--speculative-config",
    "-ac": "--attention-config",
    "-asc": "--api-server-count",
    "--device-memory-utilization": "--gpu-memory-utilization",
}
# The flags that are looked up here, and those that take JSON, so that a start of one is known.
_KNOWN = (
    *LISTENER,
    *_ALIASES.values(),
    *("--model", "--revision", "--tokenizer", "--chat-template", "--lora-modules", "--headless"),
    *("--kv-cache-memory-bytes", "--kv-transfer-config", "--kv-offloading-size", "--config"),
    *("--hf-overrides", "--hf-config-path", "--default-chat-template-kwargs", "--pooler-config"),
    *("--override-generation-config", "--structured-outputs-config", "--limit-mm-per-prompt"),
    *("--shutdown-timeout", "--served-model-name", "--middleware", "--block-size"),
    "--kv-offloading-backend",
)
# Names of flags and of JSON keys whose values may be paths, even with no slash in them.
_PATH_NAME = re.compile(
    r"(?:path|dir|file|folder|template|tokenizer|config|model|modules|plugin|certs|uds)s?$"
)
_NEVER_PATH = ("--served-model-name", "--root-path", "--host", *_SECRETS)


class Option(NamedTuple):
    flag: str
    """In its long form, with hyphens."""
    key: str
    """What follows the dot in vLLM's dotted form."""
    values: list[str]
    words: list[str]
    """As written."""


def options(arguments: Sequence[str]) -> Iterator[Option]:
    starts = [i for i, word in enumerate(arguments) if i == 0 or _is_flag(word)]
    for start, end in zip(starts, [*starts[1:], len(arguments)], strict=False):
        words = list(arguments[start:end])
        name, equals, inline = words[0].partition("=")
        flag, _, key = name.rstrip("+").partition(".")
        yield Option(_spelt_out(flag), key, [inline] * len(equals) + words[1:], words)


def _spelt_out(flag: str) -> str:
    """vLLM takes `_` for `-`, and any start of a flag that no other flag shares."""
    flag = flag.replace("_", "-")
    if secret := [s for s in _SECRETS if len(flag) > 3 and s.startswith(flag.lower())]:
        return secret[0]
    longer = {known for known in _KNOWN if len(flag) > 4 and known.startswith(flag)}
    return longer.pop() if len(longer) == 1 else _ALIASES.get(flag, flag)


def _is_flag(word: str) -> bool:
    return word.startswith("-") and word.lstrip("-")[:1].isalpha()


def values(arguments: Sequence[str], flag: str) -> list[str] | None:
    """The values of the flag's last use, which is the one that counts."""
    found = [each.values for each in options(arguments) if (each.flag, each.key) == (flag, "")]
    return found[-1] if found else None


def value(arguments: Sequence[str], flag: str) -> str | None:
    return next(iter(values(arguments, flag) or ()), None)


def flags(arguments: Sequence[str]) -> list[str]:
    return [each.flag for each in options(arguments)]


def without(arguments: Sequence[str], *unwanted: str) -> list[str]:
    return [word for each in options(arguments) if each.flag not in unwanted for word in each.words]


def without_secrets(arguments: Sequence[str]) -> tuple[str, ...]:
    """Without any option that holds a secret, even in a spelling that vLLM would reject."""
    kept: list[str] = []
    key_comes_next = False
    for flag, _, given, words in options(arguments):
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
    for flag, key, given, words in options(arguments):
        changed = given if flag in _NEVER_PATH else [_anchored(key or flag, v, base) for v in given]
        name = words[0].partition("=")[0] if "=" in words[0] else words[0]
        result += words if changed == given else [name, *changed]
    return tuple(result)


def json_object(text: str) -> dict[str, Any]:
    """Empty if the text is anything else."""
    with suppress(ValueError, RecursionError):
        return found if isinstance(found := json.loads(text), dict) else {}
    return {}


def adapters(arguments: Sequence[str]) -> dict[str, str]:
    """The path of each LoRA adapter, by name."""
    found = {}
    for module in values(arguments, "--lora-modules") or ():
        name, _, path = module.partition("=")
        fields = json_object(module) or {"name": name, "path": path}
        found[str(fields.get("name"))] = str(fields.get("path"))
    return found


def _anchored(name: str, value: Any, base: Path) -> Any:
    if isinstance(value, dict):
        return {key: _anchored(key, inner, base) for key, inner in value.items()}
    if not isinstance(value, str) or value in ("", "auto", "vllm") or name == "name":
        return value
    if fields := json_object(value):
        return (
            value if (changed := _anchored(name, fields, base)) == fields else json.dumps(changed)
        )
    label, equals, path = value.partition("=") if name.endswith("modules") else ("", "", value)
    if name.endswith(("dir", "uds")) and "://" not in path:  # it need not exist yet
        return label + equals + os.path.abspath(base / os.path.expanduser(path))  # noqa: PTH100, PTH111
    return label + equals + located(path, base) if "/" in path or _PATH_NAME.search(name) else value


def located(name: str, base: Path) -> str:
    """The absolute path if `name` is a local file or folder. Links stay links."""
    path = os.path.abspath(base / os.path.expanduser(name))  # noqa: PTH100, PTH111
    return path if name and os.path.exists(path) else name  # noqa: PTH110  (never raises)
