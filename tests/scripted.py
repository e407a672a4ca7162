"""An engine with no model: our real scheduler half and socket, with made-up bytes."""

import itertools
import json
import os
import threading
from contextlib import closing

from model_engine import view_of
from prefixstore.client.building import service
from prefixstore.client.frontends.live_engine import find_engine
from prefixstore.common.errors import RefusedError
from prefixstore.engine.eligibility import Adapter, Traits, Wait
from prefixstore.engine.parts import EngineSettings, make_parts
from prefixstore.engine.scheduler import Scheduler
from prefixstore.engine.socket_handler import SocketHandler
from prefixstore.engine.states.catalog import Entry
from prefixstore.engine.states.copy_plan import Step
from prefixstore.engine.states.watcher import Watcher
from prefixstore.prompts.prompt import Prompt
from prefixstore.protocol.caching import NO_CACHING
from prefixstore.protocol.device_tier import NoDeviceTier
from prefixstore.protocol.listener import Listener
from prefixstore.protocol.messages import Identity
from prefixstore.protocol.orders import Captured, Loaded, Report, Started
from prefixstore.protocol.spool import Spool
from prefixstore.protocol.tickets import EngineFacts, Saved, is_our_salt
from prefixstore.store.pages import shard_bytes
from prefixstore.store.records import Settings, pack_tokens
from prefixstore.store.store import Store
from stores import engine

VOCABULARY = 1000
RUNNING = []
"""Each test's are closed after it."""


class Scripted:
    """It is its own frontend. `during` sees each state's tokens, and may return an error."""

    pools_every_token = is_rust = False

    def __init__(
        self,
        store,
        during=lambda tokens: None,
        name="a",
        host=2**20,
        caching=NO_CACHING,
        untested=None,
        **identity,
    ):
        store.folder.create()
        self.folder, self.during, self.waves, self.now = store.folder, during, [], 0.0
        self.adapter_states = {}
        self.facts = EngineFacts(
            engine(name), max_model_len=100, step_tokens=64, room=host, caching=caching
        )
        fingerprint, capacity = self.facts.fingerprint, {"device": 0, "host": host}
        self.watcher = Watcher(Store(store.path), fingerprint, capacity)
        self.watcher.start()
        workers = [Started(fingerprint, capacity, why_no_device_tier=NoDeviceTier.MAX_MODEL_LEN)]
        settings = EngineSettings(self.facts, workers, [16, 16], 60, untested=untested)
        self.parts = make_parts(self.watcher.catalog, settings, lambda: self.now)
        self.scheduler = Scheduler(self.parts)
        identity = Identity(self.facts, **identity)
        self.listener = Listener(
            store.folder, SocketHandler(self.parts, self.watcher, store.folder, identity)
        )
        self._numbers, self._lock = itertools.count(1), threading.Lock()
        RUNNING.append(self)

    def close(self):
        RUNNING.remove(self)
        self.listener.close()
        self.watcher.close()

    @property
    def engine(self):
        return find_engine(self.folder, self)

    def aimed_at(self, rank):
        return self

    def render(self, body):
        return [1]

    def adapters(self):
        return list(self.adapter_states)

    def prefill(self, prefills):
        if any(token >= VOCABULARY for each in prefills for token in each.tokens):
            raise RefusedError("A token id is out of vocabulary.")
        wave = []
        for tokens, salt, adapter in prefills:
            self.run(tokens, Traits(salt, self.adapter_states.get(adapter, Adapter.NONE)), wave)
        if wave:
            self.waves.append(wave)

    def cached(self, tokens, salt=None):
        """What a client's request of these tokens and one more is given."""
        return self.run([*tokens, 0], Traits(salt), [])

    def run(self, tokens, traits, wave):
        with self._lock:
            scheduler, name = self.scheduler, f"request {next(self._numbers)}"
            if is_our_salt(traits.salt):
                self.parts.tickets.arrive(name, traits.salt, pack_tokens(tokens), True)
            view = view_of(name, tokens, traits)
            while isinstance(decision := self._decide(view), Wait):
                self._step(Step({}, None, {}), tokens, wave)
            saved = decision.length if isinstance(decision, Entry) else 0
            scheduler.admit(view, saved)
            tables = [[next(self._numbers) for _ in tokens[::16]] for _ in range(2)]
            admitted = {name: saved}
            self._step(Step({name: len(tokens) - saved}, lambda _: tables, admitted), tokens, wave)
            scheduler.finish(name)
            self.parts.telemetry.take_news()
            return saved

    def _decide(self, view):
        self.scheduler.begin_step()
        return self.scheduler.decide(view)

    def _step(self, step, tokens, wave):
        orders = self.scheduler.end_step(step)
        report = Report([Loaded(each.revision) for each in (*orders.fetch, *orders.load)])
        for capture in orders.capture:
            wave.append(tokens)
            error, checksum = self.during(tokens) or "", b""
            if isinstance(capture.target, str):
                shard = os.urandom(shard_bytes(self.facts.fingerprint.groups, len(tokens)))
                checksum = Spool(self.folder, capture.target).write(capture.salt, 0, shard)
            report.captured.append(Captured(capture.request, 0, Saved(checksum), error))
        self.scheduler.report(report)


def prompt(name, *tokens, **flags):
    return Prompt(name, json.dumps({"prompt_token_ids": tokens}), **flags)


def register(store, prompts, frontend=None, **options):
    if frontend is None:
        with closing(Scripted(store)) as temporary:
            return register(store, prompts, temporary, **options)
    source = service.OnRunningEngine(frontend.engine)
    return [each.built for each in service.register(store, prompts, Settings(), source, **options)]


def bound(store):
    with store.read() as txn:
        return {b.name: txn.state(b.states[0]).revision for b in txn.bindings()}
