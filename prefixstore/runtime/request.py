"""The one record of each request. It goes when the request does, so no part has any to forget."""

from collections.abc import Callable, Hashable, Sequence

import msgspec

from prefixstore.learning.recent import Sighting
from prefixstore.runtime.catalog import Entry
from prefixstore.runtime.eligibility import Miss, Traits, Wait


class Request(msgspec.Struct, eq=False, gc=False):
    id: str
    is_own: bool = False
    """Whether one of our own commands sent it."""

    # What the engine said at its last lookup.
    tokens: bytes = b""
    """Those of its prompt. Empty if it has embeddings."""
    prompt_length: int = 0
    length: int = 0
    """With the tokens generated before a preemption."""
    traits: Traits = Traits()
    can_pause: bool = True
    local: int = 0
    """Tokens that whole blocks of the engine's own cache hold."""
    shared_attention: int = 0
    """Set only between vLLM's lookup and ours: the tokens of attention that it was given with no
    recurrent state, in the hope that a connector supplies one."""
    may_share: bool = True
    """False once that hope has failed."""
    reach: Callable[[], int] = lambda: 0
    """What that cache could supply with no help, parts of blocks included. It costs a lookup."""
    elsewhere: int = 0
    """The length of the prefix that another connector would give it, `local` included."""
    hashes: Sequence[Hashable] = ()
    """vLLM's own, of its blocks."""

    # While it waits.
    verdict: Entry | Miss | Wait | None = None
    load_deadline: float | None = None
    passed_over: int = 0
    """In how many steps in a row vLLM has not taken its offer, and since when."""
    passed_over_since: float = 0
    is_offer_withdrawn: bool = False
    kept_out: int = 0
    """In how many steps its own hit or pause left it no room in vLLM's cache."""

    # Once it is admitted.
    supplied: int = 0
    """The tokens that it took from us."""
    cached: int = 0
    """Those that it took from any cache."""
    is_split: bool = False
    """Whether its hit must pause at the end of the block that it starts in."""
    is_counted: bool = False
    """It is counted once, though a preemption has it admitted again."""

    # For pauses and learning.
    pause: int = 0
    """The token at which it is to end a chunk, or 0."""
    paused_at: int = 0
    """Where it last paused."""
    left_out: int = 0
    """In how many steps in a row it was cut at that pause, and then not scheduled."""
    is_delayed: bool = False
    """Whether we have made it wait, or cut it short."""
    lesson_waits: int = 0
    checkpoint: int = 0
    """Where vLLM is to keep a recurrent state, or 0."""
    is_tainted: bool = False
    """Whether what it has computed may be wrong or out of date, so that it must teach nothing."""
    sighting: Sighting | None = None

    def stop_sharing(self) -> None:
        """It waits a step, and is then looked up without the blocks of `shared_attention`."""
        self.may_share = False
        self.is_delayed = True

    def stop_waiting(self) -> None:
        """So that after a preemption it waits afresh."""
        self.load_deadline, self.passed_over, self.kept_out = None, 0, 0
        self.is_offer_withdrawn, self.may_share, self.lesson_waits = False, True, 0


class Requests(dict[str, Request]):
    """By id, those that have not finished. A record is made when it is first asked for."""

    def __missing__(self, name: str) -> Request:
        request = self[name] = Request(name)
        return request
