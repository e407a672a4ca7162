"""Noticing a request that vLLM never schedules because of us, so that it can run as on stock.

vLLM does not say why it leaves a request waiting. But if it merely lacks room, it stops at that
request and runs others. If it goes on to the next in the queue, or runs nothing at all, then our
offer may be in the way. A running request is stuck if vLLM keeps dropping the chunk after a hit or
a pause.
"""

from collections.abc import Callable, Iterable

from prefixstore.runtime.prefills import Chunk
from prefixstore.runtime.request import Request
from prefixstore.transfer.plan import Step

# A request runs as on stock once it is passed over in this many steps in a row, and for this long.
STEPS, SECONDS = 16, 1.0


class Stalls:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self.last_offer: Request | None = None
        """The request that was looked up last, if it has an offer and has not been admitted."""

    def pass_over(self) -> None:
        """vLLM has gone on to another request."""
        request, self.last_offer = self.last_offer, None
        if request is not None:
            self._count(request)

    def stuck_among(self, chunks: Iterable[Chunk], step: Step) -> list[Request]:
        """The running requests that have now been left out for too long."""
        stuck = []
        for chunk in chunks:
            request = chunk.request
            if not (chunk.is_running and (request.supplied or request.paused_at)):
                continue
            had_its_turn = chunk.end > chunk.start or not step.tokens
            if request.id in step.tokens:
                request.passed_over = 0
            elif had_its_turn and self._count(request):
                stuck.append(request)
        return stuck

    def end_step(self, is_idle: bool) -> None:
        if is_idle:
            self.pass_over()
        elif self.last_offer is not None:
            self.last_offer.passed_over, self.last_offer = 0, None

    def _count(self, request: Request) -> bool:
        """Returns whether the request is to run as on stock from now on."""
        now = self._clock()
        if not request.passed_over:
            request.passed_over_since = now
        request.passed_over += 1
        if request.passed_over >= STEPS and now >= request.passed_over_since + SECONDS:
            request.is_offer_withdrawn = True
        return request.is_offer_withdrawn
