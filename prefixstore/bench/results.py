"""A benchmark's figures. The JSON report is these records."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from prefixstore.bench.load import Burst


@dataclass(frozen=True)
class ArmResult:
    arm: str
    requests_per_second: float
    """The median over the repeats."""
    repeats: list[float]
    times_stock: float
    """The median, over the repeats, of the ratio to stock in the same repeat."""
    ttft_median_ms: float
    ttft_p99_ms: float
    first_request_ms: float
    cached_tokens: float
    agreement: float
    """The share of answers equal to stock vLLM's."""
    api_cpu_ms: float = 0.0
    """The API server's CPU time for each request. On a GPU, this is often the limit."""


@dataclass(frozen=True)
class CaseResult:
    name: str
    prefix_tokens: int
    suffix_tokens: float
    sweep: bool
    arms: list[ArmResult]


@dataclass(frozen=True)
class BenchReport:
    model: str
    vllm: str
    device: str
    block_size: int
    requests: int
    concurrency: int
    cases: list[CaseResult]


def summarise(
    arm: str, firsts: Sequence[float], bursts: "Sequence[Burst]", stock: "Sequence[Burst]"
) -> ArmResult:
    rates = [len(burst.texts) / burst.seconds for burst in bursts]
    waits = sorted(wait for burst in bursts for wait in burst.first_token_seconds)
    pairs = list(zip(bursts, stock, strict=True))
    return ArmResult(
        arm,
        statistics.median(rates),
        rates,
        statistics.median(theirs.seconds / ours.seconds for ours, theirs in pairs),
        1000 * statistics.median(waits),
        1000 * waits[math.ceil(0.99 * len(waits)) - 1],
        1000 * statistics.median(firsts),
        sum(burst.cached_tokens for burst in bursts) / len(waits),
        sum(a == b for x, y in pairs for a, b in zip(x.texts, y.texts, strict=True)) / len(waits),
        1000 * statistics.median(burst.api_seconds / len(burst.texts) for burst in bursts),
    )
