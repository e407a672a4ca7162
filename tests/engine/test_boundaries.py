"""Prefixes at and around block boundaries, against the exact oracle."""

import pytest

from engines import FAULT, ONE_TOKEN_RAISES, SHORTEST, Engine, tokens
from prefixstore import PrefixStoreError

pytestmark = [pytest.mark.engine, pytest.mark.latest]
B = 640


@pytest.fixture(scope="module", params=[True, False], ids=["caching", "no-caching"])
def engine(request, tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    with Engine("qwen3.5-small", store, enable_prefix_caching=request.param) as engine:
        assert engine.block == B
        yield engine


@pytest.mark.parametrize("length", [SHORTEST, B - 1, B, B + 1, 2 * B])
def test_a_prefix_is_exact_with_one_new_token_and_across_a_block(engine, length):
    prefix = tokens(length, seed=length)
    stored = engine.register("p", prefix)
    assert stored == (length - 1 if length % B == 0 else length)
    for new in (1, B - stored % B + 5):
        engine.forget()
        engine.assert_exact_hit(prefix + tokens(new, "suffix"), stored, max_tokens=2)


@pytest.mark.skipif(not ONE_TOKEN_RAISES, reason="this CPU runs a prompt of one token")
def test_a_prefix_that_would_stop_the_engine_is_refused(engine):
    with pytest.raises(PrefixStoreError, match="one fixed token"):
        engine.register("p", [7])


@pytest.mark.parametrize("kind", ["recurrent", "attention"])
def test_zeroing_either_kind_of_state_fails_the_comparison(engine, kind):
    request = tokens(100, "control") + tokens(8, "suffix")
    engine.register("p", request[:100])
    right = engine.assert_exact_hit(request, 100)
    with engine.zeroed("p", kind):
        wrong = engine.ask(request)
    assert wrong.cached == 100
    assert wrong.distance(right) > FAULT
