"""What a hit costs under the settings that change how vLLM cuts a prefill. There is no model."""

import random
from contextlib import closing
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest

from engines import tokens, vllm_is_before

if vllm_is_before(35):
    pytest.skip("the replay needs vLLM 0.35 or later", allow_module_level=True)

import replay
from modelless import PAGE_BYTES, ModellessEngine, Setup
from traces import FIRST_IMAGE, turn
from vllm.config import SchedulerConfig
from vllm.v1.core.sched.scheduler import Scheduler

from prefixstore.common.errors import UnsupportedError
from prefixstore.compat import scheduling
from prefixstore.connector import PrefixStoreConnector
from prefixstore.engine.eligibility import Wait
from prefixstore.engine.held_up import MOST_STEPS_HELD_UP, MOST_STEPS_WITH_MEDIA
from prefixstore.protocol.orders import Loaded, Outcome

pytestmark = [pytest.mark.engine, pytest.mark.latest]
needs_0_36 = pytest.mark.skipif(vllm_is_before(36), reason="needs vLLM 0.36 or later")
B = 576
OURS = Setup(B, connector=True)


def cached(engine, prompt, steps=200):
    """Runs one request, which must end within these steps."""
    before = engine.computed
    engine.add(prompt)
    for _ in range(steps):
        engine.step()
        if not engine.live:
            return len(prompt) - (engine.computed - before)
    raise TimeoutError("The request was never scheduled.")


@needs_0_36
@pytest.mark.parametrize("unit", [None, 64])
@pytest.mark.parametrize("prefix", [70, 470, 540, B, B + 70])
def test_under_batch_invariance_every_request_ends_and_nearly_all_hit(prefix, unit):
    with closing(ModellessEngine(replace(OURS, chunk_alignment=64, unit=unit))) as engine:
        engine.register("p", tokens(prefix, "p"), common=True)
        state, missed = engine.fingerprint.fitted(prefix), set()
        ends = [state + 64, state + 65, B, B + 1, B + 2, 2 * B + 1, 2 * B + 2]
        for length in sorted({prefix + 1, prefix + 2, *(each for each in ends if each > prefix)}):
            engine.scheduler.reset_prefix_cache()
            prompt = tokens(prefix, "p") + tokens(length - prefix, length)
            if cached(engine, prompt) != state:
                missed.add(length)
        assert state == {70: 64, 470: 448, 540: 512, B: 512, B + 70: 640}[prefix]
        assert missed == {(state // B + 1) * B + 1}
        assert engine.parts.telemetry.amounts()["misses"]["unschedulable"] == 1


@needs_0_36
@pytest.mark.parametrize("has_other_traffic", [False, True])
def test_an_offer_that_vllm_never_takes_is_withdrawn(monkeypatch, has_other_traffic):
    """As on a vLLM with a rule that we do not know."""
    monkeypatch.setattr("prefixstore.protocol.caching.Caching.can_resume", lambda *_: True)
    prompt = tokens(B + 1, "p")
    with closing(ModellessEngine(replace(OURS, chunk_alignment=64))) as engine:
        engine.register("p", prompt[:540])
        monkeypatch.setattr("prefixstore.engine.held_up.MOST_STEPS_HELD_UP", float("inf"))
        stuck = engine.add(prompt)

        def run(steps):
            for number in range(steps):
                if has_other_traffic:
                    engine.add(tokens(30, number))
                engine.step()

        run(100)
        assert stuck.num_computed_tokens == 0
        monkeypatch.setattr("prefixstore.engine.held_up.MOST_STEPS_HELD_UP", 4)
        run(3)
        assert stuck.is_finished()
        assert engine.parts.telemetry.amounts()["misses"]["unschedulable"] == 1


def test_a_request_that_only_waits_for_room_keeps_its_offer():
    with closing(ModellessEngine(replace(OURS, pages=8))) as engine:
        engine.register("p", tokens(100, "p"))
        assert cached(engine, [*tokens(100, "p"), 7]) == 100
        engine.add(tokens(30, "long answer"), [0] * 100)
        engine.step()
        assert cached(engine, [*tokens(100, "p"), 8]) == 100
        assert len(engine.live) == 0


@needs_0_36
@pytest.mark.parametrize("learn", [False, True])
@pytest.mark.parametrize(("prefix", "longest"), [(455, 30), (565, 30), (300, 400), (955, 400)])
def test_under_the_match_unit_hits_take_about_as_many_passes_as_stock(prefix, longest, learn):
    def traffic():
        rng = random.Random(0)
        suffixes = (tokens(rng.randint(5, longest), n) for n in range(300))
        return [[turn(tokens(prefix, "p") + suffix, None)] for suffix in suffixes]

    engine = ModellessEngine(replace(OURS, unit=64, learn=learn))
    if not learn:
        engine.register("p", tokens(prefix, "p"))
    ours = replay.play(engine, traffic())
    stock = replay.play(ModellessEngine(Setup(B, unit=64)), traffic())
    assert ours.passes <= 1.1 * stock.passes
    assert ours.computed <= stock.computed


@needs_0_36
def test_under_the_match_unit_a_hit_that_takes_one_pass_is_exact_to_the_token():
    with closing(ModellessEngine(replace(OURS, unit=64))) as engine:
        engine.register("p", prefix := tokens(455, "p"))
        found = [cached(engine, prefix + tokens(new, new)) for new in (24, 57, 58)]
        assert found == [455, 455, 448]
        assert engine.passes == 3


def test_with_a_drafter_a_learned_state_holds_no_block_that_vllm_keeps():
    prefix = tokens(2 * B + 96, "p")
    with closing(ModellessEngine(replace(OURS, learn=True, lookahead=1))) as engine:
        *_, last = [cached(engine, prefix + tokens(9, n)) for n in range(4)]
        (state,) = engine.parts.learner.states.by_id.values()
        assert (last, state.entry.start) == (len(prefix), 2 * B)
        assert not engine.scheduler.connector.has_unordered_loads


def test_vllm_zeroes_only_the_blocks_that_no_copy_overwrites():
    steps = []
    with closing(ModellessEngine(OURS)) as engine:
        engine.register("p", prefix := tokens(B + 9, "p"))
        engine.watch = steps.append
        assert cached(engine, prefix + tokens(B, "more")) == len(prefix)
    zeroed = [block for step in steps for block in step.new_block_ids_to_zero or ()]
    copies = [copy for step in steps for copy in step.kv_connector_metadata.orders.inject]
    assert len(zeroed) == 1  # of its three attention blocks
    assert not set(zeroed) & {block for copy in copies for block in copy.blocks}


def steps_to_first_token(engine, prompts):
    ended = {}
    for number, prompt in enumerate(prompts):
        engine.add(prompt, when_done=lambda number=number: ended.setdefault(number, engine.steps))
    with closing(engine):
        engine.run()
    return [ended[number] for number in range(len(prompts))]


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(("prefix", "rest"), [(450, 20), (450, 900), (1300, 20), (1100, 900)])
def test_those_who_teach_or_wait_keep_their_place_before_a_backlog(prefix, rest, is_async):
    prompts = [tokens(prefix, "p") + tokens(rest, n) for n in range(3)]
    prompts += [tokens(500, f"backlog {n}") for n in range(200)]
    stock = steps_to_first_token(ModellessEngine(Setup(B, is_async=is_async)), prompts)
    engine = ModellessEngine(replace(OURS, learn=True, is_async=is_async))
    ours = steps_to_first_token(engine, prompts)
    assert engine.parts.telemetry.amounts()["hits"]["(learned)"] == 1
    assert max(a - b for a, b in zip(ours, stock, strict=True)) <= 3


@pytest.mark.parametrize("learn", [False, True])
@pytest.mark.parametrize("unit", [None, pytest.param(64, marks=needs_0_36)])
@pytest.mark.parametrize("length", [700, 1000, 4000, 20_000])
def test_choices_behind_a_registered_prompt_compute_no_more_than_on_stock(length, unit, learn):
    prompt = tokens(100, "p") + tokens(length, "long")
    stock = ModellessEngine(Setup(B, unit=unit))
    ours = ModellessEngine(replace(OURS, learn=learn, unit=unit))
    ours.register("p", prompt[:100])
    steps = [steps_to_first_token(engine, [prompt] * 4) for engine in (stock, ours)]
    assert ours.computed < stock.computed
    stops_at_checkpoint = learn and vllm_is_before(36)
    assert max(steps[1]) <= max(steps[0]) + 3 + stops_at_checkpoint


def test_without_waiting_those_choices_would_compute_more(monkeypatch):
    monkeypatch.setattr(
        "prefixstore.engine.scheduler.Scheduler._waits_for_sibling", lambda *_: False
    )
    prompt = tokens(100, "p") + tokens(4000, "long")
    stock, ours = ModellessEngine(Setup(B)), ModellessEngine(OURS)
    ours.register("p", prompt[:100])
    for engine in (stock, ours):
        steps_to_first_token(engine, [prompt] * 4)
    assert ours.computed > 1.5 * stock.computed


@pytest.mark.parametrize("registered", [0, 100])
@pytest.mark.parametrize("threshold", [256, 512])
def test_chunks_that_vllm_itself_cuts_inside_blocks_make_no_sibling_wait(threshold, registered):
    document = tokens(100, "p") + tokens(20_000, "long")

    def steps(setup):
        with closing(ModellessEngine(replace(setup, threshold=threshold))) as engine:
            if setup.connector and registered:
                engine.register("p", document[:registered], is_loaded=True)
            engine.add(document + tokens(2000, "first"))
            for _ in range(30):
                engine.step()
            engine.add(document + tokens(2000, "second"))
            engine.run()
        return engine.steps_taken

    assert max(a - b for a, b in zip(steps(OURS), steps(Setup(B)), strict=True)) <= 3


def test_a_pause_that_vllm_will_not_schedule_is_given_up():
    """As with a drafter that reads several tokens ahead."""
    with closing(ModellessEngine(replace(OURS, learn=True))) as engine:
        engine.scheduler.num_prefill_lookahead = 4
        for number in range(4):
            assert cached(engine, [*tokens(96, "p"), number], steps=8) <= 0
        assert (engine.preemptions, engine.parts.learner.states.by_id) == (3, {})
        assert [cached(engine, tokens(96, "p") + tokens(9, n)) for n in range(2)] == [0, 96]


def test_a_refused_request_with_a_running_ones_id_stops_nothing():
    from vllm.v1.request import Request

    with closing(ModellessEngine(OURS)) as engine:
        running = engine.add(tokens(30, "running"))
        refused = Request(running.request_id, [0], running.sampling_params, None)
        refused.abort_immediately = True
        engine.scheduler.add_request(refused)
        assert engine.scheduler.requests[running.request_id] is running
        assert refused.request_id != running.request_id


@needs_0_36
@pytest.mark.parametrize("reply", [1, B + 1])
@pytest.mark.parametrize("is_async", [False, True])
def test_a_hit_that_runs_past_a_blocks_end_leaves_no_state_for_that_block(is_async, reply):
    def reach_after(start):
        request = tokens(B + 7, "p")
        with closing(ModellessEngine(replace(OURS, unit=64, is_async=is_async))) as engine:
            engine.register("p", request[:start])
            engine.add(request, [0] * reply)
            engine.run()
            follower = engine.add([*request[:B], 1, 2])
            manager = engine.scheduler.kv_cache_manager
            return engine.passes, manager.get_computed_blocks(follower)[1]

    assert reach_after(B - 11) == (1, 0)
    assert reach_after(B - 64) == (1, B)  # from the grid, vLLM keeps it from inside the pass


@pytest.mark.parametrize("seed", range(30))
def test_in_a_burst_of_nested_prefixes_nobody_ends_over_eight_steps_later(seed):
    rng, document = random.Random(seed), tokens(1600, "nested")
    depths = rng.choices(range(50, 1600), k=8) if seed else [50, *range(100, 1100, 64)]
    prompts = [
        document[:depth] + tokens(rng.randrange(20, 99), n) for n, depth in enumerate(depths)
    ]
    stock = steps_to_first_token(ModellessEngine(Setup(B)), prompts)
    ours = steps_to_first_token(ModellessEngine(replace(OURS, learn=True)), prompts)
    assert max(a - b for a, b in zip(ours, stock, strict=True)) <= 8


def test_no_state_reaches_past_the_tokens_that_are_recorded(monkeypatch):
    monkeypatch.setattr("prefixstore.engine.learning.places.MAX_TOKENS", 2 * B)
    prefix = tokens(2 * B + 12, "p")
    with closing(ModellessEngine(replace(OURS, learn=True))) as engine:
        assert [cached(engine, prefix + tokens(9, n)) for n in range(40)][-1] == 2 * B
        assert not engine.parts.learner.states.by_id


@pytest.mark.parametrize("is_told_for_whom", [True, False])
def test_hits_lose_no_step_where_vllm_holds_attention_past_the_prefix(
    is_told_for_whom, monkeypatch
):
    if not is_told_for_whom:
        monkeypatch.setattr(PrefixStoreConnector, "tokens_to_share", lambda _, __, held: held)
    document = tokens(5 * B, "p")
    with closing(ModellessEngine(OURS)) as engine:
        engine.register("p", document[: B + 100], is_loaded=True)
        assert cached(engine, [*document, 7]) == B + 100
        steps = []
        engine.watch = steps.append
        engine.add([*document[: 2 * B + 9], 8])
        engine.step()
        (first_chunk,) = steps[0].scheduled_new_reqs
        assert first_chunk.num_computed_tokens == (B + 100 if is_told_for_whom else 0)


@pytest.mark.parametrize("learn", [False, True])
def test_a_hit_shares_its_blocks_where_vllm_holds_attention_past_the_prefix(learn):
    document, length = tokens(8 * B, "p"), 2 * B + 96
    with closing(ModellessEngine(replace(OURS, learn=learn))) as engine:
        if learn:
            found = [cached(engine, document[:length] + tokens(9, n)) for n in range(3)]
            assert found[-1] == length
        else:
            engine.register("p", document[:length], is_loaded=True)
        engine.scheduler.reset_prefix_cache()
        cached(engine, [*document, 7])
        before = engine.parts.telemetry.amounts()["prompt_tokens"]
        assert cached(engine, [*document[: 4 * B + 9], 8]) == length
        after = engine.parts.telemetry.amounts()["prompt_tokens"]
        assert after["vllm"] - before["vllm"] == 2 * B
        # As on stock, that request has left a recurrent state where the attention blocks ended.
        assert cached(engine, [*document[: 4 * B + 9], 9]) == 4 * B


@needs_0_36
def test_under_the_unit_a_hit_on_the_grid_loses_no_step_to_the_longer_state():
    prefix = tokens(2 * B + 206, "p")
    with closing(ModellessEngine(replace(OURS, unit=64))) as engine:
        engine.register("p", prefix, is_loaded=True)
        cached(engine, prefix + tokens(9, "leaves attention up to the grid, and no state there"))
        assert cached(engine, prefix + tokens(500, "long")) == 2 * B + 192
        assert engine.steps_taken[-1] == 1


def test_no_blocks_are_shared_for_a_state_that_may_not_be_loaded():
    document = tokens(8 * B + 9, "p")
    setup = replace(OURS, host_budget=5 * PAGE_BYTES, device_budget=0)
    with closing(ModellessEngine(setup)) as engine:
        engine.register("short", document[:96], is_loaded=True)
        engine.register("over the budget", document[: 4 * B + 96])
        cached(engine, document)
        steps = []
        engine.watch = steps.append
        assert cached(engine, [*document[: 6 * B + 9], 7]) == 96
        assert steps[0].scheduled_new_reqs


@needs_0_36
@pytest.mark.parametrize("blocks", [0, 1, 5])
@pytest.mark.parametrize("pages", range(14, 19))
def test_a_hit_is_given_up_if_the_request_would_fit_only_without_it(pages, blocks):
    prefix = tokens(blocks * B + 100, "p")

    def steps(setup):
        engine = ModellessEngine(replace(setup, pages=pages + blocks))
        if setup.connector:
            engine.register("p", prefix, is_loaded=True)
        engine.add(tokens(20, "decodes for long"), [0] * 400)
        engine.step()
        engine.add(prefix + tokens(1500, "new"))
        with closing(engine):
            engine.run()
        assert engine.preemptions == 0
        return engine.steps_taken[1]

    assert steps(OURS) <= steps(Setup(B)) + MOST_STEPS_HELD_UP


@pytest.mark.parametrize(
    ("pages", "ahead"),
    [(3300, tokens(30_000, "long")), (120, tokens(100, "short") + tokens(45_000, "long"))],
    ids=["for the step's tokens", "for another's blocks"],
)
def test_a_request_that_waits_behind_a_long_prefill_keeps_its_hit(pages, ahead):
    prefix = tokens(20_300, "p")
    with closing(ModellessEngine(replace(OURS, pages=pages))) as engine:
        engine.register("short", tokens(100, "short"), is_loaded=True)
        engine.register("p", prefix, is_loaded=True)
        engine.add(ahead)
        engine.add(prefix + tokens(500, "new"))
        engine.run()
        assert engine.steps_taken[1] > 3
        assert engine.parts.telemetry.amounts()["tokens_saved"]["p"] == len(prefix)


@pytest.mark.parametrize(
    "longer", ["learned, without its blocks", "stored, over the budget", "stored, damaged"]
)
def test_a_shorter_state_hits_where_a_longer_one_is_not_to_be_had(longer, monkeypatch):
    document, memory = tokens(21 * B, "p"), {"host_budget": 8 * PAGE_BYTES, "device_budget": 0}
    if longer.endswith("damaged"):
        memory = {}
        monkeypatch.setattr("modelless.Loaded", partial(Loaded, outcome=Outcome.FAILED))
    with closing(ModellessEngine(replace(OURS, learn=True, **memory))) as engine:
        engine.register("short", document[: 3 * B + 100], is_loaded=True)
        if longer.startswith("learned"):
            found = [cached(engine, document[: 8 * B + 496] + tokens(9, n)) for n in range(4)]
            assert found[-1] == 8 * B + 496
        else:
            engine.register("long", document[: 8 * B + 496])
        engine.scheduler.reset_prefix_cache()
        cached(engine, document[: 4 * B + 5] + tokens(3 * B, "leaves attention blocks alone"))
        assert cached(engine, document[: 8 * B + 496] + tokens(9, "last")) == 3 * B + 100


@needs_0_36
def test_a_request_that_vllm_admits_though_it_was_told_to_wait_is_counted(monkeypatch):
    """As when it skips caches, while its adapter is being hashed."""
    monkeypatch.setattr("prefixstore.engine.scheduler.Scheduler._obstacle", lambda *_: Wait.ADAPTER)
    with closing(ModellessEngine(OURS)) as engine:
        request = engine.add(tokens(300, "p"))
        monkeypatch.setattr(type(request), "skip_reading_external_kv", True)
        engine.step()
        assert engine.parts.telemetry.amounts()["prompt_tokens"]["computed"] == 300


@pytest.mark.parametrize(("version", "first_chunk"), [("0.35.0", B - 448), ("0.36.0", 2 * B)])
def test_on_vllm_0_35_a_hit_stops_at_its_blocks_end(monkeypatch, version, first_chunk):
    monkeypatch.setattr("prefixstore.compat.engine.vllm_version", lambda: version)
    with closing(ModellessEngine(replace(OURS, unit=64))) as engine:
        engine.register("p", prefix := tokens(448, "p"), is_loaded=True)
        request = engine.add(prefix + tokens(2 * B, "new"))
        engine.step()
        assert request.num_computed_tokens == 448 + first_chunk


def test_on_vllm_0_35_the_unit_is_refused_without_our_scheduler_class(monkeypatch):
    monkeypatch.setattr("prefixstore.compat.engine.vllm_version", lambda: "0.35.0")
    monkeypatch.setattr(scheduling, "install", lambda config: None)
    with pytest.raises(UnsupportedError, match="Unset VLLM_KV_CACHE_LAYOUT"):
        ModellessEngine(replace(OURS, unit=64))


class UsersScheduler(Scheduler):
    def _get_local_prefix_cache_hit(self, *arguments):
        return super()._get_local_prefix_cache_hit(*arguments)


def test_our_scheduler_class_derives_from_the_users():
    config = SchedulerConfig(
        max_model_len=1024, is_encoder_decoder=False, scheduler_cls=UsersScheduler
    )
    scheduling.install(SimpleNamespace(scheduler_config=config))
    assert config.get_scheduler_cls().__base__ is UsersScheduler


@pytest.mark.parametrize("has_neighbour", [False, True])
def test_a_hit_that_strands_a_request_before_its_image_is_given_up(has_neighbour):
    """After the hit, a chunk must end at the block's end, where vLLM may not split the image."""
    text = tokens(455, "p")
    with closing(ModellessEngine(replace(OURS, splits_images=False))) as engine:
        engine.register("p", text, is_loaded=True)
        if has_neighbour:
            engine.add([7, *[FIRST_IMAGE] * 10, 7], [0] * 10 * MOST_STEPS_WITH_MEDIA)
        stranded = engine.add([*text, 7, *[FIRST_IMAGE + 1] * 200, *tokens(B, "question")])
        for _ in range(MOST_STEPS_WITH_MEDIA):
            engine.step()
        assert stranded.num_computed_tokens == 456
        for _ in range(10):
            engine.step()
        assert stranded.is_finished()


@pytest.mark.parametrize("lookahead", [1, 3])
def test_with_whole_images_no_pause_falls_where_a_drafter_reads_into_one(lookahead):
    setup = replace(OURS, learn=True, caching=False, splits_images=False, lookahead=lookahead)
    with closing(ModellessEngine(setup)) as engine:
        prompts = ([*tokens(100, "p"), *[FIRST_IMAGE + n] * 50, 7, 8, 9] for n in range(3))
        assert [cached(engine, each, steps=4) for each in prompts] == [0, 0, 100 - lookahead]
