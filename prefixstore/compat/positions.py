"""Keeping one client's position delta out of everyone else's answers.

With any connector that may load, vLLM shifts a request's M-RoPE positions by its
`kv_transfer_params.mrope_position_delta`, and still caches its blocks under their usual hashes.
"""

from contextlib import suppress
from typing import Any

from prefixstore.compat.salts import set_salt
from prefixstore.control.tickets import cold_salt

_KEY = "mrope_position_delta"


def contain_position_delta(request: Any) -> None:
    """It is dropped, as with no connector. But another connector's remote prefill needs it, so
    such a request keeps it, under a salt of its own."""
    extra = getattr(getattr(request, "sampling_params", None), "extra_args", None) or {}
    given = extra.get("kv_transfer_params")
    if not isinstance(given, dict) or _KEY not in given:
        return
    delta = given.pop(_KEY)
    with suppress(AttributeError, TypeError):
        if given.get("do_remote_prefill") and abs(delta) <= request.num_prompt_tokens:
            set_salt(request, cold_salt())
            given[_KEY] = delta
