"""The scheduler half's decisions, against a model of an engine."""

import random

import pytest

from model_engine import ONE_STATE, STEP_SECONDS, TIMEOUT, ModelEngine
from prefixstore.engine.eligibility import Miss, Traits
from prefixstore.engine.states.catalog import Catalog, Entry
from prefixstore.engine.states.listings import Listing, Stored, Update
from prefixstore.engine.states.residency import Residency
from prefixstore.store.records import pack_tokens


def prefix(name):
    return [ord(name)] * 3


def request(name):
    return [*prefix(name), 1]


def outcomes(clients):
    return [getattr(each.decision, "name", None) for each in clients]


def storm(seed):
    rng = random.Random(seed)
    sizes = {"device": rng.choice([0, 3]) * ONE_STATE, "host": rng.choice([2, 6, 40]) * ONE_STATE}
    engine = ModelEngine(seed, rng.choice([1, 2, 4]), lag=rng.randrange(4), chaos=0.03, **sizes)
    prefixes = {f"{n}-{length}": [n] * length for n in range(20) for length in (2, 5, 11)}
    tickets = []
    for _ in range(400):
        for name in rng.sample(sorted(prefixes), rng.choice([0, 0, 0, 1, 8])):
            engine.put(name, prefixes[name], pin=rng.random() < 0.02)
        if rng.random() < 0.02:
            engine.stalled = not engine.stalled
        for _ in range(rng.randrange(4)):
            tokens = [min(rng.randrange(20), rng.randrange(20))] * rng.randrange(1, 14)
            client = engine.submit(tokens, capture=rng.random() < 0.1)
            tickets += [client] * bool(client.salt)
        engine.step()
    engine.stalled, engine.chaos = False, 0
    engine.drain()
    return engine, tickets


@pytest.mark.parametrize("seed", range(30))
def test_a_storm_with_late_reports_copies_only_right_bytes_and_leaks_nothing(seed):
    engine, tickets = storm(seed)
    assert sum(isinstance(each.decision, Entry) for each in engine.served) > 10
    assert max(each.waited for each in engine.served) <= TIMEOUT + 2 * STEP_SECONDS

    for client in tickets:
        finished, was_served = engine.parts.tickets.wait(client.salt, 0), bool(client.tables)
        ranks = [b"%d" % rank for rank in range(len(engine.workers))] if was_served else []
        assert [shard.checksum for shard in finished.shards] == ranks
        assert finished.answer.retry != was_served

    for name in list(engine.stored):
        engine.remove(name)
    for _ in range(5):
        engine.drain()
    assert engine.parts.telemetry.amounts()["bytes"] == {"disk": 0, "device": 0, "host": 0}
    assert not any(worker.buffers for worker in engine.workers)


def test_the_model_catches_a_runtime_that_offers_a_state_before_it_is_acknowledged(monkeypatch):
    monkeypatch.setattr(Residency, "ready", lambda self, state: self._slots["host"].get(state))
    with pytest.raises((AssertionError, ValueError)):
        storm(0)


@pytest.fixture
def full():
    """Memory holds a and b, and no more."""
    engine = ModelEngine(host=2 * ONE_STATE, ranks=2, lag=1)
    for name in "abcdefg":
        engine.put(name, prefix(name))
    assert outcomes(engine.ask(request("a"), request("b"))) == ["a", "b"]
    return engine


def test_a_stalled_disk_costs_no_state_in_memory_and_only_the_first_requests_wait(full):
    full.stalled, before = True, full.resident()
    first = full.ask(*map(request, "cdeab"))
    later = full.ask(*map(request, "fgab"))
    assert [each.decision for each in (*first[:3], *later[:2])] == [Miss.LOAD_TIMEOUT] * 5
    assert outcomes([*first[3:], *later[2:]]) == ["a", "b", "a", "b"]
    assert [each.waited for each in (*first[3:], *later)] == [0] * 6
    assert full.resident() == before
    full.stalled = False
    full.drain()
    assert outcomes(full.ask(*map(request, "cdefg"))) == list("cdefg")


def test_a_damaged_state_evicts_nothing_and_is_tried_again_after_a_change(full):
    full.damaged, before = {full.stored["c"].revision}, full.resident()
    assert full.ask(request("c"))[0].decision is Miss.DAMAGED
    assert full.resident() == before
    full.damaged = set()
    assert full.ask(request("c"))[0].decision is Miss.DAMAGED
    full.catalog.apply(Update())
    assert outcomes(full.ask(request("c"))) == ["c"]


def test_the_timeout_bounds_a_wait_for_nested_prefixes_as_a_whole():
    engine = ModelEngine(host=20 * ONE_STATE)
    engine.put("in memory", [7] * 2)
    engine.ask([7] * 3)
    for length in (4, 6, 8):
        engine.put(f"on disk {length}", [7] * length)
    engine.stalled = True
    (client,) = engine.ask([7] * 9)
    assert client.decision.name == "in memory"
    assert client.waited == pytest.approx(TIMEOUT, abs=1.5 * STEP_SECONDS)


def test_new_bytes_replace_the_old_and_flush_only_if_the_old_were_used(full):
    full.put("c", prefix("c"))
    full.ask(request("c"))
    assert full.flushes == 0
    full.put("a", prefix("a"))
    (client,) = full.ask(request("a"))
    assert (client.decision.revision, full.flushes) == (full.stored["a"].revision, 1)


def test_a_state_that_prompts_share_has_the_flags_of_those_that_are_left():
    stored, salted = {"s": Stored("s/1", pack_tokens([1, 2]), 9)}, Traits("tenant")
    listings = {"open": Listing(("s",), common=True), "own": Listing(("s",), pin=True)}
    catalog = Catalog([Update(listings, stored)])
    assert [(e.name, e.pin) for e in catalog.lookup(pack_tokens([1, 2, 3]), 3, salted)] == [
        ("own", True)
    ]
    catalog.apply(Update({"open": None}))
    assert catalog.lookup(pack_tokens([1, 2, 3]), 3, salted) is Miss.SALTED
    catalog.apply(Update({"own": None}))
    assert catalog.lookup(pack_tokens([1, 2, 3]), 3, Traits()) is Miss.NO_STATES
    assert catalog.census == Catalog().census
