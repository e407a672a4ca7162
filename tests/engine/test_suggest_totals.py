"""The totals of `suggest`, against vLLM's real scheduler."""

from dataclasses import replace

import pytest

from engines import tokens, vllm_is_before

if vllm_is_before(36):
    pytest.skip("the totals follow vLLM 0.36's cache", allow_module_level=True)

import replay
from modelless import ModellessEngine, Setup
from traces import turn
from traffic_shapes import shape

from prefixstore.client.suggest.ranking import Chosen
from prefixstore.client.suggest.sampling import Input, Sample
from prefixstore.client.suggest.totals import add_up
from prefixstore.prompts.prompt import make_prompt
from prefixstore.protocol.caching import Caching
from prefixstore.store.records import pack_tokens

pytestmark = [pytest.mark.engine, pytest.mark.latest]


def classification(length):
    return [turn(tokens(length, 0) + tokens(24, f"query {n}"), None) for n in range(60)]


def documents():
    texts = [tokens(2000 + 97 * n, f"document {n}") for n in range(12)]
    return [turn(text + tokens(40, (n, q)), None) for n, text in enumerate(texts) for q in range(5)]


def conversations():
    for number in range(8):
        history = tokens(300, 0) + tokens(50, ("user", number))
        for count in range(8):
            yield turn(history, reply := tokens(5, ("reply", number, count)))
            history = history + reply + tokens(150, (count, number))


def made_up(name):
    return [turn(each.prompt, None, each.salt) for each in shape(name, 100)]


@pytest.mark.parametrize(
    ("traffic", "registered", "unit", "verdict"),
    [
        (classification(560), 560, None, "register"),
        (classification(580), 580, None, "no_help"),
        (documents(), 0, None, "learn"),
        (documents(), 0, 64, "learn"),
        (list(conversations()), 300, None, "register"),
        (made_up("judge"), 400, None, "learn"),
        (made_up("tenants"), 0, None, "no_help"),
    ],
    ids=["short", "just past a block", "documents", "unit", "conversations", "judge", "tenants"],
)
def test_the_shares_are_within_a_point_of_the_replays(traffic, registered, unit, verdict):
    prefix = traffic[0].prompt[:registered].tolist()

    def computed(setup):
        engine = ModellessEngine(setup)
        if setup.connector and prefix:
            engine.register("prompt", prefix, False)
            before = engine.computed
            return registered + replay.play(engine, [traffic]).computed - before
        return replay.play(engine, [traffic]).computed

    stock = Setup(unit=unit)
    on_stock, with_ours = computed(stock), computed(replace(stock, connector=True, learn=True))

    inputs = [Input({}, "", t.salt or "", tokens=pack_tokens(t.prompt[:-1])) for t in traffic]
    chosen = []
    if prefix:
        prompt = make_prompt("prompt", {"prompt_token_ids": prefix}, "A prompt")
        chosen.append(Chosen(prompt, registered, 0, 0, 0, [pack_tokens(prefix)], 0))
    caching = Caching(stock.block, unit or 0)
    totals = add_up(Sample(inputs, inputs, 1), chosen, caching, is_recurrent=True, common=False)

    point = totals.prompt_tokens / 100
    assert totals.left_by_vllm == pytest.approx(on_stock, abs=point)
    assert totals.saved_by_prefixstore == pytest.approx(max(on_stock - with_ours, 0), abs=point)
    assert totals.verdict == verdict
