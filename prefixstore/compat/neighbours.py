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


def beats_others_unseen(connector: Any) -> bool:
    """Whether vLLM takes its offer ahead of another's, however long that is. Ask in a worker."""
    outer = offered("vllm.distributed.kv_transfer", "get_kv_transfer_group", lambda: None)()
    return connector in children(outer)[:-1] and not hasattr(outer, "takes_longest_offer")
