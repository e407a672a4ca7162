"""The one rule for progress: a request that our changes keep out of some steps runs as on stock.

vLLM does not say why it leaves a request out of a step. This tells our doing from a full engine.
"""

from collections.abc import Callable

from prefixstore.engine.step_plan import StepPlan
from prefixstore.engine.view import RequestView

# In a row. The request then gets no hit and no pause, and starts again if it was running.
MOST_STEPS_HELD_UP = 4
# A request with an image also waits for its turn at the encoder, which looks the same to us.
MOST_STEPS_WITH_MEDIA = 256


def most_steps_held_up(view: RequestView) -> int:
    return MOST_STEPS_WITH_MEDIA if view.traits.media else MOST_STEPS_HELD_UP


def is_held_up_by_us(
    request_id: str, plan: StepPlan, is_idle: bool, would_fit: Callable[[str], bool]
) -> bool:
    """For a request with a hit or a pause, which vLLM has considered and then not scheduled.
    `would_fit` says whether the cache has the blocks that it would need on stock."""
    chunk = plan.chunks.get(request_id)
    is_running = chunk is not None and chunk.is_running
    if not is_running and request_id != plan.last_looked_up:
        return True  # vLLM went on to later requests, which it does not do for lack of room
    has_tokens = chunk is not None and chunk.end > chunk.start
    had_the_step_to_itself = is_idle and not plan.waiters
    return (has_tokens or had_the_step_to_itself) and would_fit(request_id)
