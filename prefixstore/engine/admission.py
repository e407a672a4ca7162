"""What became of a request that vLLM has just admitted, for those who copy and count."""

import msgspec

from prefixstore.engine.eligibility import UNMATCHED, Miss, Wait, is_enough_from_vllm
from prefixstore.engine.states.catalog import Entry
from prefixstore.engine.view import RequestView

Decision = Entry | Miss | Wait
"""A hit on this state, a miss for this reason, or a wait until the next step."""


class Admission(msgspec.Struct, frozen=True, gc=False):
    view: RequestView
    decision: Decision | None
    external_tokens: int
    """Those that it took from us."""
    cached_tokens: int
    """Those that it took from any cache."""
    shared_tokens: int = 0
    """Those that an earlier request began with too, or 0 if that is not known."""

    @property
    def is_served_by_vllm(self) -> bool:
        """It starts with no state of ours, and has no need of one. That is no miss."""
        if self.decision not in UNMATCHED:
            return False
        return is_enough_from_vllm(
            self.cached_tokens, self.shared_tokens or self.view.prompt_length
        )
