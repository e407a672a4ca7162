"""What became of a request that vLLM has just admitted, for those who copy and count."""

import msgspec

from prefixstore.engine.eligibility import Miss, Wait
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
