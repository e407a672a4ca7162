"""Reading vLLM's configuration, in any of its processes."""

import re
from typing import Any

from prefixstore.control.channel import Address


def channel_address(vllm_config: Any, rank: int) -> Address:
    return Address.of(server_id(vllm_config), rank)


def server_id(vllm_config: Any) -> str:
    """Random, unless the user chose it, and the same in all of one server's processes."""
    config = vllm_config.kv_transfer_config
    return re.sub(r"(_dp\d+)+$", "", config.engine_id) if config else ""
