"""The keeper's decisions, beside engines with no model."""

import itertools
import random
import threading
import time

import pytest

from engines import connector_log
from prefixstore.client.building import service
from prefixstore.client.diagnose.proof import prove_if_needed
from prefixstore.common.errors import PrefixStoreError, RefusedError, UnsupportedError
from prefixstore.engine.trust import PROOF_SECONDS, Untested
from prefixstore.protocol.messages import Ranks
from prefixstore.server.keeper import missing_states, retries
from prefixstore.server.keeper.keeper import Keeper
from prefixstore.server.keeper.retries import Backoff
from prefixstore.server.keeper.roster import Roster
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
    assert two.parts.telemetry._reported_gauges["prompts"] == {"ready": 1, "stale": 0}
    assert (one.cached([1, 2]), two.cached([1, 2])) == (2, 2)


def test_a_prompt_that_keeps_failing_is_logged_once_and_its_edit_is_built_at_once(
    store, monkeypatch
):
    monkeypatch.setattr(retries, "_FIRST_DELAY", 1000)
    monkeypatch.setattr(missing_states, "_REVIEW_SECONDS", 0)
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
    monkeypatch.setattr("prefixstore.server.keeper.roster._LOOK_SECONDS", 0)
    running = [None]
    keeper = keeper_of(store, Balancer(running))
    for number in range(12):
        running[0] = engine = Scripted(store, name=f"weights {number}")
        store_text(store, prompt("p", 1, number))
        keeper.catch_up()
        assert (engine.cached([1, number]), len(keeper._engines)) == (2, 1)
        engine.close()


def test_a_fault_of_the_store_delays_readiness_and_loses_no_prompt(store, monkeypatch):
    def no_room(*arguments):
        raise PrefixStoreError("The disk is full.")

    monkeypatch.setattr(retries, "_FIRST_DELAY", 0)
    store_text(store, prompt("p", 1, 2))
    engine = Scripted(store)
    keeper = keeper_of(store, engine)
    with monkeypatch.context() as broken:
        broken.setattr(service, "rebuild", no_room)
        for _ in range(3):
            keeper.catch_up()
    assert not engine.engine.status().keeper.is_ready
    keeper.catch_up()
    assert (engine.engine.status().keeper.is_ready, engine.cached([1, 2])) == (True, 2)


def test_one_engines_fault_is_logged_once_and_holds_up_no_other(store, monkeypatch):
    def breaks():
        raise PrefixStoreError("The engine is down.")

    monkeypatch.setattr(missing_states, "_REVIEW_SECONDS", 0)
    engines = [Scripted(store, name=str(n), ranks=Ranks(n, n)) for n in range(2)]
    keeper = keeper_of(store, Balancer(engines))
    keeper.catch_up()
    first, second = keeper._engines.values()
    first.missing.build_some = breaks
    store_text(store, prompt("p", 1, 2))
    with connector_log() as log:
        for _ in range(3):
            keeper.catch_up()
    assert engines[second.engine.identity.ranks.overall].cached([1, 2]) == 2
    assert sum("cannot build states" in line for line in log) == 1


def test_a_port_that_is_down_hides_no_engine_behind_another(store):
    class Down(Balancer):
        def aimed_at(self, rank):
            raise PrefixStoreError("No answer from the server.")

    engine = Scripted(store)
    assert len(Roster(store.folder, [Down([engine]), engine]).refresh()) == 1
    with pytest.raises(PrefixStoreError, match="No answer"):
        Roster(store.folder, [Down([engine])]).refresh()


def test_an_engine_that_a_busy_server_turned_away_is_found_later(store):
    def busy(prefills):
        raise RefusedError("Too many requests.", 429)

    engine = Scripted(store, ranks=Ranks(0, 0))
    roster, engine.prefill = Roster(store.folder, [engine]), busy
    with pytest.raises(RefusedError):
        roster.refresh()
    del engine.prefill
    assert len(roster.refresh()) == 1


def test_followed_prompts_that_are_slow_to_fail_let_the_keeper_catch_up(store, tmp_path):
    def fails_slowly(tokens):
        time.sleep(0.3)
        assert len(engine.waves) < 3
        return "No."

    (tmp_path / "p.json").write_text('{"prompt_token_ids": [6, 6]}')
    (manifest := tmp_path / "prefixstore.toml").write_text('[[prompt]]\nfile = "p.json"\n')
    engine = Scripted(store, fails_slowly, follow=str(manifest), follow_interval=0.25)
    keeper_of(store, engine).catch_up()
    assert engine.waves == [[[6, 6]]]


def test_a_proof_that_a_busy_server_cuts_short_is_still_to_come(store):
    def busy(prefills):
        raise RefusedError("Too many requests.", 429)

    frontend = Scripted(store, untested=Untested("9.9", "fatal"))
    engine = frontend.engine
    frontend.prefill = busy
    with pytest.raises(RefusedError):
        prove_if_needed(engine)
    assert engine.status().doubt == "unproved"


def test_fatal_holds_if_the_proof_that_was_expected_never_comes(store):
    frontend = Scripted(store, untested=Untested("9.9", "fatal"))
    assert frontend.engine.status().doubt == "unproved"
    assert frontend.cached([1]) == 0
    frontend.now += PROOF_SECONDS
    with pytest.raises(UnsupportedError, match="untested"):
        frontend.cached([1])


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
