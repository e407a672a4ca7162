"""Telling from past requests how many are still to come."""

import math

# A request counts half as much after this many more.
HALF_LIFE = 2000
# `steps_per_request` averages over about this many requests, so that it follows the load.
_LOAD_MEMORY = 128
# Two requests in a row do not show that every request will be like them.
_LEAST_AGE = 8
# In requests that were expected and have not come. More would overflow, and change nothing.
_LONG_OVERDUE = 50


class Usage:
    """The recent requests of one prefix, state or scope. Time is a count of requests."""

    __slots__ = ("born", "seen", "step", "steps_per_request", "weight")

    def __init__(self) -> None:
        self.born = self.seen = self.step = 0
        self.weight = 0.0
        """How many requests, as of `seen`."""
        self.steps_per_request = 1.0
        """1 if they come one to a step of the engine, and 0.25 if four do."""

    def count(self, now: int, step: int = 0, requests: int = 1) -> None:
        if not self.weight:
            self.born, self.step = now, -1
        earlier = self.weight * math.exp2((self.seen - now) / HALF_LIFE)
        remembered = min(earlier, _LOAD_MEMORY)
        steps = remembered * self.steps_per_request + (step != self.step)
        self.steps_per_request = steps / (remembered + requests)
        self.weight, self.seen, self.step = earlier + requests, now, step

    def inherit(self, other: "Usage") -> None:
        self.born, self.seen, self.step = other.born, other.seen, other.step
        self.weight, self.steps_per_request = other.weight, other.steps_per_request

    def rate(self, now: int, most: float = 1) -> float:
        """The share of the next requests that can be expected here, up to `most`.

        That is their share between its first and its last request, times the chance that they have
        not stopped coming. A silence counts for more after few requests than after many.
        """
        if self.weight <= 0:
            return 0
        share = min(self._share(), most)
        overdue = min(share * (now - self.seen), _LONG_OVERDUE)
        return share / (1 + math.expm1(overdue) / self.weight)

    def overdue(self, now: int) -> float:
        """How many requests would have come here since the last, at their earlier rate."""
        return min(self._share(), 1) * (now - self.seen)

    def _share(self) -> float:
        """Of all the requests between its first and its last."""
        first_counts = math.exp2(-max(self.seen - self.born, _LEAST_AGE) / HALF_LIFE)
        requests_seen = HALF_LIFE / math.log(2) * (1 - first_counts)
        return max(self.weight - first_counts, 0) / requests_seen


class Forecast:
    """How many more requests a shared prefix gets, once it has had some."""

    MOST, _MEMORY = 10, 200

    def __init__(self) -> None:
        self._reached = [0.0] * (self.MOST + 1)
        """For each number of requests, how many prefixes have lately had that many."""

    def note(self, requests: int) -> None:
        if requests <= self.MOST:
            self._reached[requests] += 1
            if self._reached[requests] > self._MEMORY:
                self._reached = [each / 2 for each in self._reached]

    def more_requests(self, usage: Usage) -> float:
        """The average of what the prefixes that had as many requests went on to get.

        That average includes one made-up prefix, which got twice as many again. It decides while
        few real ones have been seen.
        """
        requests = max(2, round(usage.weight))
        if requests >= self.MOST:
            return requests
        later = sum(self._reached[requests + 1 :]) + requests * self._reached[self.MOST]
        return (later + 2 * requests) / (self._reached[requests] + 1)
