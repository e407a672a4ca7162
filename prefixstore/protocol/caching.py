"""What we know of vLLM's own prefix cache, and of where its scheduler cuts a prefill."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from prefixstore.protocol.media import Media, is_inside


class Caching(NamedTuple):
    block: int = 0
    """The size of the blocks that it caches, or 0 if it caches none."""
    unit: int = 0
    """--prefix-match-unit, if that is set."""
    withheld: int = 0
    """With a drafter, it gives up this many of the tokens that a request matches."""
    could_take_unit: bool = False
    can_checkpoint_branches: bool = False
    """Whether this vLLM has --enable-mamba-shared-prefix-checkpoint."""
    checkpoint_alignment: int = 0
    """It can keep a recurrent state without ending a pass, a multiple of this many tokens after the
    pass's start. 0 says that it cannot."""
    chunk_alignment: int = 1
    """Under VLLM_BATCH_INVARIANT, each chunk of a prefill must start on a multiple of this."""
    can_run_on: bool = False
    """Whether a hit may be spared vLLM's stop at its checkpoint. See `runs_on`."""
    lookahead: int = 0
    """A drafter reads this many tokens ahead, so no chunk may leave it fewer."""
    has_recurrent_states: bool = False
    """If so, a chunk that starts inside a block must end by that block's end."""

    @property
    def restricts_starts(self) -> bool:
        """Whether some tokens are better than others for a hit to start from. If not, there is no
        need to ask `can_resume` or `quicker_start`."""
        return self.chunk_alignment > 1 or self.lookahead > 1 or bool(self.unit)

    def whole_blocks(self, tokens: int) -> int:
        """How many of a shared prefix's tokens vLLM's blocks can supply."""
        if not self.block:
            return 0
        return max(tokens - self.withheld, 0) // self.block * self.block

    def can_resume(self, start: int, length: int) -> bool:
        """Whether vLLM can schedule the rest of a request of `length` tokens after a hit.

        It may refuse to end a chunk at the end of the block that the hit ends in, though it must.
        Under an alignment, it also takes no last chunk of one token.
        """
        if self.chunk_alignment > 1 and start == length - 1:
            return False
        if not (self.block and self.has_recurrent_states) or start % self.block == 0:
            return True
        return not self._is_too_near_the_end(start - start % self.block + self.block, length)

    def can_pause_at(self, token: int, length: int) -> bool:
        """Whether vLLM can end a chunk there, and then schedule the rest."""
        return not self._is_too_near_the_end(token, length) and self.can_resume(token, length)

    def _is_too_near_the_end(self, chunk_end: int, length: int) -> bool:
        shortest_last_chunk = max(self.lookahead, 2 if self.chunk_alignment > 1 else 1)
        return 0 < length - chunk_end < shortest_last_chunk

    def checkpoint(self, length: int) -> int:
        """Where vLLM keeps a recurrent state in a request of `length` tokens, if it caches."""
        step = self.unit or self.block
        return (length - max(self.withheld, 1)) // step * step if self.block else 0

    def is_one_pass(self, start: int, length: int) -> bool:
        """Whether vLLM runs on from a hit, past the token where it keeps the request's state."""
        step, checkpoint = self.unit or self.block, self.checkpoint(length)
        if checkpoint <= start or self.runs_on(start, length):
            return True
        alignment = self.checkpoint_alignment
        return bool(alignment) and start % step == 0 and (checkpoint - start) % alignment == 0

    def splits_hit(self, start: int, length: int) -> bool:
        """Whether a hit must pause at the end of the block that it starts in."""
        if not (self.block and self.has_recurrent_states):
            return False
        crosses_a_block_end = start // self.block < (length - 1) // self.block
        return crosses_a_block_end and not self.is_one_pass(start, length)

    def runs_on(self, start: int, length: int) -> bool:
        """Whether a hit off the unit's grid does without vLLM's checkpoint, and so without a pass.

        It does if a request that follows it loses less than it would by starting on the grid.
        """
        if not self.can_run_on or (earlier := self.on_grid(start)) is None:
            return False
        return 0 < self.checkpoint(length) - start <= start - earlier

    def on_grid(self, tokens: int) -> int | None:
        """Under the unit, the last token up to here from which any prefill takes as few passes as
        a cold one. None if no start is better than another.

        It is never a block's end, where vLLM may hold all of a state but its recurrent part.
        """
        if not (self.unit and self.checkpoint_alignment):
            return None
        step = math.lcm(self.unit, self.checkpoint_alignment)
        if step >= self.block:
            return None
        start = tokens // step * step
        return start - step if start and start % self.block == 0 else start

    def quicker_start(self, start: int, length: int, media: Sequence[Media] = ()) -> int | None:
        """An earlier start for this hit, if that would spare the request a pass."""
        earlier = self.on_grid(start)
        if earlier is None or self.is_one_pass(start, length) or is_inside(media, earlier):
            return None
        return earlier if self.is_one_pass(earlier, length) else None


NO_CACHING = Caching()
