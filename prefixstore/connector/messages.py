"""Our records, in the envelopes that vLLM carries between the scheduler and the workers."""

from dataclasses import dataclass

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from prefixstore.transfer.orders import Orders, Report, Started


@dataclass(frozen=True)
class Handshake(KVConnectorHandshakeMetadata):
    started: Started
    alarm: str
    """A file that appears as soon as the worker's weights are replaced."""


@dataclass
class ToWorkers(KVConnectorMetadata):
    orders: Orders


@dataclass
class FromWorkers(KVConnectorWorkerMetadata):
    report: Report

    def aggregate(self, other: "FromWorkers") -> "FromWorkers":
        return FromWorkers(self.report.merged(other.report))
