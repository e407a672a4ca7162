"""The other connectors that a vLLM command line asks for."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from prefixstore.common import arguments
from prefixstore.common.errors import UsageError

_CONFIG, _SIZE, _BACKEND = FLAGS = (
    "--kv-transfer-config",
    "--kv-offloading-size",
    "--kv-offloading-backend",
)


def other_connectors(vllm_args: Sequence[str]) -> dict[str, Any] | None:
    """As the --kv-transfer-config that vLLM would make of these arguments."""
    config = _transfer_config(vllm_args)
    if _SIZE not in arguments.flags(vllm_args):
        return config
    if config and config.get("kv_connector") not in (None, "OffloadingConnector"):
        raise UsageError(
            f"{_SIZE} would replace the connector that {_CONFIG} names. Leave out one of them, or "
            "list both connectors in a MultiConnector."
        )
    size = arguments.value(vllm_args, _SIZE) or ""
    config = (config or {}) | {"kv_role": "kv_both"}
    backend = arguments.value(vllm_args, _BACKEND) or "native"
    if backend == "lmcache":
        return config | {"kv_connector": "LMCacheMPConnector"}
    if backend != "native":
        raise UsageError(f"{_BACKEND} is {backend!r}. Give native or lmcache.")
    try:
        extra = {"cpu_bytes_to_use": int(float(size) * 2**30)}
    except (ValueError, OverflowError):
        raise UsageError(f"{_SIZE} is {size!r}. Give a number of GiB.") from None
    is_simple = os.environ.get("VLLM_USE_SIMPLE_KV_OFFLOAD", "0").strip() not in ("", "0")
    return config | {
        "kv_connector": "SimpleCPUOffloadConnector" if is_simple else "OffloadingConnector",
        "kv_connector_extra_config": config.get("kv_connector_extra_config", {}) | extra,
    }


def _transfer_config(vllm_args: Sequence[str]) -> dict[str, Any] | None:
    """As in vLLM, keys in the dotted form replace a whole value."""
    dotted: dict[str, Any] = {}
    for option in arguments.options(vllm_args):
        if option.flag == _CONFIG and option.key and option.values:
            *outer, last = option.key.split(".")
            inner = dotted
            for key in outer:
                if not isinstance(inner := inner.setdefault(key, {}), dict):
                    raise UsageError(f"{_CONFIG} has both a value and keys for {key}. Give one.")
            inner[last] = _dotted_value(option)
    if dotted or _CONFIG not in arguments.flags(vllm_args):
        return dotted or None
    return arguments.json_object(arguments.value(vllm_args, _CONFIG) or "")


def _dotted_value(option: arguments.Option) -> Any:
    text = option.values[0]
    if option.words[0].partition("=")[0].endswith("+"):
        return text.split(",")
    with suppress(ValueError):
        return json.loads(text)
    return text
