"""Finding an engine's models, and hearing of each call to reload their weights."""

import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from vllm.model_executor.model_loader.reload.layerwise import LAYERWISE_INFO

from prefixstore.compat.lookup import offered
from prefixstore.errors import UnsupportedError


def loaded_models(vllm_config: Any) -> list[torch.nn.Module]:
    """This engine's model, and its drafter. A connector is handed neither, but vLLM lists every
    module for reloading, outermost first, and a model is one that holds this engine's layers."""
    layers = _layer_ids(vllm_config)
    models, inner = [], set[int]()
    for module in list(LAYERWISE_INFO):
        if id(module) not in inner and _holds_any(module, layers):
            models.append(module)
            inner |= {id(each) for each in module.modules()}
    if not models:
        raise UnsupportedError("prefixstore cannot find the model, so it cannot watch its weights.")
    return models


def active_parameters(vllm_config: Any, model: torch.nn.Module) -> float:
    """About how many of this worker's weights one prompt token meets. Those are in the stack of
    layers, where a weight with three axes holds all of a layer's experts."""
    layers = _layer_ids(vllm_config)
    stacks = (each for each in model.modules() if isinstance(each, torch.nn.ModuleList))
    stack = next((each for each in stacks if _holds_any(each, layers)), model)
    chosen = getattr(vllm_config.model_config.hf_text_config, "num_experts_per_tok", None) or 1
    counts = (w.numel() * (chosen / len(w) if w.ndim == 3 else 1) for w in stack.parameters())
    return max(sum(counts), 1.0)


def _layer_ids(vllm_config: Any) -> set[int]:
    return {id(each) for each in vllm_config.compilation_config.static_forward_context.values()}


def _holds_any(module: torch.nn.Module, layers: set[int]) -> bool:
    return any(id(each) in layers for each in module.modules())


def listen_for_reloads(model: torch.nn.Module, on_reload: Callable[[], None]) -> None:
    """Give the model one more child, which has no weights and never runs."""
    validator = offered("vllm.model_executor.model_loader.reload.types", "WeightReloadValidator")
    listener = _WalkListener() if validator is None else _validating_listener(validator)
    listener.on_reload = on_reload
    model.add_module("prefixstore_listener", listener)


def _validating_listener(validator: Any) -> torch.nn.Module:
    class Listener(torch.nn.Module, validator):
        """Since 0.35, vLLM asks each such module before it writes any weight."""

        def validate_weight_reload(self) -> None:
            self.on_reload()

    return Listener()


class _WalkListener(torch.nn.Module):
    """An earlier vLLM asks nobody, but its reload begins with a walk over the model's modules."""

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
        if "reload_weights" in callers:
            self.on_reload()
        yield from super().named_modules(*args, **kwargs)
