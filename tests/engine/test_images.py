"""Learned prefixes that hold images, on the vision miniature."""

import numpy
import pytest

from engines import FAULT, ROUNDING, Engine, tokens, vllm_is_before
from miniatures import VISION_TOKENS, VOCABULARY
from pictures import picture

pytestmark = [pytest.mark.engine, pytest.mark.latest]
MODEL, LIMITS = "qwen3.5-vision", {"limit_mm_per_prompt": {"image": 3, "video": 1}}
START, END, IMAGE, VIDEO = range(VOCABULARY, VOCABULARY + len(VISION_TOKENS))
TEXT, IMAGE_TOKENS = 40, 16
"""Requests have so much text, and then their images, each between a start and an end token."""
BEFORE_IMAGE = TEXT + 1
AFTER_IMAGE = BEFORE_IMAGE + IMAGE_TOKENS
AFTER_TWO = AFTER_IMAGE + 2 + IMAGE_TOKENS
ONE, OTHER = picture(1), picture(2)


@pytest.fixture(scope="module", autouse=True)
def position_embeddings_without_triton():
    """Triton's interpreter, which some lanes use, makes NaN of the vision tower's bfloat16."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("vllm.model_executor.models.qwen3_vl.HAS_TRITON", False)
        yield


def request(images, question, text=TEXT, **more):
    prompt = tokens(text, "text") + [START, IMAGE, END] * len(images) + tokens(5, question)
    return {"prompt_token_ids": prompt, "multi_modal_data": {"image": images}} | more


def about_a_video(question, seed=0):
    frames = numpy.stack([picture(seed + number, 64, 64) for number in range(4)])
    facts = {"fps": 2, "duration": 2, "total_num_frames": 4, "frames_indices": [0, 1, 2, 3]}
    prompt = [*tokens(TEXT, "text"), START, VIDEO, END, *tokens(5, question)]
    video = (frames, facts | {"do_sample_frames": False})
    return {"prompt_token_ids": prompt, "multi_modal_data": {"video": video}}


def ask(engine, prompt, salt):
    name = engine.submit(prompt, salt, max_tokens=4)
    return engine.finish()[name]


def teach(engine, salt, make):
    """Two questions, and the longest state that they leave."""
    for question in ("first", "second"):
        ask(engine, make(question), salt)
    states = (each for each in engine.learner.states.by_id.values() if each.scope.key[0] == salt)
    return max(states, key=lambda each: each.entry.length)


def check_a_hit(engine, salt, state, prompt, length):
    """With the tokens generated afterwards, whose positions depend on the image's shape."""
    hit, right = ask(engine, prompt, salt), engine.cold(prompt, length, max_tokens=4)
    assert (hit.cached, hit.same(right)) == (length, True)
    engine.zero_learned(state)
    wrong = ask(engine, prompt, salt)
    assert (wrong.cached, wrong.distance(right) > FAULT) == (length, True)


class TestWithDefaults:
    @pytest.fixture(scope="class")
    def engine(self, tmp_path_factory):
        with Engine(MODEL, tmp_path_factory.mktemp("store"), learn=True, **LIMITS) as engine:
            yield engine

    @pytest.mark.parametrize(
        ("images", "length"),
        [([ONE], AFTER_IMAGE), ([picture(3, 256, 64)], AFTER_IMAGE), ([ONE, OTHER], AFTER_TWO)],
        ids=["square", "wide", "two"],
    )
    def test_the_third_question_hits_at_the_images_end(self, engine, images, length, tmp_path):
        salt = tmp_path.name
        state = teach(engine, salt, lambda question: request(images, question))
        check_a_hit(engine, salt, state, request(images, "third"), length)

    def test_an_image_across_a_blocks_end(self, engine):
        text = engine.block - IMAGE_TOKENS // 2 + 3
        # It pauses at the block's end, as the oracle does, so vLLM's block has the oracle's bytes.
        engine.cold(request([ONE], "earlier", text), engine.block, "across")
        state = teach(engine, "across", lambda question: request([ONE], question, text))
        assert ask(engine, request([OTHER], "third", text), "across").cached == 0
        check_a_hit(engine, "across", state, request([ONE], "third", text), text + 17)

    def test_a_video(self, engine):
        state = teach(engine, "video", about_a_video)
        (video,) = state.media
        assert ask(engine, about_a_video("third", seed=9), "video").cached == 0
        check_a_hit(engine, "video", state, about_a_video("third"), video.end)

    def test_the_encoder_does_not_run_for_an_image_that_a_hit_covers(self, engine, monkeypatch):
        teach(engine, "encoder", lambda question: request([ONE], question))
        engine.steps.reset_encoder_cache()
        encoded, schedule = [], engine.scheduler.schedule

        def watched(*arguments):
            step = schedule(*arguments)
            encoded.extend(step.scheduled_encoder_inputs.values())
            return step

        monkeypatch.setattr(engine.scheduler, "schedule", watched)
        assert ask(engine, request([ONE, OTHER], "third"), "encoder").cached == AFTER_IMAGE
        assert encoded == [[1]]

    @pytest.mark.parametrize("change", ["picture", "pixel", "order", "settings", "sent as text"])
    def test_no_request_gets_another_images_state(self, engine, change):
        retouched = ONE.copy()
        retouched.putpixel((5, 5), tuple(value ^ 1 for value in ONE.getpixel((5, 5))))
        as_text = tokens(TEXT, "text") + [START, *[IMAGE] * IMAGE_TOKENS, END] * 2 + [7]
        unscaled = {"mm_processor_kwargs": {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}}
        prompt = {
            "picture": request([picture(4), OTHER], "third"),
            "pixel": request([retouched, OTHER], "third"),
            "order": request([OTHER, ONE], "third"),
            "settings": request([ONE, OTHER], "third", **unscaled),
            "sent as text": as_text,
        }[change]
        engine.zero_learned(teach(engine, change, lambda question: request([ONE, OTHER], question)))
        answer = ask(engine, prompt, change)
        assert answer.cached == 0
        assert answer.distance(engine.cold(prompt, max_tokens=4)) < ROUNDING
        assert ask(engine, request([ONE, OTHER], "fourth"), change).cached == AFTER_TWO

    def test_a_request_that_is_preempted_after_its_hit_computes_the_image_itself(self, engine):
        teach(engine, "preempted", lambda question: request([ONE], question))
        name = engine.submit(prompt := request([ONE], "third"), "preempted", max_tokens=4)
        engine.step()
        engine.steps.reset_encoder_cache()
        assert engine.llm.reset_prefix_cache(reset_running_requests=True)
        answer = engine.finish()[name]
        assert answer.cached == AFTER_IMAGE
        assert answer.distance(engine.cold(prompt, max_tokens=4)) < ROUNDING

    def test_new_images_share_the_text_before_them(self, engine):
        pictures = iter(map(picture, range(10, 20)))
        state = teach(engine, "new", lambda question: request([next(pictures)], question))
        check_a_hit(engine, "new", state, request([ONE], "third"), BEFORE_IMAGE)

    def test_a_uuid_is_trusted_until_vllms_own_cache_is_reset(self, engine):
        def named(question, image=ONE, uuid="cat"):
            return request([image], question, multi_modal_uuids={"image": [uuid]})

        teach(engine, "uuid", named)
        assert ask(engine, named("third", OTHER), "uuid").cached == AFTER_IMAGE
        assert ask(engine, named("third", uuid="cat2"), "uuid").cached == 0
        engine.forget()
        assert ask(engine, named("fourth", OTHER), "uuid").cached <= BEFORE_IMAGE

    def test_an_endless_uuid_ends_the_prefix(self, engine):
        uuids = {"multi_modal_uuids": {"image": ["x" * 2000]}}
        state = teach(engine, "long", lambda question: request([ONE], question, **uuids))
        assert state.entry.length == BEFORE_IMAGE


def test_whole_images_and_room_for_one_in_the_encoder(tmp_path):
    options = {"disable_chunked_mm_input": True, "enable_prefix_caching": False}
    with Engine(MODEL, tmp_path, learn=True, **LIMITS, **options) as engine:
        # vLLM has no flag for this, and never sets it below the size of one image.
        engine.scheduler.max_num_encoder_input_tokens = IMAGE_TOKENS
        prompts = [request([ONE, OTHER, picture(20 + n)], n) for n in range(8)]
        answers = engine.ask_all(prompts, max_tokens=1)
        assert sum(each.cached >= AFTER_TWO for each in answers) >= 5
        for answer, prompt in zip(answers, prompts, strict=True):
            assert answer.distance(engine.cold(prompt, max_tokens=1)) < ROUNDING


@pytest.mark.skipif(vllm_is_before(36), reason="on CPU, earlier ones cannot prune")
def test_with_pruning_a_prefix_ends_before_the_first_items_start_token(tmp_path):
    """vLLM's engine would die on a chunk that began between that token and the image."""
    with Engine(MODEL, tmp_path, learn=True, video_pruning_rate=0.5, **LIMITS) as engine:
        state = teach(engine, "pruned", lambda question: request([ONE], question))
        check_a_hit(engine, "pruned", state, request([ONE], "third"), TEXT)
        engine.register("with the start token", [*tokens(TEXT, "text"), START])
        with engine.missing("media"):
            ask(engine, request([ONE], "fourth"), None)
        engine.register("text", tokens(TEXT, "text"))
        with engine.missing("media"):  # the hit would have a chunk stop where the image begins
            ask(engine, request([ONE], "fifth", text=engine.block - 1), None)
