"""Quick looks at a model, before or instead of loading it."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from prefixstore.common import arguments
from prefixstore.common.errors import PrefixStoreError
from prefixstore.common.identity import content_digest, hub_commit, signature, weight_files
from prefixstore.common.model_files import uses_modelscope
from prefixstore.server.launch.commandline import expanded
from prefixstore.store.records import Settings, digest

_CONFIG_FILES = ("config.json", "params.json")


def require_model(model: str, vllm_args: Sequence[str]) -> None:
    """Refuse a misspelt model now, rather than with vLLM's traceback half a minute later."""
    if not model:
        raise PrefixStoreError(
            "This store remembers no model yet. Name one, such as Qwen/Qwen3.5-0.8B or a folder: "
            "`--model MODEL`, or `prefixstore serve MODEL`."
        )
    vllm_args = expanded(vllm_args)
    if os.path.exists(model):  # noqa: PTH110  (never raises)
        path, elsewhere = Path(model), arguments.value(vllm_args, "--hf-config-path")
        if path.is_dir() and not elsewhere and not any((path / f).exists() for f in _CONFIG_FILES):
            raise PrefixStoreError(f"{model} has no config.json. Name the model's own folder.")
        return
    revision = arguments.value(vllm_args, "--revision")
    if "://" in model or uses_modelscope() or hub_commit(model, revision):
        return
    from huggingface_hub import model_info

    try:
        model_info(
            model, revision=revision, token=arguments.value(vllm_args, "--hf-token"), timeout=30
        )
    except Exception as error:  # the hub's client raises from several unrelated families
        raise PrefixStoreError(
            f"The model {model!r} is not a folder here, and Hugging Face did not provide it "
            f"({type(error).__name__}). Check the name; a gated or private model needs HF_TOKEN."
        ) from None


def inputs_digest(settings: Settings, vllm_version: str) -> str:
    """Changes when anything visible without loading the model does. An unchanged digest lets
    `register` skip the load; if it were ever wrong, the engine's fingerprint would still miss."""
    vllm_args = expanded(settings.vllm_args)
    is_on_modelscope = uses_modelscope() and not settings.model.startswith("/")
    if "://" in settings.model or is_on_modelscope:  # neither shows here whether it has changed
        return ""
    inner = (each for word in vllm_args for each in arguments.json_object(word).values())
    words = (settings.model, *(str(w).rpartition("=")[2] for w in (*vllm_args, *inner)))
    paths = [Path(word) for word in words if word.startswith("/") and os.path.exists(word)]  # noqa: PTH110
    try:
        files = [
            f for p in paths for f in (sorted(p.iterdir()) if p.is_dir() else [p]) if f.is_file()
        ]
        seen = signature(files)
    except OSError:
        return ""
    revision = arguments.value(vllm_args, "--revision")
    commit = None if settings.model.startswith("/") else hub_commit(settings.model, revision)
    kept = tuple(map(str, arguments.without_secrets(vllm_args)))
    return digest(ascii((settings.model, kept, vllm_version, commit, seen)).encode())


def adapter_digests(vllm_args: Sequence[str], wanted: str) -> dict[str, str]:
    """Every adapter that an engine would have. Only `wanted` has its files hashed."""
    paths = arguments.adapters(expanded(vllm_args))
    found = dict.fromkeys(paths, "")
    with suppress(OSError, KeyError):
        found[wanted] = content_digest(weight_files(Path(paths[wanted])))
    return found
