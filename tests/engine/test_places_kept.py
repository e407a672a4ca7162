"""No request loses its place or hangs because of us. vLLM's scheduler runs with no model."""

from contextlib import closing
from dataclasses import replace

import pytest

from engines import tokens, vllm_is_before

if vllm_is_before(35):
    pytest.skip("the replay needs vLLM 0.35 or later", allow_module_level=True)

from modelless import ModellessEngine, Setup
from oracle import Oracle
from symbolic_worker import WrongStateError
from vllm.config import LoRAConfig
from vllm.lora.request import LoRARequest

from prefixstore.compat.headroom import Headroom
from prefixstore.compat.request_reader import RequestReader
from prefixstore.engine.eligibility import Adapter
from prefixstore.engine.scheduler import Scheduler
from prefixstore.protocol.caching import Caching

pytestmark = [pytest.mark.engine, pytest.mark.latest]
B, PROMPT = 576, tokens(455, "p")


def ours(setup, learn=False):
    return replace(setup, connector=True, learn=learn)


def steps_before_long_replies(setup, at_once):
    """The most that a first request takes, with as many long replies queued behind them."""
    with closing(ModellessEngine(setup)) as engine:
        shared = PROMPT
        if setup.connector and not setup.learn:
            engine.register("p", PROMPT, is_loaded=True)
            shared = PROMPT + tokens(1000, "document")
        engine.add(PROMPT + tokens(30, "earlier"))
        engine.run()
        first = [engine.add(shared + tokens(30, n), [0] * 50) for n in range(at_once)]
        for number in range(at_once):
            engine.add(tokens(20, f"later {number}"), [0] * 200, priority=9)
        engine.run()
    return max(engine.costs[each.request_id].steps for each in first)


@pytest.mark.parametrize("learn", [False, True])
@pytest.mark.parametrize(
    ("setup", "at_once"),
    [
        (Setup(slots=2), 2),
        (Setup(slots=8, is_async=True), 8),
        (Setup(slots=8, policy="priority"), 8),
        (Setup(slots=32), 32),
        (Setup(pages=60), 8),
    ],
    ids=["2 slots", "8 slots", "priorities", "32 slots", "few blocks"],
)
def test_a_request_that_we_make_wait_keeps_its_place(setup, at_once, learn, monkeypatch):
    assert steps_before_long_replies(ours(setup, learn), at_once) <= 4
    monkeypatch.setattr(Scheduler, "_keep_place", lambda *_: None)
    assert steps_before_long_replies(ours(setup, learn), at_once) > 40


def test_a_request_that_waits_for_the_disk_keeps_its_slot():
    with closing(Oracle(ours(Setup(slots=1, load_steps=5)))) as engine:
        engine.register("p", PROMPT)
        engine.add([*PROMPT, 7])
        engine.add(tokens(20, "later"), [0] * 200)
        engine.run()
    assert (engine.costs["0"].cached, engine.costs["0"].steps) == (len(PROMPT), 7)


@pytest.mark.parametrize("queued", [100, 1000])
def test_a_steps_lookups_are_bounded_by_its_slots_and_not_by_the_queue(queued, monkeypatch):
    document, lookups = tokens(20_000, "document"), [0]
    with closing(ModellessEngine(ours(Setup(slots=16), learn=True))) as engine:
        decide = Scheduler.decide

        def counted(*arguments):
            lookups[-1] += 1
            return decide(*arguments)

        monkeypatch.setattr(Scheduler, "decide", counted)
        engine.watch = lambda step: lookups.append(0)
        for number in range(queued):
            engine.add(document + tokens(30, number))
        engine.run()
    assert max(lookups) == 16
    assert engine.computed < len(document) + 1000 + 50 * queued


def short_requests_beside_two_long_ones(setup):
    with closing(ModellessEngine(setup)) as engine:
        if setup.connector and not setup.learn:
            engine.register("p", PROMPT, is_loaded=True)
        for number in range(3):
            engine.add(PROMPT + tokens(30, number))
            engine.run()
        engine.add(tokens(50, "chat"), [0] * 400)
        long = [engine.add(PROMPT + tokens(100_000, f"document {n}")) for n in range(2)]
        short = []
        for number in range(30):
            for _ in range(3):
                engine.step()
            short.append(engine.add(tokens(100, number), [0] * 5))
        engine.run()
    assert not setup.connector or any(engine.costs[each.request_id].cached for each in long)
    return max(engine.costs[each.request_id].steps for each in short)


@pytest.mark.parametrize("learn", [False, True])
def test_under_a_threshold_short_requests_do_not_wait_for_long_ones(learn, monkeypatch):
    setup = Setup(threshold=B, pages=300, is_async=True)
    on_stock = short_requests_beside_two_long_ones(setup)
    assert short_requests_beside_two_long_ones(ours(setup, learn)) <= on_stock + 1
    monkeypatch.setattr("prefixstore.engine.chunking.Chunking.spared_blocks", lambda *_: 0)
    assert short_requests_beside_two_long_ones(ours(setup, learn)) > 30


def with_three_draft_modules(prompt, registered=None, earlier=()):
    """The tokens that the prompt hits. The oracle raises if it is never answered."""
    with closing(Oracle(ours(Setup(lookahead=3), learn=bool(earlier)))) as engine:
        if registered:
            engine.register("p", registered, is_loaded=True)
        for each in (*earlier, prompt):
            request = engine.add(each)
            engine.run()
    return engine.costs[request.request_id].cached, request.num_preemptions


@pytest.mark.parametrize(("length", "hit"), [(B, 455), (B + 1, 0), (B + 2, 0), (B + 3, 455)])
def test_with_several_draft_modules_a_request_just_past_a_block_is_answered(length, hit):
    prompt = PROMPT + tokens(length - len(PROMPT), "query")
    assert with_three_draft_modules(prompt, PROMPT) == (hit, 0)
    earlier = [PROMPT + tokens(30, n) for n in range(3)]
    assert with_three_draft_modules(prompt, earlier=earlier) == (hit and 448, 0)


@pytest.mark.parametrize("length", range(2 * B, 2 * B + 4))
def test_with_several_draft_modules_an_unrelated_request_stops_nothing(length):
    assert with_three_draft_modules(tokens(length, "other"), tokens(700, "p")) == (0, 0)


def test_a_running_request_that_is_stuck_after_its_hit_starts_again_as_on_stock(monkeypatch):
    """As on a vLLM with a rule that we do not know."""
    monkeypatch.setattr(Caching, "can_resume", lambda *_: True)
    prompt = PROMPT + tokens(B + 1 - len(PROMPT), "query")
    assert with_three_draft_modules(prompt, PROMPT) == (455, 1)


def test_a_request_preempted_in_the_step_that_scheduled_it_leaves_no_empty_block(monkeypatch):
    def run(setup):
        with closing(Oracle(setup)) as engine:
            engine.add(tokens(12 * B, "low"), priority=1)
            engine.add(tokens(9, "or vLLM would lift the threshold"), priority=1)
            engine.step()
            # It needs its second block just after the first request has taken the last free ones.
            engine.add(tokens(B - 1, "high"), [0] * 5, priority=0)
            engine.run()
        return engine.preemptions

    setup = Setup(threshold=3 * B, pages=14, policy="priority", recurrent_groups=0)
    assert run(ours(setup)) > 0
    monkeypatch.setattr("prefixstore.compat.scheduling.evict_unwritten_blocks", lambda *_: None)
    with pytest.raises(WrongStateError):
        run(ours(setup))


def test_a_later_long_prompt_does_not_take_the_steps_of_those_who_wait(monkeypatch):
    def steps():
        with closing(ModellessEngine(ours(Setup(), learn=True))) as engine:
            for number in range(4):
                engine.add(PROMPT + tokens(300, number))
            engine.add(tokens(200_000, "long"))
            engine.run()
        return max(engine.steps_taken[:4])

    assert steps() <= 5
    monkeypatch.setattr(Headroom, "crowds_out_a_waiter", lambda *_: False)
    assert steps() > 20


def test_on_an_idle_engine_a_later_request_does_not_take_the_blocks_of_one_that_waits():
    with closing(Oracle(ours(Setup(pages=20, load_steps=1)))) as engine:
        engine.register("p", PROMPT)
        engine.add(PROMPT + tokens(1500, "first"))
        engine.add(tokens(5000, "later"), [0] * 500)
        engine.run()
    assert (engine.costs["0"].cached, engine.costs["0"].steps <= 5) == (len(PROMPT), True)


def test_a_later_request_does_not_take_the_adapter_slot_of_one_that_waits(monkeypatch):
    first = iter([Adapter.BEING_READ])
    monkeypatch.setattr(RequestReader, "_adapter", lambda *_: next(first, Adapter.WITHOUT_STATES))
    with closing(ModellessEngine(ours(Setup()))) as engine:
        engine.scheduler.lora_config = LoRAConfig(max_loras=1)
        for number, reply in ((1, 1), (2, 500)):
            request = engine.add(tokens(50, number), [0] * reply)
            request.lora_request = LoRARequest(f"adapter {number}", number, "/none")
        engine.run()
    assert engine.costs["0"].steps == 2


@pytest.mark.parametrize("setup", [Setup(), Setup(caching=False), Setup(recurrent_groups=0)])
def test_with_several_draft_modules_no_request_pauses_just_before_its_end(setup):
    with closing(Oracle(ours(replace(setup, lookahead=3), learn=True))) as engine:
        for number in range(3):
            engine.add([*tokens(96, "p"), number])
            engine.run()
    assert engine.steps_taken == [1, 1, 1]
