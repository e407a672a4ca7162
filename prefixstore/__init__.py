"""Precomputed prompt states for vLLM, at any token boundary.

The names here and `prefixstore.connector.PrefixStoreConnector` are public. All else is internal.
"""

import importlib
from typing import TYPE_CHECKING

from prefixstore.common.errors import PrefixStoreError

if TYPE_CHECKING:
    from prefixstore.api import (
        Explanation,
        Kept,
        LearnedInfo,
        PrefixStore,
        PromptInfo,
        Registered,
        Savings,
    )

__version__ = "0.2.0"
__all__ = [
    "Explanation",
    "Kept",
    "LearnedInfo",
    "PrefixStore",
    "PrefixStoreError",
    "PromptInfo",
    "Registered",
    "Savings",
]


def __getattr__(name: str) -> object:
    """Loads the API on first use, so that quick commands stay quick."""
    if name in __all__:
        return getattr(importlib.import_module("prefixstore.api"), name)
    raise AttributeError(f"module 'prefixstore' has no attribute {name!r}")
