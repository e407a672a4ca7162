"""Noticing an offer that vLLM never takes, so that it can be withdrawn and the request run.

vLLM does not say why it leaves a request waiting. But if it merely lacks room, it stops at that
request and runs others. If it goes on to the next in the queue, or runs nothing at all, then the
offer itself may be in the way.
"""

from collections.abc import Callable

from prefixstore.runtime.request import Request

# An offer is withdrawn once it has been passed over in this many steps in a row, and for this long.
STEPS, SECONDS = 16, 1.0


class Stalls:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self.last_offer: Request | None = None
        """The request that was looked up last, if it has an offer and has not been admitted."""

    def pass_over(self) -> None:
        """vLLM has gone on to another request."""
        request, self.last_offer = self.last_offer, None
        if request is None:
            return
        now = self._clock()
        if not request.passed_over:
            request.passed_over_since = now
        request.passed_over += 1
        if request.passed_over >= STEPS and now >= request.passed_over_since + SECONDS:
            request.is_offer_withdrawn = True

    def end_step(self, is_idle: bool) -> None:
        if is_idle:
            self.pass_over()
        elif self.last_offer is not None:
            self.last_offer.passed_over, self.last_offer = 0, None
