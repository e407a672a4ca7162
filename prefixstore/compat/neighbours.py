"""The other connectors in a MultiConnector."""

from typing import Any

from prefixstore.compat.lookup import offered


def children(multi: Any) -> list[Any]:
    return list(getattr(multi, "_connectors", ()))


def choose_child(multi: Any, request: Any, child: Any, local: int, tokens: int) -> None:
    """vLLM's class then tells that child alone of the tokens that were taken, after `local`."""
    index = children(multi).index(child)
    if getattr(multi, "_range_load", False):  # load_policy is range_aware
        all_synchronous = (False,) * len(children(multi))
        plan = multi._single_load_plan(request, index, local, local + tokens, all_synchronous)
        multi._load_plans[request.request_id] = plan
    else:
        multi._requests_to_connector[request.request_id] = index


def is_in_a_foreign_multi(connector: Any) -> bool:
    """Whether a MultiConnector that is not ours holds it beside another. Ask in a worker.

    NIXL does not count, as it offers only to remote prefills.
    """
    outer = _outermost()
    if hasattr(outer, "takes_longest_offer"):
        return False
    others = (each for each in children(outer) if each is not connector)
    return any(not type(each).__name__.startswith("Nixl") for each in others)


def other_roles(connector: Any) -> tuple[str, ...]:
    """The kv_role of each connector beside this one. Ask in a worker."""
    others = (each for each in children(_outermost()) if each is not connector)
    return tuple(each._kv_transfer_config.kv_role for each in others)


def _outermost() -> Any:
    return offered("vllm.distributed.kv_transfer", "get_kv_transfer_group", lambda: None)()
