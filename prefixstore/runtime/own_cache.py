"""What the runtime knows of vLLM's own prefix cache."""

from typing import NamedTuple


class Caching(NamedTuple):
    block: int = 0
    """The size of the blocks that it caches, or 0 if it caches none."""
    unit: int = 0
    """--prefix-match-unit, if that is set."""
    drafts: bool = False
    """With a draft model, vLLM gives up the last block that a request matches."""
    could_take_unit: bool = False
    can_checkpoint_branches: bool = False
    """Whether this vLLM has --enable-mamba-shared-prefix-checkpoint."""

    def whole_blocks(self, tokens: int) -> int:
        """How many of a shared prefix's tokens vLLM's blocks can supply."""
        if not self.block:
            return 0
        blocks = tokens // self.block - (1 if self.drafts else 0)
        return max(blocks, 0) * self.block


NO_CACHING = Caching()
