"""What the scheduler half and the workers tell each other. Plain records, with no torch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal, NamedTuple

from prefixstore.protocol.device_tier import NoDeviceTier
from prefixstore.protocol.tickets import Saved
from prefixstore.store.records import Fingerprint

Tier = Literal["device", "host", "learned"]
# Those that hold stored states, the fastest first.
TIERS: tuple[Tier, ...] = ("device", "host")
ALIGNMENT = 256
NULL_BLOCK = 0

Pages = list[tuple[int, int]]
"""Each page's group and block."""


def footprint(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class Slot(NamedTuple):
    tier: Tier
    offset: int
    size: int
    revision: str
    start: int = 0
    """It holds no attention pages for this many first tokens, so vLLM's own cache must."""

    @property
    def end(self) -> int:
        return self.offset + footprint(self.size)


class PageCopy(NamedTuple):
    """One stored page, read once and written to every block that needs it."""

    tier: Tier
    offset: int
    group: int
    blocks: list[int]


class Fetch(NamedTuple):
    """Read a state into a buffer of its own, where it waits for a slot."""

    revision: str
    size: int


class Capture(NamedTuple):
    request: str
    salt: str
    pages: Pages
    """A null block stands for a page of zeros."""
    target: Slot | str
    """A slot, or the name of a builder's spool."""


@dataclass
class Orders:
    """One step's work, in the order it is done."""

    discard: list[str] = field(default_factory=list)
    """Fetched states that will get no slot."""
    fetch: list[Fetch] = field(default_factory=list)
    load: list[Slot] = field(default_factory=list)
    """From its buffer if the state was fetched, and else from disk."""
    zero: Pages = field(default_factory=list)
    promote: list[tuple[Slot, Slot]] = field(default_factory=list)
    inject: list[PageCopy] = field(default_factory=list)
    capture: list[Capture] = field(default_factory=list)
    learn: list[tuple[Pages, Slot]] = field(default_factory=list)
    """Captures that nobody waits to hear of."""
    idle: bool = False
    """No forward pass runs in this step."""
    awaited: bool = False
    """A request is waiting for a load."""
    check_weights: bool = False
    promised: bool = False
    """Clients may rely on hits, so a worker that fails must stop the engine."""


class Outcome(Enum):
    DONE = auto()
    SUPERSEDED = auto()
    FAILED = auto()


class Loaded(NamedTuple):
    """The end of a fetch or a load."""

    revision: str
    outcome: Outcome = Outcome.DONE
    error: str = ""
    disk_seconds: float | None = None
    """None for a load from a buffer."""


class Captured(NamedTuple):
    request: str
    rank: int
    saved: Saved = Saved()
    error: str = ""


@dataclass
class Report:
    loaded: list[Loaded] = field(default_factory=list)
    captured: list[Captured] = field(default_factory=list)
    inject_seconds: list[float] = field(default_factory=list)
    weights_checked: int = 0
    weights_changed: bool = False
    fault: str = ""
    """Why a worker on an untested vLLM has stood down."""

    def merged(self, other: "Report") -> "Report":
        return Report(
            self.loaded + other.loaded,
            self.captured + other.captured,
            max(self.inject_seconds, other.inject_seconds),
            self.weights_checked + other.weights_checked,
            self.weights_changed or other.weights_changed,
            self.fault or other.fault,
        )


@dataclass(frozen=True)
class Started:
    """What a worker holds before the first request."""

    fingerprint: Fingerprint
    capacity: dict[Tier, int]
    resident: list[Slot] = field(default_factory=list)
    failed: list[Loaded] = field(default_factory=list)
    tokens_per_byte: float = 0
    """How many it computes in the time that a byte takes between host and device."""
    why_no_device_tier: NoDeviceTier | None = None
    adapters_leak: bool = False
    """Whether its kernels give a base-model request the adapter of another in the same step."""


def why_no_device_tier(workers: Sequence[Started]) -> NoDeviceTier | None:
    """An engine has a device tier only if each of its workers has one."""
    return next(filter(None, (each.why_no_device_tier for each in workers)), None)
