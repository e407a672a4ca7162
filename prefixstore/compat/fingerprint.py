"""Everything that decides a state's bytes, and nothing else.

Paths, memory sizes, batch limits and prefix caching are left out: they force no rebuild.
"""

import json
import platform
from collections.abc import Iterator, Mapping, Sequence
from math import lcm, prod
from typing import Any

import torch
import vllm
from vllm import envs

from prefixstore.common.errors import UnsupportedError
from prefixstore.common.identity import objects_identity, weights_identities
from prefixstore.compat import engine as compat
from prefixstore.compat.engine import DRAFT_METHODS, CacheGroup
from prefixstore.store.records import Fingerprint, Group, digest
from prefixstore.worker.layout import CacheLayout, Layer, memory_order

_IRRELEVANT_CONFIG = {"_name_or_path", "name_or_path", "transformers_version", "_commit_hash"}


def cache_layers(group: CacheGroup, kv_caches: Mapping[str, Any]) -> list[Layer]:
    layers: list[Layer] = []
    for name, spec in group.specs.items():
        view = kv_caches.get(name)
        if not isinstance(view, torch.Tensor):
            raise _unknown_layout(name)
        if any(layer.view.data_ptr() == view.data_ptr() for layer in layers):
            continue  # shares an earlier layer's cache
        split, rest = divmod(spec.real_page_size_bytes, prod(view.shape[1:]) * view.element_size())
        if rest or not split:
            raise _unknown_layout(name)
        layers.append(Layer(view, split))
    return layers


def _unknown_layout(layer: str) -> UnsupportedError:
    return UnsupportedError(
        f"prefixstore does not understand the cache layout of {layer}. Try another "
        "--attention-backend or --kv-cache-dtype, or serve without it."
    )


def make_fingerprint(
    config: Any, groups: Sequence[CacheGroup], layers: Sequence[list[Layer]], layout: CacheLayout
) -> Fingerprint:
    model, cache, parallel = config.model_config, config.cache_config, config.parallel_config
    started = compat.started_ns(config)
    weights, *aliases = _weights(model, config.load_config, started)
    fields = {
        "weights": weights,
        "vllm": vllm.__version__,
        "dtype": model.dtype,
        "quantization": _json([model.quantization, model.quantization_config]),
        "kv_cache_dtype": _json([cache.cache_dtype, cache.kv_cache_dtype_skip_layers]),
        "tensor_parallel_size": parallel.tensor_parallel_size,
        "expert_parallel": parallel.enable_expert_parallel,
        "device": _device(layout.device),
        "attention_backend": _backends(config, groups),
        "model_impl": _json([model.model_impl, model.model_class_overrides, model.architecture]),
        "code_revision": model.code_revision,
        "sliding_window": cache.sliding_window,
        "long_rope": _uses_long_rope(model),
        "batch_invariant": envs.VLLM_BATCH_INVARIANT,
        "conv_state_layout": envs.VLLM_SSM_CONV_STATE_LAYOUT,
        "block_size": [group.block_size for group in groups if group.kind != "recurrent"],
        "cache_layout": digest(_json([*map(_pages, groups, layers)]).encode())[:32],
        "draft_model": _draft(config, started),
    }
    if config.lora_config is not None and config.lora_config.lora_dtype != model.dtype:
        fields["lora_dtype"] = config.lora_config.lora_dtype
    if (alignment := compat.chunk_alignment(groups)) > 1:
        fields["chunk_alignment"] = alignment
    fields.update(_flatten("config", model.hf_config.to_dict()))
    return Fingerprint(
        {name: str(value) for name, value in fields.items()},
        tuple(
            Group(
                group.kind, 0 if group.kind == "recurrent" else group.block_size, size, group.window
            )
            for group, size in zip(groups, layout.page_bytes, strict=True)
        ),
        parallel.tensor_parallel_size,
        _stock_block_size(groups, cache.enable_prefix_caching),
        tuple(aliases),
    )


def _stock_block_size(groups: Sequence[CacheGroup], caching: bool) -> int:
    groups = [group for group in groups if not group.is_ring]
    sizes = [group.block_size for group in groups if caching or group.kind != "recurrent"]
    return lcm(*sizes) if sizes else 0


def _json(value: object) -> str:
    return json.dumps(value, sort_keys=True, default=str)


def _flatten(prefix: str, config: Mapping[Any, Any]) -> Iterator[tuple[str, str]]:
    """One field for each setting, so that a log can name the one that differs."""
    for name, value in config.items():
        if isinstance(value, dict) and str(name).endswith("_config"):
            yield from _flatten(f"{prefix}.{name}", value)
        elif name not in _IRRELEVANT_CONFIG:
            text = _json(value)
            yield f"{prefix}.{name}", text if len(text) < 200 else digest(text.encode())


def _device(device: torch.device) -> str:
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        return f"{'rocm' if torch.version.hip else 'cuda'} {properties.major}.{properties.minor}"
    extras = (torch.cpu._is_avx512_bf16_supported(), torch.cpu._is_amx_tile_supported())
    names = [name for name, present in zip(("bf16", "amx"), extras, strict=True) if present]
    return " ".join([platform.machine(), torch.backends.cpu.get_cpu_capability(), *names])


def _backends(config: Any, groups: Sequence[CacheGroup]) -> list[str]:
    modules = config.compilation_config.static_forward_context
    return sorted({modules[name].get_attn_backend().__name__ for g in groups for name in g.specs})


def _pages(group: CacheGroup, layers: list[Layer]) -> object:
    contents = ("shapes", "dtypes", "state_alignment", "dtype", "head_size", "head_size_v")
    specs = [(name, [getattr(s, c, None) for c in contents]) for name, s in group.specs.items()]
    return specs, [memory_order(layer) for layer in layers]


def _uses_long_rope(model: Any) -> bool:
    """LongRoPE changes every position's encoding once max_model_len passes the trained length."""
    text = model.hf_text_config
    rope = getattr(text, "rope_parameters", None) or {}
    if "longrope" not in _json(rope):
        return False
    key = "original_max_position_embeddings"
    return bool(model.max_model_len > (rope.get(key) or getattr(text, key, 0)))


def _draft(config: Any, started: int) -> str:
    speculative = config.speculative_config
    if speculative is None or speculative.method not in DRAFT_METHODS:
        return "none"
    draft = speculative.draft_model_config
    found = f"{speculative.method} {_weights(draft, config.load_config, started)[0]}"
    if speculative.method == "mtp":
        return found
    fields = dict(_flatten("", draft.hf_config.to_dict()))
    settings = [fields, draft.dtype, draft.quantization, speculative.draft_tensor_parallel_size]
    return f"{found} {digest(_json(settings).encode())[:32]}"


def _weights(model: Any, load: Any, started: int) -> list[str]:
    if model.model_weights:
        return [objects_identity(model.model_weights, started)]
    unread = (".py",) * (not model.trust_remote_code)
    return weights_identities(
        model.model, model.revision, started, load.download_dir, unread, load.load_format == "pt"
    )
