"""Keeping states away from a vLLM that gives base-model requests a neighbour's LoRA adapter."""

from collections.abc import Sequence

from prefixstore.common.log import log
from prefixstore.engine.view import RequestView

WHY_NO_STATE = (
    "On CPU, this vLLM computes a base-model request wrongly if a request with a LoRA adapter runs "
    "in the same step, so no state is taken from such a step. Upgrade to vLLM 0.36, or build while "
    "no adapter is in use."
)
_UNTIL_RESTART = (
    "vLLM's own cache may now hold wrong blocks, so until a restart the base model learns only "
    "from requests that take nothing from that cache."
)


class MixedSteps:
    def __init__(self) -> None:
        self.has_happened = False
        """If so, vLLM's own cache may hold wrong blocks for the base model."""

    def wronged(self, requests: Sequence[RequestView]) -> list[RequestView]:
        """Those of a step's requests that vLLM will compute wrongly."""
        base = [each for each in requests if not each.traits.adapter_name]
        if len(base) in (0, len(requests)):
            return []
        if not self.has_happened:
            log.warning("prefixstore: %s %s", WHY_NO_STATE, _UNTIL_RESTART)
        self.has_happened = True
        return base

    def doubts_cache(self, request: RequestView) -> bool:
        """Whether the blocks that vLLM's cache has for this request may be wrong."""
        return self.has_happened and not request.traits.adapter_name
