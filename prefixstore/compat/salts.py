"""Moving a request into another scope of vLLM's own cache."""

from typing import Any


def set_salt(request: Any, salt: str) -> None:
    """Only for a request that has not been looked up yet."""
    hashes, update = request.block_hashes, request.update_block_hashes  # before any change
    request.cache_salt = salt or None
    hashes.clear()
    update()
