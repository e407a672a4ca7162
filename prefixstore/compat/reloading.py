"""Finding an engine's models, and hearing of each call to reload their weights."""

import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from vllm.model_executor.model_loader.reload.layerwise import LAYERWISE_INFO

from prefixstore.common.errors import UnsupportedError
from prefixstore.compat.lookup import offered


def loaded_models(vllm_config: Any) -> list[torch.nn.Module]:
    """This engine's model, and its drafter. A connector is handed neither, but vLLM lists every
    module for reloading, outermost first, and a model is one that holds this engine's layers."""
    models, inner = [], set[int]()
    for module in list(LAYERWISE_INFO):
        if id(module) not in inner and holds_cache_layer(vllm_config, module):
            models.append(module)
            inner |= {id(each) for each in module.modules()}
    if not models:
        raise UnsupportedError("prefixstore cannot find the model, so it cannot watch its weights.")
    return models


def holds_cache_layer(vllm_config: Any, module: torch.nn.Module) -> bool:
    """Whether one of this engine's attention or recurrent layers is inside the module."""
    layers = {id(each) for each in vllm_config.compilation_config.static_forward_context.values()}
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
