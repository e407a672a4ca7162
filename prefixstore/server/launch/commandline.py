"""Putting a vLLM command line together from remembered words, given ones and --config files."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from prefixstore.common import arguments
from prefixstore.common.errors import PrefixStoreError, UsageError
from prefixstore.prompts.formats import parse_yaml
from prefixstore.prompts.text import read_text


class _FromFile(str):
    """A flag that a --config file stands for."""

    key: str
    value: Any


def expanded(words: Sequence[str]) -> list[str]:
    """With the flags of any --config file in its place. As in vLLM, other words beat them."""
    if (given := arguments.values(words, "--config")) is None:
        return list(words)
    if len(given) != 1 or arguments.flags(words).count("--config") > 1:
        raise UsageError("--config takes one file, once. Put the model before it.")
    flags: list[str] = []
    for key, value in _read(given[0]).items():
        flag = _FromFile(f"--no-{key}" if value is False else f"--{key}")
        flag.key, flag.value = str(key), value
        if isinstance(value, bool):
            flags.append(flag)
        elif value not in (None, []):
            items = value if isinstance(value, list) else [value]
            flags += [
                flag,
                *(json.dumps(i) if isinstance(i, dict) else str(i) for i in items),
            ]
    # vLLM would look only in the current folder, but the file may have been given elsewhere.
    for base in (Path.cwd(), *Path(given[0]).absolute().parents[:2]):
        flags = list(arguments.anchored(flags, base))
    return merged(flags, arguments.without(words, "--config"))


def model_in(words: Sequence[str]) -> str | None:
    return arguments.value(expanded(words), "--model")


def merged(under: Sequence[str], over: Sequence[str]) -> list[str]:
    """`over` wins. One key of an option, in the dotted form, leaves its other keys as they were."""
    winning = [(_positive(o.flag), o.key) for o in arguments.options(over)]
    words: list[str] = []
    for option in arguments.options(under):
        keys = [key for flag, key in winning if flag == _positive(option.flag)]
        if not keys:
            words += option.words
        elif all(keys):
            for key, value in _dotted(option):
                if not any(f"{key}.".startswith(f"{k}.") or k.startswith(f"{key}.") for k in keys):
                    words.append(f"{option.flag}.{key}={value}")
    for option in arguments.options(over):
        # vLLM gathers dotted keys by the flag's spelling, and the last spelling would win.
        spelt = f"{option.flag}.{option.key}{'+' * option.words[0].partition('=')[0].endswith('+')}"
        words += [f"{spelt}={option.values[0]}"] if option.key and option.values else option.words
    return words


def launchable(model: str, words: Sequence[str], folder: Path) -> list[str]:
    """What follows `vllm serve`. A file's secrets stay out of the process list, and only vLLM
    knows which of its `false` keys have a flag, so both go back into a file in `folder`."""
    line, config = [model], {}
    for option in arguments.options(arguments.without(expanded(words), "--model")):
        flag = option.words[0]
        has_secret = not arguments.without_secrets(option.words)
        if isinstance(flag, _FromFile) and (flag.value is False or has_secret):
            config[flag.key] = flag.value
        elif flag == "--kv-transfer-config" and has_secret:  # which we have put together anew
            config["kv-transfer-config"] = option.values[0]
        else:
            line += option.words
    if config:
        (file := folder / "vllm.yaml").write_text(json.dumps(config))
        line += ["--config", str(file)]
    return line


def _read(path: str) -> dict[Any, Any]:
    if not os.path.isfile(path):  # noqa: PTH113  (never raises)
        raise PrefixStoreError(f"The --config file {path!r} is not there. Check the path.")
    try:
        if not isinstance(config := parse_yaml(read_text(path)), dict):
            raise ValueError("it is not a mapping")
    except ValueError as error:
        raise PrefixStoreError(
            f"{path} is not a --config file: {error}. Write lines like `max-model-len: 4096`."
        ) from None
    return config


def _positive(flag: str) -> str:
    return flag.replace("--no-", "--", 1)


def _dotted(option: arguments.Option) -> Iterator[tuple[str, str]]:
    def leaves(path: str, value: Any) -> Iterator[tuple[str, str]]:
        if isinstance(value, dict) and value and all(key.isidentifier() for key in value):
            for key, inner in value.items():
                yield from leaves(f"{path}.{key}".lstrip("."), inner)
        elif path:
            yield path, json.dumps(value)

    for value in option.values[:1]:
        if option.words[0].partition("=")[0].endswith("+"):
            yield option.key, json.dumps(value.split(","))
        elif option.key:
            yield option.key, value
        else:
            yield from leaves("", arguments.json_object(value))
