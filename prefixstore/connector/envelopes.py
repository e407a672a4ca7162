"""Our records, in the envelopes that vLLM carries between the scheduler and the workers."""

from dataclasses import dataclass

from prefixstore.compat.interfaces import HandshakeBase, OrdersBase, ReportBase
from prefixstore.protocol.orders import Orders, Report, Started


@dataclass(frozen=True)
class Handshake(HandshakeBase):
    started: Started | None
    alarm: str = ""
    """A file that appears as soon as the worker's weights are replaced."""
    fault: str = ""
    """Why the worker has stood down, if it has."""
    other_roles: tuple[str, ...] = ()
    """The kv_role of each other connector. Only a worker can see them."""


@dataclass
class ToWorkers(OrdersBase):
    orders: Orders


@dataclass
class FromWorkers(ReportBase):
    report: Report

    def aggregate(self, other: "FromWorkers") -> "FromWorkers":
        return FromWorkers(self.report.merged(other.report))
