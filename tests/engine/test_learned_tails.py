"""Learned states on long prefixes, under the settings that change what vLLM itself caches."""

import pytest

from engines import FAULT, ROUNDING, Engine, tokens
from tails import check_a_tail

pytestmark = pytest.mark.engine


def test_a_warm_tail_is_exact_and_misses_when_vllm_has_evicted_its_blocks(tmp_path):
    with Engine("qwen3.5-small", tmp_path, {"device_budget": 2**24}, learn=True) as engine:
        check_a_tail(engine, 50, FAULT)
        assert engine.metric("bytes", "tier")["device"] > 0
        assert engine.blocks_in_use() == 0


@pytest.mark.parametrize(
    "options",
    [{"prefix_match_unit": 64}, {"enable_prefix_caching": False}],
    ids=["unit", "no caching"],
)
def test_a_second_question_computes_no_more_than_the_last_block(tmp_path, options):
    with Engine("qwen3.5-small", tmp_path, learn=True, **options) as engine:
        length = engine.block + 150
        document = tokens(length, "document")
        engine.ask(document + tokens(80, "question"))
        engine.learn(document)
        engine.finish()
        (state,) = engine.learner.states.by_id.values()
        assert state.cost == (150 if "prefix_match_unit" in options else length)
        hit = engine.ask([*document, 5, 6])
        assert hit.cached == length
        assert hit.distance(engine.cold([*document, 5, 6])) < ROUNDING
        assert hit.distance(engine.cold([*tokens(length, "other"), 5, 6])) > FAULT
