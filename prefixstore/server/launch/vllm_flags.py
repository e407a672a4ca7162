"""The arguments that give any `vllm serve` what `prefixstore serve` has."""

import json
import os
import shlex
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from typing import Any, Literal

from prefixstore.common import arguments
from prefixstore.common.errors import UsageError
from prefixstore.common.options import CONNECTOR, LOADING_ROLES, ROLE, ConnectorOptions
from prefixstore.common.versions import installed_vllm, is_tested

BUILD_BEFORE_SERVING = ("--middleware", "prefixstore.server.middleware.BuildBeforeServing")
RENDER_ROUTE = ("--middleware", "prefixstore.server.middleware.RenderRoute")
_WORKER = ("--worker-cls", "prefixstore.compat.worker.Worker")
RUST_VARIABLE = "VLLM_USE_RUST_FRONTEND"


def rust_setting() -> Literal["on", "off", "auto"]:
    """Whether a vLLM started from here has its Rust front end, which refuses any middleware."""
    setting = os.environ.get(RUST_VARIABLE, "").strip().lower()
    if setting == "auto":
        return "auto"
    return "off" if setting in ("", "0") else "on"


def worker_arguments(vllm_args: Sequence[str]) -> Sequence[str]:
    """Those that take the device tier out of vLLM's cache, where they are sure to do no harm."""
    executor = arguments.value(vllm_args, "--distributed-executor-backend")
    has_own_worker = _WORKER[0] in arguments.flags(vllm_args)
    # With no vLLM here, the arguments are for another machine, where the class checks for itself.
    is_untested = find_spec("vllm") is not None and not is_tested(installed_vllm())
    if executor not in (None, "uni", "mp", "ray") or has_own_worker or is_untested:
        return ()
    return _WORKER


def transfer_config(
    options: ConnectorOptions, beside: dict[str, Any] | None = None
) -> dict[str, Any]:
    """`beside` is the --kv-transfer-config of one or more other connectors."""
    ours = options.kv_transfer_config()
    if beside is None:
        return ours
    if not isinstance(beside.get("kv_connector"), str):
        raise UsageError(
            'That is no --kv-transfer-config value. Give JSON with a "kv_connector" in it.'
        )
    if beside["kv_connector"] == "MultiConnector":
        outer, extra = beside, beside.get("kv_connector_extra_config")
        others = extra.get("connectors") if isinstance(extra, dict) else None
        if not isinstance(others, list) or not all(isinstance(each, dict) for each in others):
            raise UsageError('That MultiConnector lists no "connectors". Give its whole value.')
    else:
        # These belong to the engine, and MultiConnector would give a child two of them.
        others, extra = [{k: v for k, v in beside.items() if k != "engine_id"}], {}
        outer = {k: beside[k] for k in ("engine_id", "kv_load_failure_policy") if k in beside}
    if not (others := [each for each in others if each.get("kv_connector") != CONNECTOR]):
        return ours
    loads = any(each.get("kv_role") in LOADING_ROLES for each in others)
    return {
        "kv_role": "kv_both" if loads else ROLE,  # vLLM before 0.35 goes by this one alone
        "kv_connector_module_path": ours["kv_connector_module_path"],  # unless they have their own
        **outer,
        "kv_connector": "MultiConnector",
        "kv_connector_extra_config": {**(extra or {}), "connectors": [ours, *others]},
    }


def launch_arguments(config: dict[str, Any]) -> list[str]:
    """In the dotted form if that needs no quotes, so that a shell's `$(...)` can pass them on."""
    dotted = [f"--kv-transfer-config.{key}={value}" for key, value in _leaves(config)]
    plain = all(shlex.quote(word) == word for word in dotted)
    words = dotted if plain else ["--kv-transfer-config", json.dumps(config)]
    # Under auto, a middleware makes vLLM choose its Python front end.
    middleware = () if rust_setting() == "on" else BUILD_BEFORE_SERVING
    return [*words, *middleware, *worker_arguments(()), "--enable-prompt-tokens-details"]


def _leaves(config: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from ((f"{key}.{inner}", each) for inner, each in _leaves(value))
        else:
            yield key, value if isinstance(value, str) else json.dumps(value)
