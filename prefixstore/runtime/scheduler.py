"""Deciding each request's hit, and turning a step's hits into one set of orders.

In each step, the engine calls `match` for the requests that it considers, `admit` for those that it
takes, and then `orders`. A step's `report` may come after later steps have been ordered.
"""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from prefixstore.control.tickets import SALT_PREFIX, EngineFacts
from prefixstore.log import log
from prefixstore.runtime.captures import Captures
from prefixstore.runtime.catalog import Catalog, Entry
from prefixstore.runtime.eligibility import ADVICE, Miss, Traits, Wait, bar
from prefixstore.runtime.learner import Learned, Learner
from prefixstore.runtime.loads import Loads
from prefixstore.runtime.log_advice import LogAdvice
from prefixstore.runtime.telemetry import Telemetry
from prefixstore.runtime.ticket_desk import TicketDesk
from prefixstore.runtime.trials import Trials
from prefixstore.runtime.trust import Trust
from prefixstore.store.records import pack_tokens, revised_state, token_array
from prefixstore.transfer.orders import Orders, Report, Slot, Started
from prefixstore.transfer.plan import Injection, Planner, Step


class Request(NamedTuple):
    id: str
    tokens: Sequence[int]
    """Those of its prompt."""
    length: int
    """With the tokens generated before a preemption."""
    traits: Traits
    local: int = 0
    """Tokens that the engine's own cache holds."""


class _Offer(NamedTuple):
    entry: Entry
    local: int
    length: int
    learned: Learned | None = None


class Scheduler:
    def __init__(
        self,
        catalog: Catalog,
        engine: EngineFacts,
        workers: Sequence[Started],
        block_sizes: Sequence[int],
        load_timeout: float,
        clock: Callable[[], float] = time.monotonic,
        own_block: int = 0,
        secret: str = "",
    ) -> None:
        """`own_block` is the size of the blocks that vLLM caches, or 0 if it caches none.

        The learner runs if the workers have memory for it. `secret` goes into its states' ids.
        """
        self._catalog, self._ranks = catalog, len(workers)
        self._planner = Planner(engine.fingerprint.groups, block_sizes)
        self.loads = Loads(workers, catalog, load_timeout, clock)
        self._captures = Captures(self._planner, len(workers))
        self.trials = Trials(engine, clock)
        self.tickets = TicketDesk(self._captures, self.trials, clock)
        self.residency = self.loads.residency
        self.learner: Learner | None = None
        self.trust = Trust(clock)
        self._split_block = own_block if engine.fingerprint.recurrent else 0
        if room := min(worker.capacity.get("learned", 0) for worker in workers):
            self.learner = Learner(
                self.tickets, engine.fingerprint, room, own_block, load_timeout, secret, clock
            )
        self.advice = LogAdvice(catalog, learns=self.learner is not None)
        self.telemetry = Telemetry(catalog, self.residency, self.learner, self.trust, self.advice)
        self._own: set[str] = set()
        """Requests of our own commands."""
        self._verdicts: dict[str, _Offer | Miss] = {}
        self._accepted: dict[str, _Offer] = {}
        self._injected: dict[str, str] = {}
        """The revision of each state that blocks in the engine's own cache may come from."""
        self.step_begun = False
        self._weights_changed = False
        self._weights_in_doubt = False
        self._checks_awaited = 0

    @property
    def awaits_workers(self) -> bool:
        """Whether steps must go on with no request, so that the workers can report."""
        return self._captures.awaits_workers

    def is_own(self, request: str) -> bool:
        return request in self._own

    def needs_adapter(self, request: str) -> bool:
        """Whether it is worth finding the digest of this request's adapter."""
        has_ticket = request in self._captures or request in self.trials
        return has_ticket or self._catalog.has_adapters or self.learner is not None

    def match(self, request: Request) -> Entry | Miss | Wait:
        """The engine may ask many times and drop any offer, so nothing is counted here."""
        if not self.step_begun:
            self.step_begun = True
            self._between_steps()
        verdict = self._decide(request)
        if isinstance(verdict, Learned):
            self._verdicts[request.id] = _Offer(
                verdict.entry, request.local, request.length, verdict
            )
            return verdict.entry
        if isinstance(verdict, Entry):
            self._verdicts[request.id] = _Offer(verdict, request.local, request.length)
        elif isinstance(verdict, Miss):
            self._verdicts[request.id] = verdict
        else:
            self._verdicts.pop(request.id, None)
        return verdict

    def admit(self, request: str, external: int, resumed: bool = False) -> None:
        """The engine has given the request blocks, and takes `external` tokens from us."""
        self._captures.admit(request)
        verdict = self._verdicts.pop(request, None)
        if isinstance(verdict, _Offer) and external:
            if verdict.local + external != verdict.entry.length:
                raise RuntimeError("vLLM took part of a state, which is valid only as a whole.")
            self._accepted[request] = verdict
        else:
            self.loads.release(request)
        if verdict is None or resumed:
            return
        if request in self._own:
            self.trials.admit(request, external, verdict if isinstance(verdict, Miss) else None)
        elif isinstance(verdict, _Offer):
            # With no external tokens, vLLM's cache or another connector held the whole prefix.
            block, start = self._split_block, verdict.entry.length
            is_split = bool(external and block and start // block < (verdict.length - 1) // block)
            self.telemetry.hit(verdict.entry.name, external, is_split)
            self.advice.hit(is_split)
            if verdict.learned is not None:
                verdict.learned.hits += 1
                verdict.learned.tokens_saved += external
        else:
            self.telemetry.miss(verdict)
            self.advice.miss(verdict)

    def orders(self, step: Step) -> Orders:
        if not self.step_begun:
            self._between_steps()
        injections = self._injections(step)
        orders = self.loads.take_orders()
        orders.idle = not step.tokens
        orders.inject = self._planner.injection(injections) if injections else []
        self._captures.order(step, orders)
        self.trials.order(step)
        # Only once a request is looked up: until then a sleeping engine's weights may be unmapped.
        if self._weights_in_doubt and self.step_begun:
            orders.check_weights = True
            self._weights_in_doubt = False
            self._checks_awaited += self._ranks
        self.step_begun = False
        return orders

    def report(self, report: Report) -> None:
        self._checks_awaited -= report.weights_checked
        if report.weights_changed:
            self.stop_hits()
        for loaded in report.loaded:
            self.loads.acknowledge(loaded)
        for captured in report.captured:
            self._captures.receive(captured)
        self.telemetry.timings(report)

    def finish(self, request: str) -> None:
        self._verdicts.pop(request, None)
        self._own.discard(request)
        if self.learner is not None:
            self.learner.finish(request)
        self.trials.finish(request)
        self.loads.release(request)
        self._captures.finish(request)

    def doubt_weights(self) -> None:
        """Callers reset caches after changing weights, but also to sleep. So look, then go on."""
        self._weights_in_doubt = True

    def stop_hits(self) -> None:
        if not self._weights_changed:
            log.warning("prefixstore: no more hits. %s", ADVICE[Miss.WEIGHTS_CHANGED])
        self._weights_changed = True
        self._captures.refuse_all(ADVICE[Miss.WEIGHTS_CHANGED])

    def _between_steps(self) -> None:
        self.tickets.expire()
        self.loads.follow_catalog()
        self.loads.place_fetched()

    def _decide(self, request: Request) -> Entry | Learned | Miss | Wait:
        if (salt := request.traits.salt) and salt.startswith(SALT_PREFIX):
            self._own.add(request.id)
            self.trials.disguise(request.id, request.traits)
        elif self.trust.doubt:
            return self.trust.refusal()
        if self.trials.must_wait(request.id) and not request.traits.skips_cache:
            return Wait.TRIAL
        if self._weights_changed:
            self._captures.refuse_all(ADVICE[Miss.WEIGHTS_CHANGED])
            return Miss.WEIGHTS_CHANGED
        if request.id in self._captures:  # a capture checks the weights itself
            self._captures.begin(request.id, request.traits)
            return Miss.OPTED_OUT
        # vLLM never lets a request that skips caches wait.
        if (self._weights_in_doubt or self._checks_awaited) and not request.traits.skips_cache:
            return Wait.WEIGHTS
        learner = None if request.id in self._own or bar(request.traits) else self.learner
        tokens = request.tokens if learner is None else token_array(request.tokens)
        found = self._catalog.lookup(tokens, request.length, request.traits)
        if learner is not None:
            registered = 0 if isinstance(found, Miss) else found[0].length
            asked = (request.id, pack_tokens(tokens), request.length, request.traits)
            if learned := learner.match(*asked, registered, request.local):
                self.loads.release(request.id)
                return learned
            found = Miss.NO_MATCH if found is Miss.NO_STATES else found
        if isinstance(found, Miss):
            return found
        for entry in found:
            if self._injected.get(revised_state(entry.revision), entry.revision) != entry.revision:
                self._injected.clear()
                return Wait.FLUSH
        return self.loads.claim(request.id, found)

    def _injections(self, step: Step) -> list[Injection]:
        injections: list[Injection] = []
        sources: dict[str, Slot] = {}
        for request, (entry, local, _, learned) in self._accepted.items():
            if learned is not None:
                sources[entry.revision] = learned.slot
            else:
                self.residency.use(entry.revision)
            if entry.revision not in sources:
                sources[entry.revision] = self.loads.source(entry)
                self._injected[revised_state(entry.revision)] = entry.revision
            source, tables = sources[entry.revision], step.tables(request)
            injections.append(Injection(source, entry.length, local, step.tokens[request], tables))
        for request in self._accepted:
            self.loads.release(request)
        self._accepted.clear()
        return injections
