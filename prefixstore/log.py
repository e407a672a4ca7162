"""The logger of everything that runs inside vLLM. No request's text is ever logged."""

import logging

# vLLM configures only the loggers under its own name.
log = logging.getLogger("vllm.prefixstore")
