"""Deciding each request's hit, and turning a step's hits into one set of orders.

In each step, the engine calls `match` for the requests that it considers, `admit` for those that it
takes, and then `orders`. A step's `report` may come after later steps have been ordered.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence

from prefixstore.control.tickets import EngineFacts
from prefixstore.learning.avoidable import AvoidableTokens
from prefixstore.learning.learned import NAME
from prefixstore.learning.learner import Learner
from prefixstore.learning.log_advice import LogAdvice
from prefixstore.learning.recent import Recent
from prefixstore.log import log
from prefixstore.runtime.candidates import Candidates, find_candidates
from prefixstore.runtime.captures import Captures
from prefixstore.runtime.catalog import Catalog, Entry
from prefixstore.runtime.eligibility import ADVICE, Miss, Wait, bar
from prefixstore.runtime.loads import Loads
from prefixstore.runtime.mixed_steps import WHY as WHY_MIXED
from prefixstore.runtime.mixed_steps import MixedSteps
from prefixstore.runtime.prefills import CANNOT_PAUSE, Prefills
from prefixstore.runtime.request import Request
from prefixstore.runtime.stalls import Stalls
from prefixstore.runtime.telemetry import Telemetry
from prefixstore.runtime.ticket_desk import TicketDesk
from prefixstore.runtime.trials import Trials
from prefixstore.runtime.trust import Trust
from prefixstore.store.records import revised_state
from prefixstore.transfer.orders import Orders, PageCopy, Report, Slot, Started, why_no_device_tier
from prefixstore.transfer.plan import CopyPlanner, Injection, Step

# A hit that leaves fewer has little more to gain, so no time is spent on advice for it.
_FEW_TOKENS = 48
_MOST_KEPT_OUT = 3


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
        user_header: bytes = b"",
    ) -> None:
        """The learner runs if the workers have memory for it. `secret` goes into its ids, and
        `user_header` is what the chat template writes before a user's words."""
        self._catalog, self._ranks = catalog, len(workers)
        self._caching = caching = engine.caching
        self._stalls = Stalls(clock)
        self._planner = CopyPlanner(engine.fingerprint.groups, block_sizes)
        self.loads = Loads(workers, catalog, load_timeout, clock)
        self._captures = Captures(self._planner, len(workers))
        self.prefills, self.trials = prefills, Trials(prefills)
        self.requests = prefills.requests
        self.tickets = TicketDesk(self._captures, self.trials, clock)
        self.residency = self.loads.residency
        self.trust = Trust(clock)
        bus, fingerprint = workers[0].tokens_per_byte, engine.fingerprint
        self._groups, self._tokens_per_byte = fingerprint.groups, bus
        self._block = fingerprint.block_size
        self._split_block = caching.block if fingerprint.recurrent else 0
        wants_to_learn = self.residency.capacity["learned"] > 0
        learns = wants_to_learn and prefills.is_on
        recent = self._recent = Recent(learns, user_header)
        self._mixed_steps = MixedSteps() if workers[0].adapters_leak else None
        self.learner: Learner | None = None
        if learns:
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
            prefills,
            why_no_device_tier(workers),
            clock,
        )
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

    def needs_adapter(self, request: Request) -> bool:
        """Whether it is worth finding the digest of this request's adapter."""
        return request.is_own or self._catalog.has_adapters or self.learner is not None

    def take_as_own(self, name: str, salt: str, tokens: bytes, is_text: bool) -> None:
        """For a request with one of our salts."""
        self.requests[name].is_own = True
        self.tickets.arrive(name, salt, tokens, is_text)

    def doubts_cache(self, request: Request) -> bool:
        """Whether the blocks that vLLM's cache has for this request may be wrong."""
        return self._mixed_steps is not None and self._mixed_steps.doubts_cache(request)

    def likely_hit(self, request: Request, attention: int) -> Entry | None:
        """The state that `match` would most likely offer, if vLLM holds so many tokens of the
        request's attention. Nothing is claimed or loaded."""
        if request.is_own:
            self.trials.begin(request)
        usable = self._candidates(request).usable(attention)
        return None if isinstance(usable, Miss) else usable[0]

    def match(self, request: Request) -> Entry | Miss | Wait:
        """The engine may ask many times and drop any offer, so nothing is counted here."""
        if not self.step_begun:
            self.step_begun = True
            self._between_steps()
        if self._stalls.last_offer is not None:
            self._stalls.pass_over()
        request.is_tainted = self.doubts_cache(request) and request.reach() > 0
        verdict = self._without_looking(request) or bar(request.traits) or self._look_up(request)
        request.verdict = verdict
        if isinstance(verdict, Entry):
            self._stalls.last_offer = request
        return verdict

    def admit(self, name: str, prompt_length: int, external: int) -> None:
        """The engine has given the request blocks, and takes `external` tokens from us. One that
        skips caches is admitted even if it was told to wait, before we had read it."""
        request = self.requests[name]
        request.prompt_length = prompt_length
        verdict, request.supplied = request.verdict, external
        if external and not (
            isinstance(verdict, Entry) and verdict.length == request.local + external
        ):
            raise RuntimeError("vLLM took part of a state, which is valid only as a whole.")
        self.prefills.note_admission(request)
        if request.is_own:
            self._captures.admit(name)
        if self._stalls.last_offer is request:
            self._stalls.last_offer = None

    def orders(self, step: Step) -> Orders:
        if not self.step_begun:
            self._between_steps()
        copies = self._take_in(step) if step.admitted else []
        orders = self.loads.take_orders()
        orders.inject, orders.idle = copies, not step.tokens
        if copies:
            self._count_crossings(orders)
        self._stalls.end_step(orders.idle)
        self._restart(self._stalls.stuck_among(self.prefills.chunks.values(), step))
        if self._mixed_steps is not None:
            self._distrust(self._mixed_steps.wronged(self.requests[name] for name in step.tokens))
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

    def finish(self, name: str) -> None:
        if (request := self.requests.pop(name, None)) is None:
            return
        self.telemetry.has_news = True  # this may be the last step for long
        self.loads.release(request)
        if request.is_own:
            self.trials.finish(name)
            self._captures.finish(name)
        elif request.pause and self.learner is not None:
            self.learner.lessons.end(request)

    def reset(self) -> None:
        """Forget all that came from clients' requests. Callers reset caches after changing weights,
        but also to sleep, so stored states hit again once the weights have been looked at."""
        self._weights_in_doubt = True
        self._recent.clear_all()
        if self.learner is not None:
            self.learner.forget_all()

    def stop_hits(self) -> None:
        if not self._weights_changed:
            log.warning("prefixstore: no more hits. %s", ADVICE[Miss.WEIGHTS_CHANGED])
        self._weights_changed = True
        self._captures.refuse_all(ADVICE[Miss.WEIGHTS_CHANGED])

    def _restart(self, stuck: list[Request]) -> None:
        self.prefills.stuck = stuck
        for request in stuck:
            if self.learner is not None:
                self.learner.distrust(request)
            request.checkpoint = 0

    def _distrust(self, wronged: list[Request]) -> None:
        for request in wronged:
            self._captures.interrupt(request.id, WHY_MIXED)
            if self.learner is not None:
                self.learner.distrust(request)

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

    def _take_in(self, step: Step) -> list[PageCopy]:
        """Count the step's new requests, and plan their copies. That is quicker once a step than in
        each of vLLM's hooks."""
        admitted = [self.requests[name] for name in step.admitted]
        self._count([each for each in admitted if not each.is_counted], step)
        hits: dict[Entry, list[Request]] = defaultdict(list)
        for request in admitted:
            if request.supplied and isinstance(request.verdict, Entry):
                hits[request.verdict].append(request)
        injections = []
        for entry, requests in hits.items():
            source = self._source(entry, len(requests))
            injections += [
                Injection(source, entry.length, r.local, step.tokens[r.id], step.tables(r.id))
                for r in requests
            ]
        for request in admitted:
            self.loads.release(request)
            request.stop_waiting()
        return self._planner.injection(injections)

    def _count_crossings(self, orders: Orders) -> None:
        size = sum(self._groups[c.group].page_bytes for c in orders.inject if c.tier != "device")
        size += sum(source.size for source, _ in orders.promote)
        if size:
            self.telemetry.count_crossings(size * self._tokens_per_byte)

    def _count(self, requests: list[Request], step: Step) -> None:
        clients = []
        for request in requests:
            request.is_counted, request.cached = True, step.admitted[request.id]
            if request.supplied:
                request.is_split = self._is_split(request.cached, request.length)
            if request.is_own:
                self.trials.admit(request)
                self.telemetry.count_own(request, self.trials.is_check(request.id))
            else:
                clients.append(request)
        for part in (self.telemetry, self.advice, self.avoidable, self.learner):
            if part is not None:
                part.count(clients)

    def _without_looking(self, request: Request) -> Miss | Wait | None:
        """The verdict, if it does not depend on the request's tokens."""
        if request.is_own:
            self.trials.begin(request)
        elif self.trust.doubt:
            return self.trust.refusal()
        if self._weights_changed:
            self._captures.refuse_all(ADVICE[Miss.WEIGHTS_CHANGED])
            return Miss.WEIGHTS_CHANGED
        if request.is_own and request.id in self._captures:
            self._captures.begin(request.id, request.traits)
            return Miss.OPTED_OUT  # a capture checks the weights itself
        # vLLM never lets a request that skips caches wait.
        if (self._weights_in_doubt or self._checks_awaited) and not request.traits.skips_cache:
            return Wait.WEIGHTS
        if request.is_offer_withdrawn:
            self.loads.release(request)
            return Miss.UNSCHEDULABLE
        return None

    def _candidates(self, request: Request) -> Candidates:
        return find_candidates(request, self._catalog, self.learner, self._caching)

    def _look_up(self, request: Request) -> Entry | Miss | Wait:
        candidates = self._candidates(request)
        if self._must_flush(candidates.stored):
            return Wait.FLUSH
        found, stored = candidates.usable(request.local), candidates.longest_stored
        if self.learner is not None and not request.is_own:
            if self.learner.observe(request, () if isinstance(found, Miss) else found, stored):
                self.loads.release(request)
                return Wait.LESSON
        elif not request.is_own and (not stored or request.length - stored >= _FEW_TOKENS):
            self.avoidable.observe(request)
        verdict = self._claim(request, found) if isinstance(found, list) else found
        if self.prefills.by_next_hash and not (request.is_own or isinstance(verdict, Wait)):
            served = max(request.local, verdict.length if isinstance(verdict, Entry) else 0)
            if self.prefills.waits_for_sibling(request, served):
                return Wait.SIBLING
        return verdict

    def _claim(self, request: Request, entries: list[Entry]) -> Entry | Miss | Wait:
        """The longest of these that suits the request."""
        if request.kept_out >= _MOST_KEPT_OUT:
            return Miss.UNSCHEDULABLE
        if request.elsewhere and not (
            entries := [each for each in entries if each.length >= request.elsewhere]
        ):
            return Miss.OTHER_CONNECTOR
        return self.loads.claim(request, entries)

    def _must_flush(self, entries: Sequence[Entry]) -> bool:
        """Whether one of these has new bytes. Learned states may come from the old ones too."""
        for entry in entries:
            if self._injected.get(revised_state(entry.revision), entry.revision) != entry.revision:
                self._injected.clear()
                if self.learner is not None:
                    self.learner.forget_all()
                return True
        return False

    def _source(self, entry: Entry, hits: int) -> Slot:
        """Call while all of the step's hits still have their claims."""
        if entry.name != NAME:
            self._injected[revised_state(entry.revision)] = entry.revision
            self.residency.use(entry.revision, hits)
        slot = self.residency.ready(entry.revision)
        assert slot is not None
        return self.loads.source(slot)
