"""The keeper's decisions, beside engines with no model."""

import itertools
import random
import threading

import pytest

from engines import connector_log
from prefixstore.control.messages import Ranks
from prefixstore.errors import RefusedError
from prefixstore.keeper import patience, upkeep
from prefixstore.keeper.keeper import Keeper
from prefixstore.keeper.patience import Backoff
from prefixstore.keeper.roster import Roster
from prefixstore.store.folder import Folder
from scripted import Scripted, prompt, register


class Balancer:
    """A front end for several engines. Unaimed requests go to each in turn."""

    is_rust = False

    def __init__(self, engines, rank=None):
        self._engines, self._rank, self._turns = engines, rank, itertools.cycle(engines)

    def __getattr__(self, name):
        return getattr(self._engines[0], name)

    def aimed_at(self, rank):
        return Balancer(self._engines, rank)

    def prefill(self, prefills):
        if (self._rank or 0) >= len(self._engines):
            raise RefusedError("data_parallel_rank is out of range")
        for each in prefills:
            (next(self._turns) if self._rank is None else self._engines[self._rank]).prefill([each])


def keeper_of(store, frontend):
    return Keeper(Roster(store.folder, [frontend]), threading.Event())


def store_text(store, *prompts):
    with store.write() as txn:
        for each in prompts:
            txn.put_prompt(each)
    store.await_servers()


def test_each_server_on_a_store_builds_what_its_own_settings_lack(store):
    one, two = Scripted(store, name="one"), Scripted(store, name="two")
    keepers = [keeper_of(store, each) for each in (one, two)]
    for keeper in keepers:
        keeper.catch_up()
    register(store, [prompt("p", 1, 2)], one)
    assert two.cached([1, 2]) == 0
    for keeper in keepers:
        keeper.catch_up()
    assert one.waves == two.waves == [[[1, 2]]]
    assert two.runtime.telemetry._reported["prompts"] == {"ready": 1, "stale": 0}
    assert (one.cached([1, 2]), two.cached([1, 2])) == (2, 2)


def test_a_prompt_that_keeps_failing_is_logged_once_and_its_edit_is_built_at_once(
    store, monkeypatch
):
    monkeypatch.setattr(patience, "_FIRST_DELAY", 1000)
    monkeypatch.setattr(upkeep, "_REVIEW_SECONDS", 0)
    store_text(store, prompt("bad", 6, 6), prompt("good", 1, 2))
    engine = Scripted(store, lambda tokens: "No." if tokens == [6, 6] else "")
    keeper = keeper_of(store, engine)
    with connector_log() as log:
        for _ in range(5):
            keeper.catch_up()
    assert sum("Cannot build 'bad'" in line for line in log) == 1
    assert (engine.waves, engine.engine.status().keeper.is_ready) == ([[[6, 6], [1, 2]]], True)
    store_text(store, prompt("bad", 7, 7))
    keeper.catch_up()
    assert engine.cached([7, 7]) == 2


@pytest.mark.parametrize("pools", [False, True])
def test_every_data_parallel_engine_of_a_later_node_builds_into_its_own_memory(
    store, monkeypatch, pools
):
    store_text(store, prompt("p", 1, 2))
    engines = [Scripted(store, ranks=Ranks(3 + n, n), pools=pools) for n in range(3)]
    stranger = Scripted(store, name="another server's")
    monkeypatch.setattr(Folder, "writable", lambda self: False)
    keeper_of(store, Balancer(engines)).catch_up()
    assert [each.cached([1, 2]) for each in (*engines, stranger)] == [2, 2, 2, 0]


def test_the_keeper_outlives_many_restarts_and_keeps_nothing_of_them(store, monkeypatch):
    monkeypatch.setattr("prefixstore.keeper.roster._LOOK_SECONDS", 0)
    running = [None]
    keeper = keeper_of(store, Balancer(running))
    for number in range(12):
        running[0] = engine = Scripted(store, name=f"weights {number}")
        store_text(store, prompt("p", 1, number))
        keeper.catch_up()
        assert (engine.cached([1, number]), len(keeper._wards)) == (2, 1)
        engine.close()


def test_backoff_doubles_and_forgets_what_has_long_been_quiet():
    rng, now = random.Random(0), [0.0]
    backoff, attempts = Backoff(100, lambda: now[0]), 0
    for number in range(20_000):
        now[0] += rng.random()
        backoff.attempted(number)
        if backoff.is_due("stubborn"):
            backoff.attempted("stubborn")
            attempts += 1
        assert len(backoff) < 500
    assert 90 < attempts < 120
