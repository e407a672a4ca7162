"""Behaviour that needs an engine set up for it."""

from unittest import mock

import pytest

from engines import ROUNDING, Engine, stored, tokens
from prefixstore.common.errors import UnsupportedError

pytestmark = pytest.mark.engine
B = 640
SHORT, LONG = tokens(100, "short"), tokens(900, "long")


@pytest.mark.latest
def test_the_first_request_after_a_restart_hits(tmp_path):
    request = tokens(479, "restart")
    with Engine("qwen3.5-small", tmp_path) as first:
        first.register("p", request[:455])
    with Engine("qwen3.5-small", tmp_path) as second:
        second.assert_exact_hit(request, 455)


def test_chunked_prefill_builds_and_serves_exactly(tmp_path):
    with Engine("qwen3.5-small", tmp_path, max_num_batched_tokens=64) as engine:
        engine.register("p", LONG[:700])
        engine.assert_exact_hit(LONG[:900], 700)


def test_a_preempted_request_resumes_from_the_state(tmp_path):
    prefix = tokens(120, "prefix")
    prompts = [prefix + tokens(4, seed) for seed in range(3)]
    # Each request starts in one block and grows into a second, and the pool has five.
    pool = {"num_gpu_blocks_override": 6, "max_model_len": 512, "enable_prefix_caching": False}
    with Engine("llama", tmp_path, learn=True, **pool) as engine:

        def run(once_admitted=lambda: None):
            """The answers, and the tokens that were computed when a request resumed."""
            names = [engine.submit(prompt, max_tokens=12) for prompt in prompts]
            requests = list(engine.scheduler.requests.values())
            while engine.scheduler.waiting:
                engine.steps.step()
            once_admitted()
            with mock.patch.object(engine.scheduler, "_update_after_schedule", wraps=update) as spy:
                answers = engine.finish()
            assert any(request.num_preemptions for request in requests)
            steps = (call.args[0].num_scheduled_tokens for call in spy.call_args_list)
            return [answers[name] for name in names], max(n for s in steps for n in s.values())

        update = engine.scheduler._update_after_schedule
        engine.register("p", prefix)
        answers, recomputed = run()
        assert 4 < recomputed <= 4 + 12
        for answer, prompt in zip(answers, prompts, strict=True):
            assert answer.cached == 120
            assert answer.distance(engine.cold(prompt, max_tokens=12)) < ROUNDING
        assert run(lambda: engine.api.remove("p"))[1] > 120  # the negative control

        prefix = engine.chat_prefix(len(prefix), "learned")
        prompts = [prefix + tokens(4, seed) for seed in range(3)]
        engine.learn(prefix)
        answers, recomputed = run()
        assert 4 < recomputed <= 4 + 12
        for answer, prompt in zip(answers, prompts, strict=True):
            assert answer.cached == 120
            assert answer.distance(engine.cold(prompt, max_tokens=12)) < ROUNDING
        assert engine.blocks_in_use() == 0


@pytest.mark.parametrize(
    "family", [pytest.param("qwen3.5-small", marks=pytest.mark.latest), "llama", "gemma3"]
)
def test_a_state_holds_nothing_of_earlier_requests(family, tmp_path):
    prefix, captured = tokens(B + 30, "private"), []
    for dirty in (False, True):
        with Engine(family, tmp_path / str(dirty), kv_cache_memory_bytes=2**22) as engine:
            if dirty:
                engine.ask_all([tokens(B - 1, seed) for seed in range(8)], max_tokens=1)
                for cache in engine.worker.model_runner.kv_caches:  # and what traffic left out
                    cache.fill_(3)
                engine.forget()
            engine.register("p", prefix)
            captured.append(stored(engine.store, "p")[-1])
    assert captured[0] == captured[1]


def test_a_fine_grained_local_hit_without_its_recurrent_state_costs_no_hit(tmp_path):
    with Engine("qwen3.5-small", tmp_path, prefix_match_unit=16) as engine:
        engine.register("p", SHORT)
        document = SHORT + LONG[:200]
        engine.ask(document)
        follower = [*document[:150], 7]
        answer = engine.ask(follower)
        assert answer.cached >= 100
        assert answer.distance(engine.cold(follower)) < ROUNDING


def test_a_match_unit_is_refused_where_vllm_would_cache_the_wrong_state(tmp_path):
    with pytest.raises(UnsupportedError, match="--prefix-match-unit"):
        Engine("granite", tmp_path, prefix_match_unit=64)
