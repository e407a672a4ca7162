"""A router knows vLLM's cache from its KV events, so they must tell of all that we change."""

import random
from collections import Counter
from contextlib import closing
from dataclasses import replace

import pytest

from engines import tokens, vllm_is_before

if vllm_is_before(36):
    pytest.skip("an engine with no model needs vLLM 0.36 or later", allow_module_level=True)

from modelless import ModellessEngine, Setup
from oracle import Oracle
from random_runs import REQUESTS_IN_A_RUN, Traffic
from vllm.distributed.kv_events import AllBlocksCleared, BlockStored, NullEventPublisher
from vllm.v1.core.kv_cache_utils import get_block_hash, get_group_id, maybe_convert_block_hash

from prefixstore.compat import scheduling
from prefixstore.compat.engine import OwnCache

pytestmark = [pytest.mark.engine, pytest.mark.latest]
BLOCK = 128
# The cache is so small that requests are preempted, and the bus so fast that short states pay.
CROWDED = Setup(
    block=BLOCK,
    connector=True,
    learn=True,
    kv_events=True,
    pages=40,
    step_tokens=300,
    slots=16,
    policy="priority",
    reserves_whole_prompt=False,
    bus_bytes_a_second=1e13,
)
SETUPS = {
    "whole blocks": CROWDED,
    "match unit, asynchronous": replace(CROWDED, unit=16, is_async=True),
    "sliding window": replace(CROWDED, recurrent_groups=0, window=200),
}
SEEDS = range(2)
PROMPT = tokens(2 * BLOCK + 50, "registered")


class WrongIndexError(Exception):
    """The events and the cache disagree."""


class Index(NullEventPublisher):
    """Takes the publisher's place, and keeps what a router would."""

    def __init__(self):
        super().__init__()
        # vLLM may cache one hash in several blocks, and sends an event for each.
        self.copies = Counter()
        self.partial_blocks = 0

    def publish(self, batch):
        for event in batch.events:
            if isinstance(event, AllBlocksCleared):
                self.copies.clear()
                continue
            keys = [(event.group_idx, each) for each in event.block_hashes]
            if isinstance(event, BlockStored):
                self.copies.update(keys)
                self.partial_blocks += event.block_size < BLOCK
            else:
                self.copies.subtract(keys)
        self.copies = Counter({key: count for key, count in self.copies.items() if count})


def held_by(pool):
    """The same, read from the pool. Under the match unit, a block can have several hashes."""
    keys = [block.block_hash for block in pool.blocks if block.block_hash is not None]
    keys += [key for others in pool.cached_block_hashes_by_block.values() for key in others]
    return Counter(
        (get_group_id(key), maybe_convert_block_hash(get_block_hash(key))) for key in keys
    )


class IndexedEngine(Oracle):
    """Compares the index with the pool whenever vLLM has published its events."""

    def __init__(self, setup):
        super().__init__(setup)
        self.index = self.scheduler.kv_event_publisher = Index()
        self.pool = self.scheduler.kv_cache_manager.block_pool

    def _take_output(self, scheduled, output):
        super()._take_output(scheduled, output)
        listed, held = self.index.copies, held_by(self.pool)
        if listed != held:
            stale, unlisted = (listed - held).total(), (held - listed).total()
            raise WrongIndexError(f"{stale} stale and {unlisted} unlisted in step {self.steps}")


def run_random_traffic(setup, seed):
    """Meanwhile, one prompt is built again and again. Returns counts of what happened."""
    with closing(IndexedEngine(setup)) as engine:
        traffic, tickets = Traffic(random.Random(seed), engine, 6 * BLOCK), []
        while traffic.sent < REQUESTS_IN_A_RUN or not engine.is_idle:
            traffic.before_step()
            if traffic.sent > 25 * len(tickets):
                tickets.append(engine.build(PROMPT))
                engine.register("rebuilt", PROMPT, build=len(tickets))
                engine.add(PROMPT + tokens(BLOCK, "question"))
            engine.step()
        builds = [engine.parts.tickets.wait(each.salt, 0) for each in tickets]
    return engine.counts + Counter(
        {
            "builds": sum(not each.answer.error for each in builds),
            "preemptions": engine.preemptions,
            "partial blocks": engine.index.partial_blocks,
        }
    )


@pytest.mark.parametrize("setup", SETUPS.values(), ids=SETUPS)
def test_events_describe_the_cache_through_hits_pauses_builds_and_preemptions(setup):
    seen = sum((run_random_traffic(setup, seed) for seed in SEEDS), Counter())
    # Each learned state is taken at a pause.
    for chance in ("stored hits", "learned hits", "states learned", "builds", "preemptions"):
        assert seen[chance] >= 3, chance
    assert bool(seen["partial blocks"]) == bool(setup.unit)


def rebuild_a_state_in_use(engine):
    for build in (1, 2):
        engine.register("rebuilt", PROMPT, is_loaded=True, build=build)
        engine.add(PROMPT + tokens(2 * BLOCK, "question"), reply=tokens(BLOCK, "reply"))
        for _ in range(8):
            engine.step()
    engine.run()


def preempt_a_request_that_is_already_in_the_step(engine):
    """The cache cannot hold both, and vLLM schedules the less urgent one first."""
    for priority in (1, 0):
        engine.add(tokens(25 * BLOCK, priority), priority=priority)
        engine.step()
    engine.run()


# Where we evict vLLM's blocks ourselves, and what makes us do so.
EVICTIONS = {
    "forget": (OwnCache, rebuild_a_state_in_use),
    "evict_unwritten_blocks": (scheduling, preempt_a_request_that_is_already_in_the_step),
}


def provoke_eviction(name, unit, monkeypatch, loses_events=False):
    """Returns how many hashes it took out of vLLM's cache."""
    owner, provoke = EVICTIONS[name]
    evict, evicted = getattr(owner, name), Counter()

    def watched(*arguments):
        held, queued = held_by(engine.pool), len(engine.pool.kv_event_queue)
        evict(*arguments)
        evicted.update(held - held_by(engine.pool))
        if loses_events:
            del engine.pool.kv_event_queue[queued:]

    monkeypatch.setattr(owner, name, watched)
    with closing(IndexedEngine(replace(CROWDED, unit=unit, threshold=BLOCK))) as engine:
        provoke(engine)
    return evicted.total()


@pytest.mark.parametrize("unit", [None, 16])
@pytest.mark.parametrize("name", EVICTIONS)
def test_events_tell_of_our_own_evictions(name, unit, monkeypatch):
    assert provoke_eviction(name, unit, monkeypatch) > 0


@pytest.mark.parametrize("name", EVICTIONS)
def test_the_comparison_finds_an_eviction_that_sends_no_event(name, monkeypatch):
    with pytest.raises(WrongIndexError, match=r"^[1-9]\d* stale and 0 unlisted"):
        provoke_eviction(name, None, monkeypatch, loses_events=True)


def reported_on_reuse(setup):
    """What a router learns from a request that hits vLLM's cache and asks for a full report."""
    document = tokens(3 * BLOCK + 20, "document")
    with closing(ModellessEngine(setup)) as engine:
        if setup.connector:  # a state of over a block changes how vLLM looks every request up
            engine.register("unrelated", PROMPT, is_loaded=True)
        engine.add(document)
        engine.run()
        index = engine.scheduler.kv_event_publisher = Index()
        engine.add(document, extra_args={"kv_cache_report_mode": "full"})
        engine.run()
    return set(index.copies)


def test_a_request_that_asks_for_a_full_report_gets_the_same_as_on_stock():
    on_stock = reported_on_reuse(replace(CROWDED, connector=False, learn=False))
    assert on_stock
    assert reported_on_reuse(replace(CROWDED, learn=False)) == on_stock
