"""Every kind of request ends in a right hit or a counted miss."""

import shutil

import pytest
import torch
from PIL import Image

from engines import (
    FAULT,
    ROUNDING,
    Answer,
    Engine,
    make_adapter,
    sampling,
    tokens,
    vllm_is_before,
    zeroed,
)

pytestmark = pytest.mark.engine
PREFIX = tokens(100, "prefix")
REQUEST = PREFIX + tokens(9, "suffix")


class TestGeneration:
    @pytest.fixture(scope="class")
    @classmethod
    def shared(cls, tmp_path_factory):
        store = tmp_path_factory.mktemp("store")
        with Engine("qwen3.5-small", store, enable_prompt_embeds=True) as engine:
            yield engine

    @pytest.fixture
    def engine(self, shared):
        shared.clear()
        shared.register("p", PREFIX)
        return shared

    def test_a_salted_request_hits_only_a_common_prompt(self, engine):
        salted = {"prompt_token_ids": REQUEST, "cache_salt": "tenant"}
        with engine.missing("salted"):
            assert engine.ask(salted).cached == 0
        engine.register("p", PREFIX, common=True)
        hit = engine.ask(salted)
        assert hit.cached == 100
        assert hit.same(engine.cold(REQUEST, 100))

    def test_prompt_embeddings_miss_even_where_their_placeholder_ids_match(self, engine):
        engine.register("zeros", [0] * 50)
        with engine.missing("embeddings"):
            assert engine.ask({"prompt_embeds": torch.randn(60, 128).bfloat16()}).cached == 0

    def test_prompt_logprobs_miss_and_are_complete(self, engine):
        with engine.missing("prompt_logprobs"):
            (output,) = engine.llm.generate([REQUEST], sampling(prompt_logprobs=1), use_tqdm=False)
        assert output.num_cached_tokens == 0
        assert all(output.prompt_logprobs[1:])
        assert len(output.prompt_logprobs) == len(REQUEST)

    def test_a_request_may_opt_out(self, engine):
        with engine.missing("opted_out"):
            assert engine.ask(REQUEST, skip_reading_prefix_cache=True).cached == 0

    def test_one_token_is_left_to_compute_and_a_state_never_steps_back(self, engine):
        with engine.missing("no_new_token"):
            assert engine.ask(PREFIX).cached == 0
        with engine.missing("near_miss", times=2):
            assert engine.ask(PREFIX[:-1]).cached == 0
            assert engine.ask([*PREFIX[:-1], 7, 8]).cached == 0
        with engine.missing("no_match"):
            assert engine.ask([7, *REQUEST[1:]]).cached == 0

    def test_the_longest_usable_prefix_wins(self, engine):
        engine.register("short", PREFIX[:40], common=True)
        engine.assert_exact_hit(REQUEST, 100)
        engine.assert_exact_hit(PREFIX, 40)
        assert engine.ask({"prompt_token_ids": REQUEST, "cache_salt": "tenant"}).cached == 40

    def test_a_list_of_choices(self, engine):
        from vllm.sampling_params import StructuredOutputsParams

        labels = ["refund", "delivery", "other"]
        choices = StructuredOutputsParams(choice=labels)
        options = {"structured_outputs": choices, "max_tokens": 8, "ignore_eos": False}
        hit, cold = (
            engine.ask(REQUEST, **options),
            engine.ask({"prompt_token_ids": REQUEST, "cache_salt": "cold"}, **options),
        )
        assert (hit.cached, cold.cached) == (100, 0)
        assert hit.tokens == cold.tokens
        assert engine.llm.get_tokenizer().decode(hit.tokens[:-1]) in labels

    def test_each_of_several_samples_hits(self, engine):
        before = engine.metric("tokens_saved", "prompt")
        params = sampling(n=3, temperature=1, seed=1, max_tokens=1)
        (output,) = engine.llm.generate([REQUEST], params, use_tqdm=False)
        assert engine.metric("tokens_saved", "prompt") - before == {"p": 300}
        cold = engine.cold(REQUEST, 100, max_tokens=1).logprobs[0]
        best = max(cold, key=cold.get)
        for sample in output.outputs:
            assert abs(sample.logprobs[0][best].logprob - cold[best]) < ROUNDING


def test_media_after_the_prefix_hits_and_media_inside_it_misses(tmp_path):
    with Engine("qwen3.5-vision", tmp_path, limit_mm_per_prompt={"image": 1, "video": 0}) as engine:
        encode = engine.llm.get_tokenizer().encode
        picture = encode("<|vision_start|><|image_pad|><|vision_end|>")

        def ask(colour, **extra):
            image = {"image": Image.new("RGB", (64, 64), colour)}
            prompt = {"prompt_token_ids": PREFIX + picture + [7, 8], "multi_modal_data": image}
            (output,) = engine.llm.generate(prompt | extra, sampling(), use_tqdm=False)
            return Answer.of(output), output.prompt_token_ids

        cold, expanded = ask("red", cache_salt="cold")
        engine.register("through the image", expanded[:-1])
        with engine.missing("media"):
            miss, _ = ask("red")
        assert miss.cached == 0
        assert miss.same(cold)

        engine.register("text", PREFIX)
        hit, _ = ask("red")
        assert hit.cached == 100
        assert hit.distance(cold) < ROUNDING
        with engine.zeroed("text", "attention"):
            assert ask("red")[0].distance(cold) > FAULT


def test_a_state_serves_only_the_adapter_whose_content_it_was_made_with(tmp_path):
    from vllm.lora.request import LoRARequest

    one, two = make_adapter(tmp_path / "one", 1), make_adapter(tmp_path / "two", 2)
    copy = shutil.copytree(one, tmp_path / "copy")
    first, second, renamed = (
        LoRARequest(path.name, number, str(path)) for number, path in enumerate((one, two, copy), 1)
    )
    with Engine("qwen3.5-small", tmp_path / "store", enable_lora=True, max_lora_rank=8) as engine:
        engine.register("base", PREFIX)
        base = engine.assert_exact_hit(REQUEST, 100)
        with engine.missing("adapter"):
            tuned = engine.ask(REQUEST, lora=first)
        assert tuned.cached == 0
        assert tuned.distance(base) > FAULT

        engine.register("tuned", PREFIX, lora_request=first)
        engine.assert_exact_hit(REQUEST, 100, lora=first)
        engine.assert_exact_hit(REQUEST, 100, lora=renamed)
        assert engine.assert_exact_hit(REQUEST, 100).same(base)
        with engine.missing("adapter"):
            assert engine.ask(REQUEST, lora=second).cached == 0

        make_adapter(two, 1)  # the files now match the state, but the loaded weights do not
        with engine.missing("adapter_changed"):
            assert engine.ask(REQUEST, lora=second).cached == 0


@pytest.mark.latest
def test_no_wrong_state_comes_from_a_step_that_also_runs_an_adapter(tmp_path):
    """Before 0.36, vLLM's CPU kernels give the base model's requests that adapter too."""
    from vllm.lora.request import LoRARequest

    lora = LoRARequest("one", 1, str(make_adapter(tmp_path / "one", 1)))
    options = {"enable_lora": True, "max_lora_rank": 8, "learn": True}
    prefix, has_fault = tokens(48, "beside"), vllm_is_before(36)
    with Engine("qwen3.5-small", tmp_path / "store", **options) as engine:
        request = [*prefix, 7]
        right = engine.cold(request, max_tokens=1)
        neighbour = engine.submit(tokens(9, "neighbour"), lora=lora, max_tokens=1000)
        while not engine.scheduler.running:
            engine.step()

        def beside_it(prompt):
            name = engine.submit(prompt, max_tokens=1)
            while name not in (answers := engine.step()):
                pass
            return answers[name]

        assert (beside_it(request).distance(right) > FAULT) == has_fault
        found = [beside_it([*prefix, n]).cached for n in range(100, 103)]
        assert found == ([0, 0, 0] if has_fault else [0, 48, 48])
        engine.steps.abort_request([neighbour])

        engine.learn(prefix)
        hit = engine.ask(request, max_tokens=1)
        assert (hit.cached, hit.distance(right) < ROUNDING) == (48, True)


@pytest.mark.parametrize("pooling", ["LAST", "MEAN", "CLS"])
def test_only_last_token_pooling_hits(pooling, tmp_path):
    from vllm.config import PoolerConfig

    options = {"runner": "pooling", "pooler_config": PoolerConfig(seq_pooling_type=pooling)}
    with Engine("qwen3.5-classifier", tmp_path, convert="classify", **options) as engine:

        def classify(**extra):
            (output,) = engine.llm.classify({"prompt_token_ids": REQUEST} | extra, use_tqdm=False)
            return output.num_cached_tokens, torch.tensor(output.outputs.probs).log()

        _, cold = classify()
        engine.register("p", PREFIX)
        if pooling != "LAST":
            with engine.missing("pooling"):
                cached, miss = classify()
            assert cached == 0
            assert torch.equal(miss, cold)
            return
        cached, hit = classify()
        assert cached == 100
        assert (hit - cold).abs().max() < ROUNDING
        with zeroed(engine.store, "p", "recurrent"):
            cached, wrong = classify()
        assert cached == 100
        assert (wrong - cold).abs().max() > FAULT
