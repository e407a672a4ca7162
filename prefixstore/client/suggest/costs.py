"""What a model's config.json says of its cache, found without torch or vLLM."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from prefixstore.common.errors import PrefixStoreError
from prefixstore.common.model_files import model_file
from prefixstore.store.records import Fingerprint, Group

# The default of vLLM 0.36.
_GPU_BLOCK = 64
_ATTENTION_LAYERS = ("full_attention", "sliding_attention", "attention", "*")


class ModelShape:
    def __init__(self, model: str) -> None:
        try:
            config = json.loads(Path(model_file(model, "config.json")).read_bytes())
            self._config = config = config.get("text_config") or config
            self._attention_layers, self._token_bytes = _attention(config)
            self._state_bytes = _recurrent_bytes(config)
        except Exception as error:  # the hub's client raises from several unrelated families
            raise PrefixStoreError(
                f"Cannot size prompts for {model}: {type(error).__name__}: {str(error)[:200]}. "
                "Name the model with --model, so that its config.json can be read."
            ) from None

    def matches(self, engine: Fingerprint) -> bool:
        """A model has many names, such as its name on the hub and its folder."""

        def its(name: str) -> str | None:
            fields = engine.fields
            return fields.get(f"config.text_config.{name}", fields.get(f"config.{name}"))

        shape = ("model_type", "hidden_size", "num_hidden_layers", "num_key_value_heads")
        return all(its(n) == json.dumps(self._config[n]) for n in shape if n in self._config)

    def rough_block(self) -> int:
        """vLLM grows the block until one layer's attention page holds one recurrent state."""
        if not (self._attention_layers and self._state_bytes):
            return _GPU_BLOCK
        return _GPU_BLOCK * -(-self._state_bytes // (self._token_bytes * _GPU_BLOCK))

    def engine(self, block: int, known: Iterable[Fingerprint]) -> Fingerprint:
        """The first known engine with this shape and block, or else an estimate of its sizes."""
        for each in known:
            if each.block_size == block and self.matches(each):
                return each
        layers, attention = self._config["num_hidden_layers"], self._attention_layers
        groups = []
        if attention:
            groups.append(Group("attention", block, block * self._token_bytes * attention))
        if self._state_bytes:
            recurrent = (layers - attention) or layers  # Falcon-H1 has both in every layer
            groups.append(Group("recurrent", 0, self._state_bytes * recurrent))
        return Fingerprint({}, tuple(groups), 1, block)


def _attention(config: dict[str, Any]) -> tuple[int, int]:
    """How many layers have it, and the bytes that a token takes in each."""
    layers = config["num_hidden_layers"]
    kinds = config.get("layer_types") or config.get("hybrid_override_pattern")
    heads = config.get("num_attention_heads", 0) * (not config["model_type"].startswith("mamba"))
    attention = sum(kind in _ATTENTION_LAYERS for kind in kinds) if kinds else layers * bool(heads)
    if not attention:
        return 0, 0
    head = config.get("head_dim") or config["hidden_size"] // heads
    return attention, 4 * head * (config.get("num_key_value_heads") or heads)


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
