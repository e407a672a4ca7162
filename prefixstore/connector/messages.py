"""What the scheduler half and the workers tell each other, over vLLM's own channels."""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from prefixstore.runtime.residency import Slot, Tier
from prefixstore.store.records import Fingerprint
from prefixstore.transfer.loader import Loaded
from prefixstore.transfer.plan import PageCopy

Pages = list[tuple[int, int]]


@dataclass(frozen=True)
class Handshake(KVConnectorHandshakeMetadata):
    fingerprint: Fingerprint
    capacity: dict[Tier, int]
    resident: list[Slot]
    failed: list[Loaded]
    alarm: str
    """A file that appears as soon as the worker's weights are replaced."""


@dataclass
class Orders(KVConnectorMetadata):
    """One step's work, in the order it is done."""

    zero: Pages = field(default_factory=list)
    promote: list[tuple[Slot, Slot]] = field(default_factory=list)
    inject: list[PageCopy] = field(default_factory=list)
    load: list[Slot] = field(default_factory=list)
    capture: dict[str, Pages] = field(default_factory=dict)
    idle: bool = False
    """No forward pass runs in this step."""
    check_weights: bool = False


@dataclass
class Report(KVConnectorWorkerMetadata):
    loaded: list[Loaded] = field(default_factory=list)
    captured: list[tuple[str, int, bytes]] = field(default_factory=list)
    """Request, rank and shard."""
    inject_seconds: list[float] = field(default_factory=list)
    weights_checked: int = 0
    weights_changed: bool = False

    def aggregate(self, other: "Report") -> "Report":
        return Report(
            self.loaded + other.loaded,
            self.captured + other.captured,
            max(self.inject_seconds, other.inject_seconds),
            self.weights_checked + other.weights_checked,
            self.weights_changed or other.weights_changed,
        )
