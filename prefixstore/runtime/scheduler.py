"""Deciding each request's hit, and turning a step's hits into one set of orders.

In each step, the engine calls `match` for the requests that it considers, `admit` for those that it
takes, and then `orders`. A step's `report` may come after later steps have been ordered.
"""

import time
from collections.abc import Callable, Collection, Sequence

import msgspec

from prefixstore.control.tickets import EngineFacts
from prefixstore.learning.avoidable import AvoidableTokens
from prefixstore.learning.learned import NAME
from prefixstore.learning.learner import Learner
from prefixstore.learning.log_advice import LogAdvice
from prefixstore.learning.recent import Recent
from prefixstore.log import log
from prefixstore.runtime.captures import Captures
from prefixstore.runtime.catalog import Catalog, Entry, schedulable
from prefixstore.runtime.eligibility import ADVICE, Miss, Request, Wait, bar
from prefixstore.runtime.loads import Loads
from prefixstore.runtime.prefills import CANNOT_PAUSE, Prefills
from prefixstore.runtime.stalls import Stalls
from prefixstore.runtime.telemetry import Telemetry
from prefixstore.runtime.ticket_desk import TicketDesk
from prefixstore.runtime.trials import Trials
from prefixstore.runtime.trust import Trust
from prefixstore.store.records import revised_state
from prefixstore.transfer.orders import Orders, Report, Slot, Started
from prefixstore.transfer.plan import CopyPlanner, Injection, Step

# With these, a stored state is there, and another setting would let the request use it.
_REMEDIABLE = (Miss.SALTED, Miss.OVER_BUDGET, Miss.LOAD_TIMEOUT)
_UNMATCHED = (Miss.NO_STATES, Miss.NO_MATCH)


class _Offer(msgspec.Struct, frozen=True):
    entry: Entry
    local: int
    length: int


class Scheduler:
    def __init__(
        self,
        catalog: Catalog,
        engine: EngineFacts,
        workers: Sequence[Started],
        block_sizes: Sequence[int],
        load_timeout: float,
        prefills: Prefills,
        clock: Callable[[], float] = time.monotonic,
        secret: str = "",
    ) -> None:
        """The learner runs if the workers have memory for it. `secret` goes into its ids."""
        self._catalog, self._ranks = catalog, len(workers)
        self._caching = caching = engine.caching
        self._stalls = Stalls(clock)
        self._planner = CopyPlanner(engine.fingerprint.groups, block_sizes)
        self.loads = Loads(workers, catalog, load_timeout, clock)
        self._captures = Captures(self._planner, len(workers))
        self.prefills, self.trials = prefills, Trials(prefills)
        self.tickets = TicketDesk(self._captures, self.trials, clock)
        self.residency = self.loads.residency
        self.trust = Trust(clock)
        self._block = engine.fingerprint.block_size
        self._split_block = caching.block if engine.fingerprint.recurrent else 0
        wants_to_learn = self.residency.capacity["learned"] > 0
        learns = wants_to_learn and prefills.is_on
        self._recent = recent = Recent(learns)
        self.learner: Learner | None = None
        if learns:
            bus, fingerprint = workers[0].tokens_per_byte, engine.fingerprint
            self.learner = Learner(
                recent, self.residency, bus, prefills, self._planner, fingerprint, caching, secret
            )
        elif wants_to_learn:
            log.warning("prefixstore: %s", CANNOT_PAUSE)
        self.advice = LogAdvice(catalog, wants_to_learn)
        self.avoidable = AvoidableTokens(catalog, recent, wants_to_learn, caching)
        self.telemetry = Telemetry(
            catalog,
            self.residency,
            self.learner,
            self.trust,
            self.advice,
            self.avoidable,
            caching,
            clock,
        )
        self.checkpoints = {} if self.learner is None else self.learner.checkpoints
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

    @property
    def has_long_state(self) -> bool:
        """Whether one of more than a block has ever been on offer."""
        learned = 0 if self.learner is None else self.learner.states.longest
        return learned > self._block or self._catalog.longest > self._block

    def is_own(self, request: str) -> bool:
        return request in self._own

    def needs_adapter(self, request: str) -> bool:
        """Whether it is worth finding the digest of this request's adapter."""
        has_ticket = request in self._captures or request in self.trials
        return has_ticket or self._catalog.has_adapters or self.learner is not None

    def arrive(self, request: str, salt: str, tokens: Sequence[int], is_text: bool) -> None:
        """For a request with one of our salts."""
        self._own.add(request)
        self.tickets.arrive(request, salt, tokens, is_text)

    def match(self, request: Request) -> Entry | Miss | Wait:
        """The engine may ask many times and drop any offer, so nothing is counted here."""
        if not self.step_begun:
            self.step_begun = True
            self._between_steps()
        if self._stalls.last_offer is not None:
            self._stalls.pass_over()
        verdict = self._decide(request)
        if isinstance(verdict, Entry):
            self._verdicts[request.id] = _Offer(verdict, request.local, request.length)
            self._stalls.last_offer = request.id
        elif isinstance(verdict, Miss):
            self._verdicts[request.id] = verdict
        else:
            self._verdicts.pop(request.id, None)
            if verdict in (Wait.LESSON, Wait.SIBLING):
                self.prefills.keep_place(request)
        return verdict

    def admit(self, request: str, external: int, resumed: bool = False) -> None:
        """The engine has given the request blocks, and takes `external` tokens from us."""
        if request in self._own:
            self._captures.admit(request)
        self._stalls.forget(request)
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
            saved = verdict.entry.length if isinstance(verdict, _Offer) and external else 0
            self.trials.admit(request, saved, verdict if isinstance(verdict, Miss) else None)
        elif isinstance(verdict, _Offer):
            # With no external tokens, vLLM's cache or another connector held the whole prefix.
            is_split = bool(external) and self._is_split(verdict.entry.length, verdict.length)
            self.telemetry.hit(verdict.entry.name, external, is_split)
            self.advice.hit()
            if self.learner is not None and verdict.entry.name == NAME:
                self.learner.hit(verdict.entry, external)
        else:
            self.telemetry.miss(verdict)
            self.advice.miss(verdict)

    def orders(self, step: Step) -> Orders:
        if not self.step_begun:
            self._between_steps()
        if step.admitted:
            self._count(step)
        injections = self._injections(step)
        orders = self.loads.take_orders()
        orders.idle = not step.tokens
        self._stalls.end_step(orders.idle)
        orders.inject = self._planner.injection(injections) if injections else []
        self._captures.order(step, orders)
        self.trials.order(step)
        if self.learner is not None:
            self.learner.order(step, orders)
        self.prefills.end_step(step)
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
        self._stalls.forget(request)
        self._recent.sightings.pop(request, None)
        self.prefills.forget(request)
        self.avoidable.finish(request)
        if self.learner is not None:
            self.learner.finish(request)
        self.loads.release(request)
        if request in self._own:
            self._own.remove(request)
            self.trials.finish(request)
            self._captures.finish(request)

    def doubt_weights(self) -> None:
        """Callers reset caches after changing weights, but also to sleep. So look, then go on."""
        self._weights_in_doubt = True

    def stop_hits(self) -> None:
        if not self._weights_changed:
            log.warning("prefixstore: no more hits. %s", ADVICE[Miss.WEIGHTS_CHANGED])
        self._weights_changed = True
        self._captures.refuse_all(ADVICE[Miss.WEIGHTS_CHANGED])

    def _is_split(self, start: int, length: int) -> bool:
        """Whether a hit must pause at the end of the block that it starts in."""
        block = self._split_block
        crosses = block and start // block < (length - 1) // block
        return bool(crosses) and not self._caching.is_one_pass(start, length)

    def _between_steps(self) -> None:
        self.telemetry.begin_step()
        self.tickets.expire()
        self.loads.follow_catalog()
        self.loads.place_fetched()
        if self.learner is not None:
            self.learner.drop_unwanted()

    def _count(self, step: Step) -> None:
        clients = {
            request: each
            for request, each in step.admitted.items()
            if not each.is_resumed and request not in self._own
        }
        for request in self._own.intersection(step.admitted):
            self.telemetry.own_prefill(step.admitted[request], self.trials.is_check(request))
        offers = (offer for request, offer in self._accepted.items() if request in clients)
        hits = [(offer.local, offer.entry.length) for offer in offers]
        self.telemetry.prefills(clients.values(), hits)
        self.avoidable.count(clients)

    def _decide(self, request: Request) -> Entry | Miss | Wait:
        if request.id in self._own:
            self.trials.begin(request.id, request.traits, request.can_pause)
        elif self.trust.doubt:
            return self.trust.refusal()
        if self._weights_changed:
            self._captures.refuse_all(ADVICE[Miss.WEIGHTS_CHANGED])
            return Miss.WEIGHTS_CHANGED
        if request.id in self._own and request.id in self._captures:
            self._captures.begin(request.id, request.traits)
            return Miss.OPTED_OUT  # a capture checks the weights itself
        # vLLM never lets a request that skips caches wait.
        if (self._weights_in_doubt or self._checks_awaited) and not request.traits.skips_cache:
            return Wait.WEIGHTS
        if request.id in self._stalls.withdrawn:
            self.loads.release(request.id)
            return Miss.UNSCHEDULABLE
        return bar(request.traits) or self._look_up(request)

    def _look_up(self, request: Request) -> Entry | Miss | Wait:
        found = self._catalog.lookup(request.tokens, request.length, request.traits)
        registered = found[0].length if isinstance(found, list) else 0
        if isinstance(found, list) and self._must_flush(found):
            return Wait.FLUSH
        is_own, learned = request.id in self._own, None
        if self.learner is not None:
            look_up = self.learner.peek if is_own else self.learner.match
            learned = look_up(request, registered)
        elif not is_own:
            self.avoidable.observe(request, registered)
        if isinstance(learned, Entry):
            found = [learned, *found] if isinstance(found, list) else [learned]
        elif isinstance(learned, Wait):
            self.loads.release(request.id)
            return learned
        elif self.learner is not None and found in _UNMATCHED:
            found = learned or Miss.NO_MATCH  # the learner may know a better reason
        verdict = self._claim(request, found)
        if is_own:
            return verdict
        if isinstance(verdict, Miss) and verdict in _REMEDIABLE:
            self.avoidable.deny(request, verdict)
        if self.prefills.has_siblings and not isinstance(verdict, Wait):
            served = max(request.local, verdict.length if isinstance(verdict, Entry) else 0)
            if self.prefills.waits_for_sibling(request, served):
                return Wait.SIBLING
        return verdict

    def _claim(self, request: Request, found: list[Entry] | Miss) -> Entry | Miss | Wait:
        if isinstance(found, list):
            found = schedulable(found, request.length, self._caching)
        if isinstance(found, list) and request.id in self.prefills.held_up:
            found = [e for e in found if not self._costs_a_step(e, request)] or Miss.EXTRA_PASS
        if isinstance(found, list) and request.elsewhere:
            found = [e for e in found if e.length >= request.elsewhere] or Miss.OTHER_CONNECTOR
        return self.loads.claim(request.id, found) if isinstance(found, list) else found

    def _costs_a_step(self, entry: Entry, request: Request) -> bool:
        """Whether a long prefill would stop at its first block's end for the sake of this hit.

        One that has been held up has no step left to spend on less than a block's tokens.
        """
        saves_little = 0 < entry.length - request.local < self._block
        is_long = request.length - entry.length > self._block
        return saves_little and is_long and self._is_split(entry.length, request.length)

    def _must_flush(self, entries: Sequence[Entry]) -> bool:
        """Whether one of these has new bytes. Learned states may come from the old ones too."""
        for entry in entries:
            if self._injected.get(revised_state(entry.revision), entry.revision) != entry.revision:
                self._injected.clear()
                if self.learner is not None:
                    self.learner.forget_all()
                return True
        return False

    def _injections(self, step: Step) -> list[Injection]:
        injections: list[Injection] = []
        sources: dict[str, Slot] = {}
        for request, offer in self._accepted.items():
            revision, tokens = offer.entry.revision, step.tokens[request]
            if offer.entry.name != NAME:
                self.residency.use(revision)
            if revision not in sources:
                sources[revision] = self._source(offer.entry, sources)
            injections.append(
                Injection(
                    sources[revision], offer.entry.length, offer.local, tokens, step.tables(request)
                )
            )
        for request in self._accepted:
            self.loads.release(request)
        self._accepted.clear()
        return injections

    def _source(self, entry: Entry, in_this_step: Collection[str]) -> Slot:
        if entry.name != NAME:
            self._injected[revised_state(entry.revision)] = entry.revision
        slot = self.residency.ready(entry.revision)
        assert slot is not None  # it is claimed
        return self.loads.source(slot, in_this_step)
