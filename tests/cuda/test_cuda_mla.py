"""Latent attention, alone and beside recurrent state. Only this lane can run it rightly."""

import pytest

from engines import ROUNDING, stored, tokens
from miniatures import miniature


@pytest.mark.parametrize("family", ["deepseek", "kimi-linear"])
def test_a_hit_is_exact_and_needs_every_kind_of_state(start, family):
    from portable import MLA_ARGS

    with start(model=miniature(family), **MLA_ARGS) as engine:
        length = engine.block + 3 if family == "deepseek" else 13
        request = tokens(length + 3, family)
        engine.register("p", request[:length])
        right = engine.assert_exact_hit(request, length, max_tokens=2)
        assert right.distance(engine.cold(request, max_tokens=2)) < 0.05
        kinds = {group.kind for group in stored(engine.store, "p")[2].groups}
        assert ("recurrent" in kinds) == (family == "kimi-linear")
        for kind in kinds:
            engine.forget()
            with engine.zeroed("p", kind):
                assert engine.ask(request, max_tokens=1).distance(right) > ROUNDING, kind
