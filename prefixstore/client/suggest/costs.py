"""The block and state sizes of an engine for a model, found without torch or vLLM."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from prefixstore.common.errors import PrefixStoreError
from prefixstore.common.model_files import model_file
from prefixstore.store.records import Fingerprint, Group

_GPU_BLOCK = 16
_ATTENTION_LAYERS = ("full_attention", "sliding_attention", "attention", "*")


def engine_for(model: str, known: Iterable[Fingerprint]) -> Fingerprint:
    """The first known engine that has this model's shape, or else an estimate for a GPU."""
    try:
        config = json.loads(Path(model_file(model, "config.json")).read_bytes())
        config = config.get("text_config") or config
        return next((each for each in known if _has_shape(each, config)), None) or _estimate(config)
    except Exception as error:  # the hub's client raises from several unrelated families
        raise PrefixStoreError(
            f"Cannot size prompts for {model}: {type(error).__name__}: {str(error)[:200]}. Name "
            "the model with --model, so that its config.json can be read."
        ) from None


def _has_shape(engine: Fingerprint, config: dict[str, Any]) -> bool:
    """A model has many names, such as its name on the hub and its folder."""

    def its(name: str) -> str | None:
        return engine.fields.get(f"config.text_config.{name}", engine.fields.get(f"config.{name}"))

    shape = ("model_type", "hidden_size", "num_hidden_layers", "num_key_value_heads")
    return all(its(name) == json.dumps(config[name]) for name in shape if name in config)


def _estimate(config: dict[str, Any]) -> Fingerprint:
    """vLLM grows the block until one layer's attention page holds one layer's recurrent state."""
    layers, state = config["num_hidden_layers"], _recurrent_bytes(config)
    kinds = config.get("layer_types") or config.get("hybrid_override_pattern")
    heads = config.get("num_attention_heads", 0) * (not config["model_type"].startswith("mamba"))
    attention = sum(kind in _ATTENTION_LAYERS for kind in kinds) if kinds else layers * bool(heads)
    recurrent = (layers - attention) or layers  # Falcon-H1 has both in every layer
    groups, block = [], _GPU_BLOCK
    if attention:
        head = config.get("head_dim") or config["hidden_size"] // heads
        per_token = 4 * head * (config.get("num_key_value_heads") or heads)
        block *= max(1, -(-state // (per_token * _GPU_BLOCK)))
        groups.append(Group("attention", block, block * per_token * attention))
    if state:
        groups.append(Group("recurrent", 0, state * recurrent))
    return Fingerprint({}, tuple(groups), 1, block)


def _recurrent_bytes(config: dict[str, Any]) -> int:
    def first(*names: str) -> int:
        return next((int(config[name]) for name in names if config.get(name)), 0)

    width = 4 if config.get("mamba_ssm_dtype") == "float32" else 2
    if heads := first("linear_num_value_heads"):
        key, value = first("linear_key_head_dim"), first("linear_value_head_dim")
        channels = 2 * key * first("linear_num_key_heads") + heads * value
        return heads * key * value * width + channels * 6
    if size := first("mamba_d_state", "ssm_state_size", "state_size"):
        inner = (
            first("mamba_d_ssm") or (first("mamba_expand", "expand") or 2) * config["hidden_size"]
        )
        return int(inner * size * width + (inner + 2 * size) * 6)
    return int(2 * config["hidden_size"] * max(first("conv_L_cache") - 1, 0))
