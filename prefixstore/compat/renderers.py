"""A subclass for each of vLLM's renderers, which this module has under the name of its mode.

vLLM makes its renderer before it loads the model, in each process that takes requests. So this is
where settings are refused, and where that process limits what clients may send.
"""

import functools
import importlib
from typing import Any

import vllm

from prefixstore.common.options import ConnectorOptions
from prefixstore.common.versions import is_tested
from prefixstore.compat import client_inputs
from prefixstore.compat.config import connector_options
from prefixstore.compat.lookup import offered
from prefixstore.store.folder import Folder

_VLLM_HF = ("vllm.renderers.hf", "HfRenderer")
_OUR_HF = ("prefixstore.compat.tokenizing", "ReusingRenderer")
_bases: dict[str, tuple[str, str]] = {}
"""The module and the name of the class that each mode's subclass is made from."""


def register_renderers() -> None:
    registry = offered("vllm.renderers.registry", "RENDERER_REGISTRY")
    for mode, base in list(registry.renderers.items()):
        reuses_tokens = mode == "hf" and base == _VLLM_HF and is_tested(vllm.__version__)
        _bases[mode] = _OUR_HF if reuses_tokens else base
        del registry.renderers[mode]  # or vLLM would warn of each
        registry.register(mode, __name__, mode)


def __getattr__(mode: str) -> type:
    if mode not in _bases:
        raise AttributeError(mode)
    return _subclass(*_bases[mode])


@functools.cache
def _subclass(module: str, name: str) -> type:
    base: Any = getattr(importlib.import_module(module), name)

    class Renderer(base):
        def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
            if (options := connector_options(config)) is not None:
                _prepare(config, options)
            super().__init__(config, *args, **kwargs)
            if options is not None:
                self.config = client_inputs.without_our_connector(config)

    Renderer.__name__ = Renderer.__qualname__ = name
    return Renderer


def _prepare(config: Any, options: ConnectorOptions) -> None:
    if is_tested(vllm.__version__):  # on any other, the connector stands down instead
        from prefixstore.compat.support import check_supported

        check_supported(config)
    if not options.fills_itself:
        Folder(options.store).require()
    roles = [each.get("kv_role") for each in client_inputs.other_connectors(config)]
    client_inputs.refuse_embeddings(config, roles)
