"""An offline job that learns, says what it saved, and keeps it for the next night."""

import time

import pytest

from alerts import assert_alerts, counted
from cases import SHOP
from engines import ROUNDING, Answer, Engine, sampling, tokens
from prefixstore import PrefixStore, PrefixStoreError
from servers import conversation

pytestmark = pytest.mark.engine
MODEL = "qwen3.5-small"
QUERIES = [f"{word} it?" for word in sorted({*SHOP.lower().split()}) if word.isalpha()][:20]


def classify(engine, queries):
    conversations = [conversation(SHOP, query) for query in queries]
    return [*map(Answer.of, engine.llm.chat(conversations, sampling(), use_tqdm=False))]


def test_what_one_night_keeps_hits_from_the_next_nights_first_request(tmp_path):
    plain = tokens(64, "plain")
    with Engine(MODEL, tmp_path, learn=True) as engine:
        store, llm = engine.api, engine.llm
        answers = classify(engine, QUERIES)
        status = store.status(llm)
        assert status.saved_by_prefixstore == sum(each.cached for each in answers) > 1500
        assert (status.requests, status.misses, status.problems) == (20, [], [])

        (learned,) = store.learned(llm)
        (kept,) = store.keep(llm)
        assert (kept.built, kept.learned_from) == (True, (learned.id,))
        assert kept.prompt.tokens == learned.tokens == answers[-1].cached
        (by_id,) = store.keep(llm, engine.learn(plain).entry.revision, name="plain")
        assert (by_id.built, by_id.prompt.tokens) == (True, 64)

    with Engine(MODEL, tmp_path) as engine:
        (first,) = classify(engine, QUERIES[:1])
        assert (first.cached, first.distance(answers[0]) < ROUNDING) == (learned.tokens, True)
        assert engine.ask([*plain, 7]).cached == 64
        (file := tmp_path / "desk.Modelfile").write_text(f'FROM qwen3.5\nSYSTEM """{SHOP}"""\n')
        assert "Modelfile" in engine.api.register(engine.llm, file)[0].warnings[0]
        with pytest.raises(PrefixStoreError, match=r"config\(learn=True\)"):
            engine.api.keep(engine.llm)


def test_two_of_five_classifiers_stop_gaining(tmp_path, monkeypatch):
    later = [0]
    clock = "prefixstore.connector.scheduler_half.monotonic"
    monkeypatch.setattr(clock, lambda: time.monotonic() + later[0])
    prompts, numbers = [tokens(320, number) for number in range(5)], iter(range(10**6))

    def send(broken=0):
        """A broken one has text that varies at its very start."""
        starts = [tokens(4 * (n < broken), next(numbers)) + each for n, each in enumerate(prompts)]
        engine.ask_all([each + tokens(12, next(numbers)) for each in starts], max_tokens=1)

    def for_minutes(minutes, broken=0):
        for _ in range(4 * minutes):
            later[0] += 15
            send(broken)

    with Engine(MODEL, tmp_path / "store", learn=True) as engine:
        for_minutes(2)
        healthy = counted(engine.store, lambda: for_minutes(10))
        level = engine.api.status(engine.llm).trend
        assert (level.has_risen, level.recent.computed_share < 0.05) == (False, True)

        fallen = counted(engine.store, lambda: for_minutes(5, broken=2))
        trend = engine.api.status(engine.llm).trend
        assert (trend.minutes, trend.has_risen) == (5, True)
        assert trend.recent.computed_share == pytest.approx(0.42, abs=0.03)
        assert trend.before.computed_share < 0.1

        for_minutes(2)
        assert not engine.api.status(engine.llm).trend.has_risen
    assert_alerts(tmp_path, healthy, fallen, firing=["PrefixStoreSavingHasFallen"])
    assert_alerts(tmp_path, healthy, healthy, firing=[])


def test_an_engine_that_is_no_llm_is_refused_with_a_remedy(tmp_path):
    from vllm import AsyncLLMEngine

    store, engine = PrefixStore(tmp_path), AsyncLLMEngine.__new__(AsyncLLMEngine)
    for call in (
        lambda: store.register(engine, {"prompt": SHOP}, name="desk"),
        lambda: store.explain(engine, {"prompt": SHOP}),
        lambda: store.prepare(engine, [SHOP]),
        lambda: store.status(engine),
        lambda: store.keep(engine),
    ):
        with pytest.raises(PrefixStoreError, match=r"AsyncLLM.*`prefixstore register`"):
            call()
