"""Hits under vLLM's CUDA model file, kernels and asynchronous scheduler, with our Triton copy."""

import pytest

from engines import ROUNDING, tokens
from tails import (
    check_a_pause,
    check_a_tail,
    check_a_tail_inside_a_longer_text,
    check_interruptions,
)

B = 64
PREFIX = tokens(B + 1, "cuda")
# A state of one block, of which each tier holds one, and the host one of two blocks.
BUDGETS = {"device_budget": 30_000, "host_budget": 45_000}
ONE = {"max_tokens": 1}


@pytest.fixture(scope="module")
def shared(start):
    with start(BUDGETS, learn=True) as engine:
        assert engine.block == B
        yield engine


@pytest.fixture
def engine(shared):
    yield shared
    shared.clear()


def test_one_new_token_is_exact_and_each_kind_of_state_matters(engine):
    engine.register("p", PREFIX[:20])
    right = engine.assert_exact_hit(PREFIX[:21], 20, **ONE)
    for kind in ("recurrent", "attention"):
        with engine.zeroed("p", kind):
            assert engine.ask(PREFIX[:21], **ONE).distance(right) > ROUNDING


@pytest.mark.parametrize(("length", "state", "splits"), [(B, B - 1, 1), (B + 1, B + 1, 0)])
def test_each_side_of_a_blocks_end(engine, length, state, splits):
    before = engine.metric("split_hits", "prompt")["p"]
    assert engine.register("p", PREFIX[:length]) == state
    engine.assert_exact_hit(PREFIX[:length] + tokens(3, 0), state, **ONE)
    assert engine.metric("split_hits", "prompt")["p"] - before == splits


def test_slots_of_both_tiers_are_reused_with_steps_in_flight_and_aborts(engine):
    requests = [tokens(6 + n, n) for n in range(3)]
    for number, request in enumerate(requests):
        engine.register(str(number), request[:-1])
    right = [engine.cold(request, len(request) - 1, **ONE) for request in requests]
    order = [0, 1, 2, 0, 2, 1]
    names = [engine.submit(requests[n], **ONE) for n in order]
    aborted = [engine.submit(request, max_tokens=9) for request in requests]
    answers = engine.step()
    engine.steps.abort_request(aborted)
    answers |= engine.finish()
    for name, number in zip(names, order, strict=True):
        assert answers[name].cached == 5 + number
        assert (
            answers[name].distance(right[number])
            < 0.05
            < ROUNDING
            < answers[name].distance(right[number - 1])
        )
    assert set(+engine.metric("evictions", "tier")) >= {"host"}
    assert engine.metric("bytes", "tier")["device"] > 0
    assert engine.blocks_in_use() == 0


@pytest.mark.parametrize("length", [B - 16, B, B + 16])
def test_a_pause_on_each_side_of_a_blocks_end(engine, length):
    check_a_pause(engine, length, ROUNDING)


def test_a_tail_is_exact_and_misses_when_vllm_has_evicted_its_blocks(engine):
    check_a_tail(engine, 16)


def test_a_tail_hits_where_vllm_holds_only_attention_blocks(engine):
    check_a_tail_inside_a_longer_text(engine, B - 16, ROUNDING)


def test_a_teacher_that_is_aborted_or_preempted(engine):
    check_interruptions(engine, 32, rest=40)
