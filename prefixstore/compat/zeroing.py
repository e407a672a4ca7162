"""vLLM zeroes each new attention block of a hybrid, unless a connector takes it off the list."""

from collections.abc import Sequence
from typing import Any

from prefixstore.protocol.orders import PageCopy


def spare_overwritten_blocks(scheduler_output: Any, copies: Sequence[PageCopy]) -> None:
    """These copies write whole pages before the step's forward pass, or else stop the engine."""
    if copies and (blocks := getattr(scheduler_output, "new_block_ids_to_zero", None)):
        overwritten = {block for each in copies for block in each.blocks}
        left = [block for block in blocks if block not in overwritten]
        scheduler_output.new_block_ids_to_zero = left or None
