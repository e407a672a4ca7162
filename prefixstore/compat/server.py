"""What our middleware reads from vLLM's API server."""

import os
from dataclasses import dataclass
from typing import Any

from prefixstore.common.options import ConnectorOptions
from prefixstore.compat.config import connector_options


@dataclass(frozen=True)
class ServerFacts:
    options: ConnectorOptions | None
    model: str
    api_keys: list[str | None]
    is_first: bool
    """Of this server's API processes."""
    has_local_engines: bool


def read_server(state: Any) -> ServerFacts:
    config = state.vllm_config
    return ServerFacts(
        connector_options(config),
        state.args.model,
        state.args.api_key or [os.environ.get("VLLM_API_KEY")],
        config.parallel_config._api_process_rank <= 0,
        config.parallel_config.data_parallel_size_local > 0,
    )
