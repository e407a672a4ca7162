"""Everything that can be asked over an engine's socket, and the answers."""

import msgspec

from prefixstore.protocol.media import Media
from prefixstore.protocol.tickets import EngineFacts, Ticket


class _Message(msgspec.Struct, frozen=True, tag=True):
    pass


class GetIdentity(_Message, frozen=True):
    """Answered with an `Identity`."""


class Ranks(msgspec.Struct, frozen=True):
    """An engine's place among data-parallel ones."""

    overall: int
    on_node: int


class Identity(msgspec.Struct, frozen=True):
    """What stays the same for as long as an engine runs."""

    facts: EngineFacts
    server: str = ""
    """The same in all the engines that one command started."""
    model: str = ""
    served_name: str = ""
    pools: bool = False
    ranks: Ranks | None = None
    follow: str = ""
    follow_interval: float = 0


class FollowFigures(msgspec.Struct, frozen=True):
    version: int = 0
    created: int = 0
    is_up: bool = False
    failures: int = 0


class KeeperReport(_Message, frozen=True):
    """The engine holds the latest, so that any process can serve readiness and metrics."""

    has_caught_up: bool = False
    """It has done all that it could since the engine started."""
    is_ready: bool = False
    """And no fault of the store or the server got in its way."""
    follow: FollowFigures | None = None


class GetStatus(_Message, frozen=True):
    """Answered with a `Status`."""


class Status(msgspec.Struct, frozen=True):
    doubt: str
    """Why clients get no hits on this vLLM, if they get none."""
    renderer: str | None
    """The one that its catalog was read for."""
    catalog_version: int
    gauges_lag: bool
    """Whether vLLM's own metrics still show an earlier count of prompts."""
    keeper: KeeperReport


class GetMetrics(_Message, frozen=True):
    """Answered with `Metrics`."""

    minutes: int = 0
    """Count only this many last minutes. 0 is since the engine started."""


class Histogram(msgspec.Struct):
    counts: list[int]
    """For each bucket, and last for all that is larger."""
    total: float = 0.0


class Metrics(msgspec.Struct, frozen=True):
    amounts: dict[str, dict[str, int]]
    histograms: dict[str, Histogram]


class SetRenderer(_Message, frozen=True):
    """Which tokenizer and chat template the front end has. vLLM does not tell a connector."""

    digest: str


class ListUnbuilt(_Message, frozen=True):
    """Answered with the names of the prompts that lack a current state."""


class ListPrepared(_Message, frozen=True):
    """Answered with a `Prepared` for each state in memory that is for no stored prompt."""


class Prepared(msgspec.Struct, frozen=True):
    name: str
    tokens: bytes
    adapter: str


class FileTickets(_Message, frozen=True):
    tickets: list[Ticket]


class ListAwaited(_Message, frozen=True):
    """Answered with those of these salts whose requests have not arrived."""

    salts: list[str]


class Collect(_Message, frozen=True):
    """Answered with the ticket's `Answer`, once there is one."""

    salt: str


class Withdraw(_Message, frozen=True):
    """Give up these tickets."""

    salts: list[str]


class Release(_Message, frozen=True):
    """Let go of the states in memory that are for no stored prompt, and have such a name."""

    name_start: str


class Proved(_Message, frozen=True):
    """Answered with an error, if a `fault` is to stop the server."""

    fault: str


class ListLearned(_Message, frozen=True):
    """Answered with a `LearnedState` for each, or with nothing if the engine does not learn."""


class LearnedState(msgspec.Struct, frozen=True):
    id: str
    tokens: bytes
    salt: str
    """A digest of its `cache_salt`, if it has one."""
    adapter: str
    size: int
    hits: int
    tokens_saved: int
    cost: int = 0
    """Tokens that the request which taught it computed on the way."""
    stock_tokens: int = 0
    """Those that it leaves to vLLM's own blocks."""
    seconds_since_hit: float | None = None
    shared_tokens: bytes = b""
    """With the few after `tokens` that all its requests have had too."""
    media: tuple[Media, ...] = ()
    """The images among its tokens, without their identifiers."""
    hits_overdue: float = 0
    """How many hits it would have had since its last, at the rate that it had until then."""


class FindSharedStarts(_Message, frozen=True):
    """Answered with the lengths of some starts of these tokens that recent requests share."""

    tokens: bytes
    salt: str
    adapter: str


class Forget(_Message, frozen=True):
    """Drop these learned prefixes, and the history of the requests that had them."""

    ids: list[str]


_AboutEngine = GetIdentity | GetStatus | GetMetrics | ListUnbuilt | ListPrepared | FindSharedStarts
_FromKeeper = KeeperReport | SetRenderer | Proved
_AboutTickets = FileTickets | ListAwaited | Collect | Withdraw | Release
_AboutLearning = ListLearned | Forget
Message = _AboutEngine | _FromKeeper | _AboutTickets | _AboutLearning
