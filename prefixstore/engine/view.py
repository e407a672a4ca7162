"""What vLLM has said of a request. No part of ours can change a view, so any may be given one."""

from collections.abc import Callable, Hashable, Sequence

import msgspec

from prefixstore.engine.eligibility import Traits


class RequestView(msgspec.Struct, frozen=True, gc=False):
    id: str
    tokens: bytes
    """Those of its prompt, packed. Empty if it has embeddings."""
    prompt_length: int
    length: int
    """With the tokens generated before a preemption."""
    traits: Traits
    is_internal: bool = False
    """Whether one of our own commands sent it."""
    can_pause: bool = True
    local_tokens: int = 0
    """Those that whole blocks of vLLM's own cache hold."""
    other_connectors_tokens: int = 0
    """The length of the prefix that another connector would give it, or 0."""
    block_hashes: Sequence[Hashable] = ()
    local_hit: Callable[[], int] = lambda: 0
    """What vLLM's cache could supply with no help, parts of blocks included. It costs a lookup."""
