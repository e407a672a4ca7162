"""Finding the version of whichever vLLM is installed, and a name in it."""

import importlib
from typing import Any

import vllm


def vllm_version() -> str:
    return str(vllm.__version__)


def offered(module: str, name: str, default: Any = None) -> Any:
    try:
        return getattr(importlib.import_module(module), name, default)
    except ImportError:
        return default
