"""The logger of everything that runs inside vLLM. No request's text is ever logged."""

import logging
import traceback

# vLLM configures only the loggers under its own name.
log = logging.getLogger("vllm.prefixstore")


def to_report(error: Exception) -> str:
    """An internal error without its message, which could quote a request."""
    frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    return f"Please report this {type(error).__name__}:\n{frames}"
