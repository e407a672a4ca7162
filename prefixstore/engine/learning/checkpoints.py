"""Where to ask vLLM for a recurrent state in a long prompt that it has not seen.

By itself vLLM keeps one near the prompt's end. The next question on the same document leaves the
prompt before that, and would have to compute all of the document again.
"""

from collections import deque

from prefixstore.engine.learning.branches import Node
from prefixstore.engine.learning.places import GRID
from prefixstore.protocol.caching import Caching
from prefixstore.store.records import TOKEN_BYTES

_FIRST_GUESS, _LONGEST_TAIL = 128, 1024
_TAILS_KEPT = 32
# Each checkpoint costs a pass and some of vLLM's cache, so they stop after this many in vain.
MOST_IN_VAIN = 64


class Checkpoints:
    def __init__(self) -> None:
        self._tails = deque([_FIRST_GUESS], maxlen=_TAILS_KEPT)
        self._in_vain = 0

    def note_fork(self, fork: Node) -> None:
        """A long prompt's second request has left the first here."""
        first = fork if fork.ended else next(iter(fork.children.values()))
        tail = (first.end - fork.end) // TOKEN_BYTES + GRID
        if first.ended and tail <= _LONGEST_TAIL:
            self._tails.append(tail)
            self._in_vain = 0

    def choose(self, caching: Caching, length: int, shared: int) -> int:
        """For a prompt whose first `shared` tokens have been seen before. 0 asks for none."""
        if length - shared < caching.block:
            return 0
        token = caching.whole_blocks(length - max(self._tails))
        # Without a unit, vLLM's own checkpoint is at the last block's end.
        vllm_keeps_it = not caching.unit and token == caching.whole_blocks(length - 1)
        if token <= shared or vllm_keeps_it or self._in_vain >= MOST_IN_VAIN:
            return 0
        self._in_vain += 1
        return token
