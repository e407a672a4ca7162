"""Our entries in vLLM's registries."""

from contextlib import suppress

import vllm

from prefixstore.compat.lookup import offered
from prefixstore.versions import is_tested


def vllm_version() -> str:
    return str(vllm.__version__)


def plug_in(connector: str) -> None:
    # MultiConnector finds a child's statistics class by name alone, so the name must be registered.
    factory = offered("vllm.distributed.kv_transfer.kv_connector.factory", "KVConnectorFactory")
    with suppress(AttributeError, TypeError):
        factory.register_connector(connector, "prefixstore.connector", connector)
    if is_tested(vllm_version()):
        registry = offered("vllm.renderers.registry", "RENDERER_REGISTRY")
        if registry.renderers.get("hf") == (
            "vllm.renderers.hf",
            "HfRenderer",
        ):  # and not a plug-in's
            del registry.renderers["hf"]
            registry.register("hf", "prefixstore.compat.tokenizing", "ReusingRenderer")
