"""Random settings and traffic under the oracle, and a planted fault for each of its checks."""

from collections import Counter

import pytest

from engines import vllm_is_before

if vllm_is_before(36):
    pytest.skip("the oracle needs vLLM 0.36 or later", allow_module_level=True)

import random_runs
from modelless import SwitchedOffError
from oracle import ForbiddenPlaceError, LeftOverError, LostSlotError, OtherSaltError, StuckError
from symbolic_worker import WrongStateError

from prefixstore.engine.eligibility import Wait
from prefixstore.engine.learning.learner import Learner
from prefixstore.engine.learning.places import Places
from prefixstore.engine.scheduler import Scheduler
from prefixstore.protocol.media import Media

pytestmark = [pytest.mark.engine, pytest.mark.latest]
SEEDS = range(150)


def test_random_runs_keep_every_promise():
    total = sum(map(random_runs.run_unless_stock_fails, SEEDS), Counter())
    assert total["runs that stock fails too"] < len(SEEDS) / 20
    hits = ("stored hits", "learned hits", "hits at a user's turn", "hits past an image")
    for chance in (*hits, "waits", "preemptions"):
        assert total[chance] > 200


def _fail(*_, **__):
    raise KeyError


def _follow_as_if_paused(learner, lesson, teacher, reached, *rest, follow=Learner.follow):
    follow(learner, lesson, teacher, lesson.pause, *rest)


PLANTED = {
    "a state is captured before its pause": (
        "prefixstore.engine.learning.learner.Learner.follow",
        _follow_as_if_paused,
        WrongStateError,
    ),
    "salts are ignored": (
        "prefixstore.engine.eligibility.Traits.scope",
        ("", "", ""),
        OtherSaltError,
    ),
    "a state may end at any token": (
        "prefixstore.engine.learning.request_history.places_in",
        lambda *_: Places(step=4),
        ForbiddenPlaceError,
    ),
    "all images look alike": (
        "prefixstore.compat.media_reader.MediaReader._item",
        lambda _, item: Media(item.mm_position.offset, item.mm_position.length, "image", "any"),
        WrongStateError,
    ),
    "a wait keeps no slot": (
        "prefixstore.engine.scheduler.Scheduler._keep_place",
        lambda *_: None,
        LostSlotError,
    ),
    "a load never ends": (
        "prefixstore.engine.states.loads.Loads.claim",
        lambda *_: Wait.LOAD,
        StuckError,
    ),
    "a record outlasts its request": (
        "prefixstore.connector.scheduler_half.SchedulerHalf.on_finished",
        lambda *_: None,
        LeftOverError,
    ),
    "the learner fails": (
        "prefixstore.engine.learning.request_history.RequestHistory.record",
        _fail,
        SwitchedOffError,
    ),
    "no blocks can be kept free": (
        "prefixstore.compat.headroom.Headroom.__init__",
        lambda *_: None + 1,
        SwitchedOffError,
    ),
}


@pytest.mark.parametrize("fault", PLANTED)
def test_the_oracle_finds_a_planted_fault(fault, monkeypatch):
    target, replacement, finding = PLANTED[fault]
    monkeypatch.setattr(target, replacement)
    if finding is ForbiddenPlaceError:  # or the lookup would still refuse such a state
        monkeypatch.setattr("prefixstore.engine.learning.places.GRID", 1)
    with pytest.raises(finding):
        for seed in SEEDS:
            random_runs.run_unless_stock_fails(seed)


def test_the_oracle_finds_a_block_that_is_never_freed(monkeypatch):
    start, finish = random_runs.Oracle.__init__, Scheduler.finish
    engines = []

    def remember(engine, *arguments):
        start(engine, *arguments)
        engines.append(engine)

    def finish_and_take_a_block(runtime, name):
        finish(runtime, name)
        if name == "0":
            engines[-1].scheduler.kv_cache_manager.block_pool.get_new_blocks(1)

    monkeypatch.setattr(random_runs.Oracle, "__init__", remember)
    monkeypatch.setattr(Scheduler, "finish", finish_and_take_a_block)
    with pytest.raises(LeftOverError, match="'blocks': 1"):
        random_runs.run(0)
