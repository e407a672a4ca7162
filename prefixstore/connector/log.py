"""The connector's logger. No request's text is ever logged."""

import logging

from vllm.logger import init_logger

# vLLM configures only the loggers under its own name.
log: logging.Logger = init_logger("vllm.prefixstore")
