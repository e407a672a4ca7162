"""Our entries in vLLM's registries."""

from contextlib import suppress

from prefixstore.compat.lookup import offered
from prefixstore.compat.renderers import register_renderers


def plug_in(connector: str) -> None:
    # MultiConnector finds a child's statistics class by name alone, so the name must be registered.
    factory = offered("vllm.distributed.kv_transfer.kv_connector.factory", "KVConnectorFactory")
    with suppress(AttributeError, TypeError):
        factory.register_connector(connector, "prefixstore.connector", connector)
    with suppress(AttributeError, TypeError):
        register_renderers()
