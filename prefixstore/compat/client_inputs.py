"""Keeping shut what vLLM opens to clients once it has a connector.

vLLM takes a connector for one half of disaggregated serving, whose clients are trusted proxies.
Ours needs nothing from a client, so only what another connector needs stays open.
"""

import copy
import json
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from prefixstore.common import arguments
from prefixstore.common.log import log
from prefixstore.common.options import CONNECTOR, LOADING_ROLES

_PARAMS, _DELTA = "kv_transfer_params", "mrope_position_delta"


def other_connectors(vllm_config: Any) -> list[dict[str, Any]]:
    """The settings of those beside ours."""
    listed = vllm_config.kv_transfer_config.kv_connector_extra_config.get("connectors", ())
    return [each for each in listed if each.get("kv_connector") != CONNECTOR]


def without_our_connector(vllm_config: Any) -> Any:
    """A copy for the renderer. If that sees our name, a client's own token ids replace its
    messages."""
    config, transfer = copy.copy(vllm_config), None
    if others := other_connectors(vllm_config):
        transfer = copy.copy(vllm_config.kv_transfer_config)
        extra = transfer.kv_connector_extra_config
        transfer.kv_connector_extra_config = extra | {"connectors": others}
    config.kv_transfer_config = transfer
    return config


def refuse_embeddings(vllm_config: Any, other_roles: Iterable[str | None]) -> None:
    """If our kv_role is kv_both, vLLM has turned on --enable-mm-embeds, and with that any client
    can send tensors that stop the engine. Only the command line shows whether the user asked."""
    media, encoders = vllm_config.model_config.multimodal_config, vllm_config.ec_transfer_config
    is_needed = any(role in LOADING_ROLES for role in other_roles)
    is_needed |= encoders is not None and encoders.is_ec_consumer
    if is_needed or not getattr(media, "allow_missing_mm_embeddings", False):
        return
    media.allow_missing_mm_embeddings = False
    if "--enable-mm-embeds" not in arguments.flags(sys.argv[1:]):
        media.enable_mm_embeds = False
        log.warning(
            "prefixstore: vLLM turns on --enable-mm-embeds for kv_role kv_both, so it has been "
            "turned off again. To use it, set kv_role to kv_producer and give the flag."
        )


def drop_transfer_params(request: Any) -> None:
    """For an engine with no other connector, where stock vLLM would not read them."""
    request.kv_transfer_params = None
    _extra_args(request).pop(_PARAMS, None)


def contain_position_delta(request: Any) -> None:
    """Beside a connector that loads, vLLM shifts a request's M-RoPE positions by this field, and
    still caches its blocks under their usual hashes, for other requests and for our learner.

    Only a remote prefill needs the shift. It then shares blocks only with requests shifted alike.
    """
    given = _extra_args(request).get(_PARAMS)
    if not isinstance(given, dict) or not given.get(_DELTA):
        return
    delta = given.pop(_DELTA)
    with suppress(AttributeError, TypeError):
        if given.get("do_remote_prefill") and abs(delta) <= request.num_prompt_tokens:
            set_salt(request, json.dumps([request.cache_salt, _DELTA, delta]))
            given[_DELTA] = delta


def set_salt(request: Any, salt: str) -> None:
    hashes, update = request.block_hashes, request.update_block_hashes  # before any change
    request.cache_salt = salt
    hashes.clear()
    update()


def _extra_args(request: Any) -> dict[str, Any]:
    return getattr(getattr(request, "sampling_params", None), "extra_args", None) or {}
