"""Finding a name in whichever vLLM is installed."""

import importlib
from typing import Any


def offered(module: str, name: str, default: Any = None) -> Any:
    try:
        return getattr(importlib.import_module(module), name, default)
    except ImportError:
        return default
