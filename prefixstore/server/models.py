"""Quick looks at a model, before or instead of loading it."""

import os
from collections.abc import Sequence
from pathlib import Path

from prefixstore import arguments
from prefixstore.errors import PrefixStoreError
from prefixstore.identity import hub_commit, signature
from prefixstore.store.records import Settings, digest

_CONFIG_FILES = ("config.json", "params.json")


def require_model(model: str, vllm_args: Sequence[str]) -> None:
    """Refuse a misspelt model now, rather than with vLLM's traceback half a minute later."""
    if not model:
        raise PrefixStoreError(
            "This store remembers no model yet. Name one, such as Qwen/Qwen3.5-0.8B or a folder: "
            "`--model MODEL`, or `prefixstore serve MODEL`."
        )
    if os.path.exists(model):  # noqa: PTH110  (never raises)
        path, elsewhere = Path(model), arguments.value(vllm_args, "--hf-config-path")
        if path.is_dir() and not elsewhere and not any((path / f).exists() for f in _CONFIG_FILES):
            raise PrefixStoreError(f"{model} has no config.json. Name the model's own folder.")
        return
    revision = arguments.value(vllm_args, "--revision")
    if hub_commit(model, revision) or os.environ.get("VLLM_USE_MODELSCOPE"):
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
    words = (settings.model, *(word.rpartition("=")[2] for word in settings.vllm_args))
    paths = [Path(word) for word in words if word.startswith("/") and os.path.exists(word)]  # noqa: PTH110
    try:
        files = [
            f for p in paths for f in (sorted(p.iterdir()) if p.is_dir() else [p]) if f.is_file()
        ]
        seen = signature(files)
    except OSError:
        return ""
    revision = arguments.value(settings.vllm_args, "--revision")
    commit = None if settings.model.startswith("/") else hub_commit(settings.model, revision)
    return digest(ascii((settings.model, settings.vllm_args, vllm_version, commit, seen)).encode())
