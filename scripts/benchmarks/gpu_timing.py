"""Timing several kinds of request on one server, in turns."""

import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from gpu_servers import Body, Load, Server

Loads = Mapping[str, Callable[[], Body]]


@dataclass(frozen=True)
class Pace:
    clients: int
    seconds: float
    repeats: int


@dataclass(frozen=True)
class Timing:
    rounds: list[dict[str, Load]]
    one_at_a_time: dict[str, Load]

    def cached(self, name: str) -> float:
        return statistics.mean(each[name].cached for each in self.rounds)

    def ratios(self, name: str, other: str) -> list[float]:
        """One for each round, so that a machine whose speed drifts does not move them."""
        return [each[name].per_second / each[other].per_second for each in self.rounds]

    def table(self) -> str:
        rows = [
            "| Request | Requests/s | Cached tokens | One at a time (ms) |",
            "|---|---|---|---|",
        ]
        for name, single in self.one_at_a_time.items():
            rates = spread([each[name].per_second for each in self.rounds], ",.1f")
            rows.append(f"| {name} | {rates} | {self.cached(name):.0f} | {single.median_ms:.1f} |")
        return "\n".join(rows)


def spread(values: list[float], style: str) -> str:
    """The median, and the range."""
    return f"{statistics.median(values):{style}} ({min(values):{style}} to {max(values):{style}})"


def time_loads(server: Server, loads: Loads, pace: Pace) -> Timing:
    def one_round(clients: int, seconds: float) -> dict[str, Load]:
        return {name: server.load(make, clients, seconds) for name, make in loads.items()}

    one_round(pace.clients, pace.seconds)  # compiles kernels and fills caches
    rounds = [one_round(pace.clients, pace.seconds) for _ in range(pace.repeats)]
    return Timing(rounds, one_round(1, pace.seconds / 3))
