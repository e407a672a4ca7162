"""The classes of vLLM's connector API. Where one is gone, a stand-in lets the server start."""

from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1 as ConnectorBase

from prefixstore.compat.lookup import offered

__all__ = ["ConnectorBase"]

_PACKAGE = "vllm.distributed.kv_transfer.kv_connector.v1"
MISSING: list[str] = []


def _base(module: str, name: str) -> Any:
    if (found := offered(f"{_PACKAGE}.{module}", name)) is None:
        MISSING.append(name)
    return found or type(name, (), {})


SupportsHMA = _base("base", "SupportsHMA")
HandshakeBase = _base("base", "KVConnectorHandshakeMetadata")
OrdersBase = _base("base", "KVConnectorMetadata")
ReportBase = _base("base", "KVConnectorWorkerMetadata")
StatsBase = _base("metrics", "KVConnectorStats")
PromMetricsBase = _base("metrics", "KVConnectorPromMetrics")
MultiBase = offered(f"{_PACKAGE}.multi_connector", "MultiConnector", object)
HOST_SOURCE = getattr(offered("vllm.v1.metrics.cache_hit_source", "CacheHitSource"), "HOST", None)


def complete(kind: Any) -> None:
    """Give a class the abstract methods that a newer vLLM has added, or it could not be made."""
    for name in sorted(getattr(kind, "__abstractmethods__", ())):
        MISSING.append(f"our {name}")
        setattr(kind, name, lambda *args, **kwargs: None)
    kind.__abstractmethods__ = frozenset()
