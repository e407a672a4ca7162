"""A model of an engine around the runtime: a scheduler that drops offers, aborts and preempts, and
workers whose disks are slow and whose reports come some steps late, as under async scheduling.

It checks each step's orders against what the workers' memory really holds at that moment.
"""

import itertools
import random
from collections import deque
from dataclasses import dataclass, field

from prefixstore.engine.chunking import SchedulerClass
from prefixstore.engine.eligibility import Traits, Wait
from prefixstore.engine.parts import EngineSettings, make_parts
from prefixstore.engine.scheduler import Scheduler
from prefixstore.engine.states.catalog import LEARNED, Catalog, Entry
from prefixstore.engine.states.copy_plan import Step
from prefixstore.engine.states.listings import Listing, Stored, Update
from prefixstore.engine.view import RequestView
from prefixstore.protocol.orders import Captured, Loaded, Outcome, Report, Started
from prefixstore.protocol.tickets import EngineFacts, Saved, Ticket, ToSpool, is_our_salt
from prefixstore.store.pages import shard_bytes
from prefixstore.store.records import Fingerprint, Group, pack_tokens

BLOCK, STEP_SECONDS, TIMEOUT = 4, 0.1, 2.0
GROUPS = (Group("attention", BLOCK, 256), Group("recurrent", 0, 1024))
ONE_STATE = shard_bytes(GROUPS, BLOCK)


def view_of(name, tokens, traits):
    length = len(tokens)
    return RequestView(name, pack_tokens(tokens), length, length, traits, is_our_salt(traits.salt))


@dataclass
class Worker:
    slots: set = field(default_factory=set)
    """Those whose bytes are whole."""
    buffers: dict = field(default_factory=dict)
    disk: deque = field(default_factory=deque)
    other: list = field(default_factory=list)

    def overwrite(self, slot):
        self.slots = {
            each
            for each in self.slots
            if each.tier != slot.tier or each.end <= slot.offset or each.offset >= slot.end
        }


@dataclass
class Client:
    id: str
    tokens: list
    arrived: float
    traits: Traits
    salt: str | None = None
    waited: float = 0.0
    decision: object = None
    tables: tuple = ()
    computed: int = 0
    pauses: int = 0


class ModelEngine:
    def __init__(
        self,
        seed=0,
        ranks=1,
        device=0,
        host=4 * ONE_STATE,
        lag=0,
        chaos=0.0,
        learned=0,
        bus=0,
        user_header=(),
        adapters_leak=False,
    ):
        self.rng, self.lag, self.chaos = random.Random(seed), lag, chaos
        self.now, self.stalled, self.damaged = 0.0, False, set()
        self.catalog, self.stored = Catalog(), {}
        self.capacity = {"device": device, "host": host, "learned": learned}
        self.running, self.learned = [], []
        self.workers = [Worker() for _ in range(ranks)]
        fingerprint = Fingerprint({}, GROUPS, ranks, BLOCK)
        started = Started(
            fingerprint, self.capacity, tokens_per_byte=bus, adapters_leak=adapters_leak
        )
        settings = EngineSettings(
            EngineFacts(fingerprint, 100, 100),
            [started] * ranks,
            [BLOCK, BLOCK],
            TIMEOUT,
            SchedulerClass(),
            user_header=pack_tokens(user_header),
        )
        self.parts = make_parts(self.catalog, settings, lambda: self.now)
        self.scheduler = Scheduler(self.parts)
        self.waiting, self.served, self.in_flight = [], [], deque()
        self.saving, self.flushes, self.may_switch_off = set(), 0, set()
        self._numbers = itertools.count(1)

    def put(self, name, tokens, pin=False):
        """Each call gives the state other bytes."""
        state, size = f"{tokens}", shard_bytes(GROUPS, len(tokens))
        stored = Stored(f"{state}/{next(self._numbers)}", pack_tokens(tokens), size)
        self.stored[name] = stored
        self.catalog.apply(Update({name: Listing((state,), pin)}, {state: stored}))

    def remove(self, name):
        self.stored.pop(name, None)
        self.catalog.apply(Update({name: None}))

    def submit(self, tokens, capture=False, traits=None):
        client = Client(f"r{next(self._numbers)}", tokens, self.now, traits or Traits())
        if capture:
            ticket = Ticket(ToSpool("build-0"), pack_tokens(tokens))
            client.salt, client.traits = ticket.salt, Traits(ticket.salt)
            self.parts.tickets.file(ticket)
            self.parts.tickets.arrive(client.id, client.salt, ticket.tokens, True)
        self.waiting.append(client)
        return client

    def ask(self, *requests):
        clients = [self.submit(tokens) for tokens in requests]
        self.drain()
        return clients

    def drain(self):
        for _ in range(1000):
            self.step()
            if not (self.waiting or self.running or self.in_flight_work()):
                return
        raise AssertionError("The engine never came to rest.")

    def in_flight_work(self):
        busy = any(w.other or (w.disk and not self.stalled) for w in self.workers)
        return busy or any(report != Report() or clients for report, clients in self.in_flight)

    def resident(self):
        return {slot.revision for slot in self.workers[0].slots}

    def step(self):
        self.now += STEP_SECONDS
        self.scheduler.begin_step()
        self.running = [each for each in self.running if not self._is_aborted(each)]
        tokens = {client.id: self._chunk(client) for client in self.running}
        admitted = self._schedule(tokens)
        begun = {c.id: c.computed for c in admitted}
        self.running += admitted
        tables = {client.id: client.tables for client in self.running}
        orders = self.scheduler.end_step(Step(tokens, tables.get, begun))
        for client in self.running:
            client.computed += tokens[client.id]
            client.pauses += client.computed < len(client.tokens)
        for pages, slot in orders.learn:
            (teacher,) = (c for c in self.running if pages[0][1] in c.tables[pages[0][0]])
            state = self.parts.learner.states.by_id.get(slot.revision)  # unless the next ousted it
            assert not state or state.entry.tokens == pack_tokens(
                teacher.tokens[: teacher.computed]
            )
            self.learned.append(teacher.computed)
        ended = [each for each in self.running if each.computed == len(each.tokens)]
        self.running = [each for each in self.running if each.computed < len(each.tokens)]
        report = Report(weights_checked=orders.check_weights * len(self.workers))
        for rank, worker in enumerate(self.workers):
            self._obey(rank, worker, orders, admitted)
            report = report.merged(self._work(rank, worker))
        self.in_flight.append((report, ended))
        while len(self.in_flight) > self.lag:
            report, finished = self.in_flight.popleft()
            for client in finished:  # vLLM ends requests before it hands over the step's report
                self._finish(client)
            self.scheduler.report(report)
        assert self.parts.captures.awaits_workers or not self.saving
        assert set(self.parts.telemetry.parts_off()) <= self.may_switch_off

    def _is_aborted(self, client):
        if is_aborted := self._unlucky():
            self.scheduler.finish(client.id)
        return is_aborted

    def _chunk(self, client):
        start, is_running = client.computed, client in self.running
        return self.scheduler.cut(client.id, start, len(client.tokens), is_running) - start

    def _schedule(self, scheduled):
        admitted = []
        for client in list(self.waiting):
            if self._is_aborted(client):
                self.waiting.remove(client)
                continue
            view = view_of(client.id, client.tokens, client.traits)
            client.decision = self.scheduler.decide(view)
            if client.decision is Wait.LOAD:
                client.waited += STEP_SECONDS
            self.flushes += client.decision is Wait.FLUSH
            if isinstance(client.decision, Wait):
                continue
            if isinstance(client.decision, Entry):
                if client.decision.name != LEARNED:
                    assert self.stored[client.decision.name].revision == client.decision.revision
                assert pack_tokens(client.tokens).startswith(client.decision.tokens)
            client.computed = getattr(client.decision, "length", 0)
            chunk = self._chunk(client)
            if self._unlucky():  # no blocks are free, so the offer is dropped
                break
            scheduled[client.id] = chunk
            blocks = range(-(-len(client.tokens) // BLOCK))
            client.tables = tuple([next(self._numbers) for _ in blocks] for _ in GROUPS)
            self.scheduler.admit(view, client.computed)
            self.waiting.remove(client)
            admitted.append(client)
            if self.stored and self._unlucky():  # the watcher's thread runs in the middle of a step
                self.remove(self.rng.choice(sorted(self.stored)))
        return admitted

    def _finish(self, client):
        self.served.append(client)
        self.scheduler.finish(client.id)

    def _obey(self, rank, worker, orders, admitted):
        for revision in orders.discard:
            worker.buffers.pop(revision, None)
        worker.disk += orders.fetch
        for slot in orders.load:
            assert slot.end <= self.capacity[slot.tier]
            self._overwrite(worker, slot)
            (worker.other if slot.revision in worker.buffers else worker.disk).append(slot)
        for source, target in orders.promote:
            assert source in worker.slots
            self._overwrite(worker, target)
            worker.slots.add(target)
        written = {}
        for tier, offset, _, blocks in orders.inject:
            (slot,) = (s for s in worker.slots if s.tier == tier and s.offset <= offset < s.end)
            written |= dict.fromkeys(blocks, slot.revision)
        for client in admitted:
            got = {written[block] for table in client.tables for block in table if block in written}
            assert got == (
                {client.decision.revision} if isinstance(client.decision, Entry) else set()
            )
        for capture in orders.capture:
            if not isinstance(capture.target, str):
                assert capture.target.end <= self.capacity[capture.target.tier]
                worker.overwrite(capture.target)
                worker.slots.add(capture.target)
        for _, slot in orders.learn:
            assert slot.end <= self.capacity[slot.tier]
            self._overwrite(worker, slot)
            worker.slots.add(slot)
        worker.other += orders.capture
        self.saving |= {(capture.request, rank) for capture in orders.capture}

    def _overwrite(self, worker, slot):
        for job in (*worker.disk, *worker.other):
            if getattr(job, "tier", None) == slot.tier:
                assert job.end <= slot.offset or job.offset >= slot.end
        worker.overwrite(slot)

    def _work(self, rank, worker):
        report = Report()
        for job in [job for job in worker.other if not self._slow()]:
            worker.other.remove(job)
            if hasattr(job, "pages"):
                self.saving.remove((job.request, rank))
                report.captured.append(Captured(job.request, rank, Saved(b"%d" % rank)))
            else:
                del worker.buffers[job.revision]
                worker.slots.add(job)
                report.loaded.append(Loaded(job.revision))
        while worker.disk and not (self.stalled or self._slow()):
            job = worker.disk.popleft()
            if job.revision in self.damaged or self._unlucky():
                report.loaded.append(Loaded(job.revision, Outcome.FAILED, "a bad chunk"))
            elif job.revision not in (each.revision for each in self.stored.values()):
                report.loaded.append(Loaded(job.revision, Outcome.SUPERSEDED))
            else:
                if hasattr(job, "tier"):
                    worker.slots.add(job)
                else:
                    worker.buffers[job.revision] = job.size
                report.loaded.append(Loaded(job.revision))
        allowed = (self.capacity["device"] + self.capacity["host"]) / 16
        assert len(worker.buffers) <= 1 or sum(worker.buffers.values()) <= allowed
        return report

    def _unlucky(self):
        return self.rng.random() < self.chaos

    def _slow(self):
        return self.rng.random() < 10 * self.chaos
