"""The other connectors in a MultiConnector."""

from typing import Any

from prefixstore.compat.lookup import offered


def children(multi: Any) -> list[Any]:
    return list(getattr(multi, "_connectors", ()))


def choose_child(multi: Any, request: Any, child: Any | None) -> None:
    """vLLM's class then tells that child alone of the tokens that were taken."""
    if child is None:
        multi._requests_to_connector.pop(request.request_id, None)
    else:
        multi._requests_to_connector[request.request_id] = children(multi).index(child)


def is_remote_prefill(request: Any) -> bool:
    """Another engine has computed the prompt, and holds its blocks until they are fetched."""
    given = request.kv_transfer_params
    return isinstance(given, dict) and bool(given.get("do_remote_prefill"))


def is_ahead_of_a_cache(connector: Any) -> bool:
    """Whether vLLM takes its offer ahead of another cache's, however long that is. Ask in a worker.

    NIXL does not count, as it offers only to remote prefills.
    """
    outer = offered("vllm.distributed.kv_transfer", "get_kv_transfer_group", lambda: None)()
    if connector not in (every := children(outer)) or hasattr(outer, "takes_longest_offer"):
        return False
    later = every[every.index(connector) + 1 :]
    return any(not type(each).__name__.startswith("Nixl") for each in later)
