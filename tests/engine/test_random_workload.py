"""Storms of requests on an engine with too little memory, against cold answers."""

import random

import pytest

from engines import ROUNDING, Answer, Engine, tokens

pytestmark = pytest.mark.engine
REQUESTS = 360
OPTIONS = {"max_model_len": 1024, "max_num_batched_tokens": 700, "max_num_seqs": 8}


def test_a_random_workload_agrees_with_a_cold_engine_and_leaks_no_block(tmp_path):
    rng = random.Random(7)
    trunk = tokens(660, "trunk")
    prefixes = [trunk[:n] for n in (3, 20, 57, 631, 660)]
    prefixes += [trunk[:20] + tokens(n, n) for n in (1, 30)] + [tokens(25, "apart")]
    prompts = []
    for number in range(REQUESTS):
        (start,) = rng.choices(prefixes, [20 if len(p) < 100 else 3 for p in prefixes])
        start = start[: rng.choice([len(start)] * 8 + [len(start) - 1, 0])]
        prompts.append((start + tokens(rng.randint(1, 14), number), rng.randint(1, 6)))

    with Engine("qwen3.5-small", enable_prefix_caching=False, **OPTIONS) as stock:
        names = [stock.submit(prompt, max_tokens=new) for prompt, new in prompts]
        answers = stock.finish()
        expected = [answers[name] for name in names]

    # Memory for five of the eight states, and a pool for about four requests.
    budgets = {"device_budget": 1400_000, "host_budget": 2200_000}
    with Engine(
        "qwen3.5-small", tmp_path, budgets, num_gpu_blocks_override=21, **OPTIONS
    ) as engine:
        for number, prefix in enumerate(prefixes):
            engine.register(f"p{number}", prefix)
        waiting, running, seen = list(enumerate(prompts))[::-1], {}, {}
        answers, aborted = {}, 0
        while waiting or running:
            for _ in range(min(len(waiting), rng.randint(0, 3), 12 - len(running))):
                number, (prompt, new) = waiting.pop()
                running[engine.submit(prompt, max_tokens=new)] = number
            seen |= engine.scheduler.requests
            if running and rng.random() < 0.04:
                doomed = rng.choice(sorted(running))
                engine.steps.abort_request([doomed])
                del running[doomed]
                aborted += 1
            if rng.random() < 0.01:
                engine.llm.reset_prefix_cache(reset_running_requests=True)
            for output in engine.steps.step():
                if output.finished:
                    answers[running.pop(output.request_id)] = Answer.of(output)

        assert aborted > 5
        assert len(answers) == REQUESTS - aborted
        assert sum(request.num_preemptions for request in seen.values()) > 5
        assert engine.metric("evictions", "tier")["host"] > 5
        assert engine.blocks_in_use() == 0

    for number, answer in answers.items():
        prompt = prompts[number][0]
        usable = [len(p) for p in prefixes if prompt[: len(p)] == p and len(p) < len(prompt)]
        longest = max(usable, default=0)
        assert answer.cached == longest or (answer.cached == 640 and longest < 640), number
        assert answer.distance(expected[number]) < ROUNDING, number


@pytest.mark.parametrize(("family", "blocks"), [("gemma3", 36), ("qwen3.5-small", 24)])
def test_in_a_full_cache_teachers_and_siblings_all_end_with_cold_answers(family, blocks, tmp_path):
    documents = [tokens(60, "p") + tokens(700 + 20 * n, n) for n in range(4)]
    prompts = [each + tokens(9, n) for each in documents for n in range(4)]
    with Engine(family, tmp_path, learn=True, num_gpu_blocks_override=blocks, **OPTIONS) as engine:
        engine.register("p", tokens(60, "p"))
        manager, kept_free, answers = engine.scheduler.kv_cache_manager, set(), {}
        names = [engine.submit(prompt) for prompt in prompts]
        for _ in range(200):
            answers |= engine.step()
            kept_free.add(manager.watermark_blocks)
        assert len(answers) == len(prompts), "A request waits for good."
        assert max(kept_free) > 0
        assert engine.blocks_in_use() == 0
        for name, prompt in zip(names, prompts, strict=True):
            assert answers[name].cached >= 60
            assert answers[name].distance(engine.cold(prompt)) < ROUNDING
