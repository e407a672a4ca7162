"""What our middleware reads from vLLM's API server."""

import os
from dataclasses import dataclass
from typing import Any

from prefixstore.compat.config import connector_options
from prefixstore.options import CONNECTOR, ConnectorOptions


@dataclass(frozen=True)
class ServerFacts:
    options: ConnectorOptions | None
    model: str
    api_keys: list[str | None]
    is_first: bool
    """Of this server's API processes."""


def read_server(state: Any) -> ServerFacts:
    config = state.vllm_config
    return ServerFacts(
        connector_options(config),
        state.args.model,
        state.args.api_key or [os.environ.get("VLLM_API_KEY")],
        config.parallel_config._api_process_rank <= 0,
    )


def refuse_unasked_embeddings(state: Any) -> None:
    """For a connector that may load, vLLM turns on --enable-mm-embeds, which lets any client send
    tensors that stop the engine. Ours has no use for them."""
    config = state.vllm_config
    media, transfer = config.model_config.multimodal_config, config.kv_transfer_config
    is_alone = transfer and transfer.kv_connector == CONNECTOR and not config.ec_transfer_config
    if is_alone and getattr(media, "allow_missing_mm_embeddings", False):
        media.allow_missing_mm_embeddings = False
        media.enable_mm_embeds = state.args.enable_mm_embeds
