"""Pausing a client's prefill, under the settings that change how vLLM cuts and caches it."""

import pytest

from engines import FAULT, ROUNDING, Engine, tokens, vllm_is_before
from tails import (
    ONE,
    ask,
    check_a_pause,
    check_a_tail,
    check_a_tail_inside_a_longer_text,
    check_interruptions,
)

pytestmark = [pytest.mark.engine, pytest.mark.latest]
MODEL = "qwen3.5-small"


class TestWithPrefixCaching:
    @pytest.fixture(scope="class")
    def engine(self, tmp_path_factory):
        store = tmp_path_factory.mktemp("store")
        with Engine(MODEL, store, {"device_budget": 2**24}, learn=True) as engine:
            yield engine

    @pytest.mark.parametrize("past_block_end", [-16, 0, 16])
    def test_a_pause_on_each_side_of_a_blocks_end(self, engine, past_block_end):
        check_a_pause(engine, engine.block + past_block_end, FAULT)

    def test_a_teacher_that_goes_on_for_blocks_leaves_vllms_cache_right(self, engine):
        check_a_pause(engine, 48, FAULT, rest=2 * engine.block)

    def test_a_tail_is_exact_and_misses_when_vllm_has_evicted_its_blocks(self, engine):
        check_a_tail(engine, 48)
        assert engine.metric("bytes", "tier")["device"] > 0
        assert engine.metric("bytes", "tier")["learned"] == 0
        assert engine.blocks_in_use() == 0

    def test_a_tail_hits_where_vllm_holds_only_attention_blocks(self, engine):
        check_a_tail_inside_a_longer_text(engine, engine.block - 16, FAULT)

    def test_a_teacher_that_is_aborted_or_preempted(self, engine):
        check_interruptions(engine, 48, rest=engine.block)

    @pytest.mark.parametrize("length", [49, 63])
    def test_a_prefix_that_ends_where_a_users_turn_begins_is_exact_at_once(self, engine, length):
        prefix = engine.chat_prefix(length, length)
        assert [engine.ask([*prefix, n]).cached for n in range(100, 103)] == [0, 0, length]
        state = engine.learned(prefix)
        hit, cold = engine.ask([*prefix, 7, 8]), engine.cold([*prefix, 7, 8])
        assert (hit.cached, hit.distance(cold) < ROUNDING) == (length, True)
        engine.zero_learned(state)
        assert engine.ask([*prefix, 7, 8]).distance(cold) > FAULT

    def test_a_reset_of_connectors_forgets_learned_prefixes_and_no_registered_one(self, engine):
        learned, registered = tokens(48, "learned"), tokens(50, "registered")
        engine.learn(learned)
        engine.register("p", registered)
        engine.forget()
        assert engine.ask([*learned, 7]).cached == 48
        assert engine.llm.reset_prefix_cache(reset_connector=True)
        assert engine.ask([*registered, 7]).cached == 50
        assert [engine.ask([*learned, n]).cached for n in range(3)] == [0, 0, 48]

    def test_a_seeded_request_on_cpu_hits_and_never_pauses(self, engine):
        prefix = tokens(48, "seeded")
        for number in range(3):
            assert engine.ask([*prefix, number], temperature=1, seed=1).cached == 0
        engine.learn(prefix)
        assert engine.ask([*prefix, 9], temperature=1, seed=1).cached == 48


@pytest.mark.parametrize(
    "options",
    [{"prefix_match_unit": 64}, {"enable_prefix_caching": False}],
    ids=["unit", "no caching"],
)
def test_a_second_question_computes_no_more_than_the_last_block(tmp_path, options):
    with Engine(MODEL, tmp_path, learn=True, **options) as engine:
        length = engine.block + 160
        document = tokens(length, "document")
        engine.ask(document + tokens(100, "question"))
        state = engine.learn(document)
        assert state.cost == (160 if "prefix_match_unit" in options else length)
        hit = engine.ask([*document, 5, 6])
        assert hit.cached == length
        assert hit.distance(engine.cold([*document, 5, 6])) < ROUNDING
        check_a_pause(engine, engine.block - 16, FAULT, rest=10)
        check_a_pause(engine, engine.block, FAULT)


def test_it_learns_without_chunked_prefill(tmp_path):
    options = {"enable_chunked_prefill": False, "enable_prefix_caching": False}
    with Engine(MODEL, tmp_path, learn=True, **options) as engine:
        engine.learn(prefix := tokens(48, "whole"))
        engine.assert_exact_hit([*prefix, 7, 8], 48, **ONE)


def test_without_our_scheduler_class_stored_states_hit_and_status_says_why(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_KV_CACHE_LAYOUT", "LBHNC")
    with Engine(MODEL, tmp_path, learn=True) as engine:
        engine.register("p", prefix := tokens(48, "stored"))
        engine.assert_exact_hit([*prefix, 7, 8], 48, **ONE)
        assert not any(ask(engine, [*tokens(48, "new"), n], None).cached for n in range(4))
        assert engine.metric("disabled", "reason")["scheduler"] == 1


@pytest.mark.skipif(vllm_is_before(36), reason="needs in-pass checkpoints on CPU")
def test_under_the_unit_a_short_hit_runs_past_a_blocks_end_and_vllm_keeps_no_state_there(tmp_path):
    with Engine(MODEL, tmp_path, prefix_match_unit=64) as engine:
        block = engine.block
        request = tokens(block + 7, "runs on")
        engine.register("p", request[: block - 11])
        hit = engine.ask(request)
        assert (hit.cached, engine.metric("split_hits", "prompt")["p"]) == (block - 11, 0)
        assert hit.distance(engine.cold(request)) < ROUNDING

        follower = [*request[:block], *tokens(70, "follower")]
        answer, right = engine.ask(follower), engine.cold(follower)
        assert (answer.cached < block, answer.distance(right) < ROUNDING) == (True, True)
