"""What a hit costs under the settings that change how vLLM cuts a prefill. There is no model."""

import random
from contextlib import closing
from dataclasses import replace

import pytest

from engines import tokens, vllm_is_before

if vllm_is_before(35):
    pytest.skip("the replay needs vLLM 0.35 or later", allow_module_level=True)

import replay
from modelless import ModellessEngine, Setup
from traces import turn

pytestmark = [pytest.mark.engine, pytest.mark.latest]
aligns_chunks = pytest.mark.skipif(vllm_is_before(36), reason="needs vLLM 0.36 or later")
B = 576
OURS = Setup(B, connector=True)


def cached(engine, prompt, steps=200):
    """Runs one request, which must end within these steps."""
    before = engine.computed
    engine.add(prompt)
    for _ in range(steps):
        engine.step()
        if not engine.live:
            return len(prompt) - (engine.computed - before)
    raise TimeoutError("The request was never scheduled.")


@aligns_chunks
@pytest.mark.parametrize("unit", [None, 64])
@pytest.mark.parametrize("prefix", [70, 470, 540, B, B + 70])
def test_under_batch_invariance_every_request_ends_and_nearly_all_hit(prefix, unit):
    with closing(ModellessEngine(replace(OURS, chunk_alignment=64, unit=unit))) as engine:
        engine.register("p", tokens(prefix, "p"), common=True)
        state, missed = engine.fingerprint.fitted(prefix), set()
        ends = [state + 64, state + 65, B, B + 1, B + 2, 2 * B + 1, 2 * B + 2]
        for length in sorted({prefix + 1, prefix + 2, *(each for each in ends if each > prefix)}):
            engine.scheduler.reset_prefix_cache()
            prompt = tokens(prefix, "p") + tokens(length - prefix, length)
            if cached(engine, prompt) != state:
                missed.add(length)
        assert state == {70: 64, 470: 448, 540: 512, B: 512, B + 70: 640}[prefix]
        assert missed == {(state // B + 1) * B + 1}
        assert engine.runtime.telemetry.amounts()["misses"]["unschedulable"] == 1


@aligns_chunks
@pytest.mark.parametrize("has_other_traffic", [False, True])
def test_an_offer_that_vllm_never_takes_is_withdrawn(monkeypatch, has_other_traffic):
    """As on a vLLM with a rule that we do not know."""
    monkeypatch.setattr("prefixstore.control.caching.Caching.can_resume", lambda *_: True)
    prompt = tokens(B + 1, "p")
    with closing(ModellessEngine(replace(OURS, chunk_alignment=64))) as engine:
        engine.register("p", prompt[:540])
        monkeypatch.setattr("prefixstore.runtime.stalls.SECONDS", float("inf"))
        stuck = engine.add(prompt)

        def run(steps):
            for number in range(steps):
                if has_other_traffic:
                    engine.add(tokens(30, number))
                engine.step()

        run(100)
        assert stuck.num_computed_tokens == 0
        monkeypatch.setattr("prefixstore.runtime.stalls.SECONDS", 0)
        run(3)
        assert stuck.is_finished()
        assert engine.runtime.telemetry.amounts()["misses"]["unschedulable"] == 1


def test_a_request_that_only_waits_for_room_keeps_its_offer(monkeypatch):
    monkeypatch.setattr("prefixstore.runtime.stalls.SECONDS", 0)
    with closing(ModellessEngine(replace(OURS, pages=8))) as engine:
        engine.register("p", tokens(100, "p"))
        assert cached(engine, [*tokens(100, "p"), 7]) == 100
        engine.add(tokens(30, "long answer"), [0] * 100)
        engine.step()
        assert cached(engine, [*tokens(100, "p"), 8]) == 100
        assert len(engine.live) == 0


@pytest.mark.parametrize("learn", [False, True])
@pytest.mark.parametrize(("prefix", "longest"), [(455, 30), (565, 30), (300, 400), (955, 400)])
def test_under_the_match_unit_hits_take_about_as_many_passes_as_stock(prefix, longest, learn):
    def traffic():
        rng = random.Random(0)
        suffixes = (tokens(rng.randint(5, longest), n) for n in range(300))
        return [[turn(tokens(prefix, "p") + suffix, None)] for suffix in suffixes]

    engine = ModellessEngine(replace(OURS, unit=64, learn=learn))
    if not learn:
        engine.register("p", tokens(prefix, "p"))
    ours = replay.play(engine, traffic())
    stock = replay.play(ModellessEngine(Setup(B, unit=64)), traffic())
    assert ours.passes <= 1.1 * stock.passes
    assert ours.computed <= stock.computed


def test_under_the_match_unit_a_hit_that_takes_one_pass_is_exact_to_the_token():
    with closing(ModellessEngine(replace(OURS, unit=64))) as engine:
        engine.register("p", prefix := tokens(455, "p"))
        found = [cached(engine, prefix + tokens(new, new)) for new in (24, 57, 58)]
        assert found == [455, 455, 448]
        assert engine.passes == 3


def test_with_a_drafter_a_learned_state_holds_no_block_that_vllm_keeps():
    prefix = tokens(2 * B + 100, "p")
    with closing(ModellessEngine(replace(OURS, learn=True, lookahead=1))) as engine:
        *_, last = [cached(engine, prefix + tokens(9, n)) for n in range(4)]
        (state,) = engine.runtime.learner.states.by_id.values()
        assert (last, state.slot.start) == (len(prefix), 2 * B)
        assert not engine.scheduler.connector.has_unordered_loads


def test_vllm_zeroes_only_the_blocks_that_no_copy_overwrites():
    steps = []
    with closing(ModellessEngine(OURS)) as engine:
        engine.register("p", prefix := tokens(B + 9, "p"))
        engine.watch = steps.append
        assert cached(engine, prefix + tokens(B, "more")) == len(prefix)
    zeroed = [block for step in steps for block in step.new_block_ids_to_zero or ()]
    copies = [copy for step in steps for copy in step.kv_connector_metadata.orders.inject]
    assert len(zeroed) == 1  # of its three attention blocks
    assert not set(zeroed) & {block for copy in copies for block in copy.blocks}
