"""How many attention blocks a request keeps, where vLLM holds them with no recurrent state."""

from prefixstore.engine.eligibility import Miss
from prefixstore.engine.states.candidates import Candidates
from prefixstore.engine.states.residency import Residency
from prefixstore.engine.view import RequestView


def tokens_to_share(
    view: RequestView,
    candidates: Candidates,
    residency: Residency,
    block: int,
    others_can_share: bool,
    is_alone: bool,
) -> int:
    """vLLM holds such blocks for `view.local_tokens`. Only a state that is longer than what the
    request keeps can hit. The last two arguments are about the engine's other connectors."""
    held = view.local_tokens
    usable = candidates.usable(held)
    if isinstance(usable, Miss):
        return held if others_can_share else 0  # as on stock
    state = usable[0]
    if state.length > held:
        return held
    # Blocks that are shared in vain cost the request a step, so the hit must be sure.
    is_sure = residency.ready(state.revision) is not None and (is_alone or others_can_share)
    before_its_end = (state.length - 1) // block * block
    is_worth_it = is_sure and before_its_end > 0 and before_its_end > view.local_hit()
    return before_its_end if is_worth_it else 0
