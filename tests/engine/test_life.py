"""Hits beside everything else that an engine does."""

import json

import pytest

from engines import FAULT, ROUNDING, Engine, tokens

pytestmark = pytest.mark.engine
B = 640
SHORT, LONG = tokens(100, "short"), tokens(2 * B + 120, "long")


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Engine("qwen3.5-small", tmp_path_factory.mktemp("store")) as engine:
        engine.register("short", SHORT)
        engine.register("long", LONG)
        yield engine


@pytest.fixture
def engine(shared):
    shared.forget()
    yield shared
    assert shared.blocks_in_use() == 0


def test_a_batchs_shared_prefixes_are_built_into_memory_first(engine):
    before = engine.store.folder.data.read_bytes()
    for seed in ("one", "two"):
        starts = [tokens(length, seed + str(length)) for length in (70, 90)]
        batch = [{"prompt_token_ids": s + tokens(5, n)} for s in starts for n in range(3)]
        assert sorted(engine.api.prepare(engine.llm, [*batch, "Something else"])) == [70, 90]
        assert [each.cached for each in engine.ask_all(batch)] == [70] * 3 + [90] * 3
    engine.assert_exact_hit(batch[0]["prompt_token_ids"], 70)
    assert engine.api.explain(engine.llm, batch[0]).tokens_saved == 70
    with pytest.MonkeyPatch.context() as patch, pytest.warns(match="over 1 prefixes"):
        patch.setattr("prefixstore.client.building.in_memory.MAX_BATCH_STATES", 1)
        assert engine.api.prepare(engine.llm, batch) == [90]
    assert engine.ask(tokens(71, "one70")).cached == 0
    assert engine.api.prepare(engine.llm, []) == []
    assert engine.store.folder.data.read_bytes() == before


def test_hits_and_misses_share_a_step_with_decoding_requests(engine):
    prompts = [SHORT + tokens(5, 0), tokens(30, 1), SHORT + tokens(9, 2), LONG + tokens(3, 3)]
    expected = [engine.cold(prompt, max_tokens=8) for prompt in prompts]
    engine.ask([*LONG, 7])  # into memory, so that no request waits
    engine.forget()
    names = [engine.submit(prompts[0], max_tokens=8)]
    while not any(r.num_output_tokens for r in engine.scheduler.running):
        engine.steps.step()
    names += [engine.submit(prompt, max_tokens=8) for prompt in prompts[1:]]
    engine.steps.step()
    assert len(engine.scheduler.running) == 4
    answers = engine.finish()
    assert [answers[name].cached for name in names] == [100, 0, 100, len(LONG)]
    for name, cold in zip(names, expected, strict=True):
        assert answers[name].distance(cold) < ROUNDING


def test_whole_attention_blocks_of_a_long_prefix_are_shared_not_copied(engine):
    engine.assert_exact_hit(LONG + tokens(5, 0), len(LONG))
    before = engine.metric("tokens_saved", "prompt")
    for seed in (1, 2):
        engine.submit(LONG + tokens(5, seed))
    engine.steps.step()
    manager = engine.scheduler.kv_cache_manager
    first, second = (manager.get_block_ids(r.request_id)[-1] for r in engine.scheduler.running)
    assert first[:2] == second[:2]
    assert first[2] != second[2]
    engine.finish()
    assert engine.metric("tokens_saved", "prompt") - before == {"long": 2 * 120}
    engine.assert_exact_hit(LONG + tokens(5, 3), len(LONG))


def test_a_longer_local_hit_is_left_to_vllm_and_is_right(engine):
    request = SHORT + tokens(B, "document")
    first = engine.assert_exact_hit(request, 100)
    second = engine.ask(request)
    assert second.cached == B
    assert second.same(first)


def test_attention_blocks_that_vllm_holds_without_their_recurrent_state_cost_no_hit(engine):
    document = SHORT + tokens(2 * B, "document")
    engine.ask(document)  # vLLM keeps two attention blocks, and a recurrent state only after both
    engine.assert_exact_hit([*document[: B + 20], 7], 100)


@pytest.mark.parametrize("steps", [0, 1, 2, 3])
def test_an_abort_at_any_stage_spoils_nothing_that_others_share(engine, steps):
    doomed = engine.submit(LONG + tokens(B - 100, "doomed"), max_tokens=20)
    for _ in range(steps):
        engine.steps.step()
    engine.steps.abort_request([doomed])
    engine.assert_exact_hit(LONG + tokens(5, steps), len(LONG))


def test_an_abort_while_the_state_is_loading(engine):
    prefix = tokens(50, "loading")
    engine.register("loading", prefix)
    engine.ask([7, 8])
    with engine.store.locks.data(exclusive=True):  # holds up the load
        doomed = engine.submit([*prefix, 7])
        engine.steps.step()
        assert not engine.scheduler.running
        engine.steps.abort_request([doomed])
        engine.steps.step()
    engine.assert_exact_hit([*prefix, 8], 50)


@pytest.mark.latest
def test_hits_go_on_after_a_cache_reset_and_after_sleep(engine):
    right = engine.assert_exact_hit([*SHORT, 7], 100)
    assert engine.llm.reset_prefix_cache(reset_connector=True)
    assert engine.assert_exact_hit([*SHORT, 7], 100).same(right)
    engine.llm.sleep(level=1)
    engine.llm.wake_up()
    assert engine.assert_exact_hit([*SHORT, 7], 100).same(right)


def test_the_first_request_after_a_change_sees_it(engine):
    salted = {"prompt_token_ids": [*tokens(30, "change"), 7], "cache_salt": "tenant"}
    engine.register("change", tokens(30, "change"), common=True)
    assert engine.ask(salted).cached == 30
    engine.api.remove("change")
    with engine.missing("no_match"):
        assert engine.ask(salted).cached == 0


def test_corrected_bytes_replace_the_old_ones_in_memory_and_in_vllms_own_cache(engine):
    request = LONG + tokens(5, "corrected")
    right = engine.assert_exact_hit(request, len(LONG))
    with engine.zeroed("long", "attention"):
        assert engine.ask(request).distance(right) > FAULT  # and vLLM now caches two wrong blocks
        assert engine.register("long", LONG) == len(LONG)
        assert engine.ask(request).distance(right) > FAULT
        engine.register("long", LONG, force=True)
        again = engine.ask(request)
    assert again.cached == len(LONG)
    assert again.same(right)


@pytest.mark.parametrize("is_guarded", [True, False])
def test_a_request_that_runs_on_replaced_bytes_caches_nothing_for_others(
    engine, monkeypatch, is_guarded
):
    if not is_guarded:  # the negative control
        monkeypatch.setattr("prefixstore.compat.engine.set_salt", lambda request, salt: None)
    request = SHORT + tokens(engine.block - len(SHORT) + 3, "replaced")
    right = engine.cold(request)
    engine.forget()
    monkeypatch.setattr(engine.scheduler, "max_num_scheduled_tokens", 200)
    with engine.zeroed("short", "attention"):
        engine.submit(request)
        while not any(each.num_computed_tokens for each in engine.scheduler.running):
            engine.step()
    # The right bytes are back, and this request finds that out while the other has yet to run.
    monkeypatch.setattr(engine.scheduler.scheduler_config, "long_prefill_token_threshold", 100)
    engine.submit([*SHORT, 7])
    engine.finish()
    after = engine.ask(request)
    assert after.cached == (len(SHORT) if is_guarded else engine.block)
    assert (after.distance(right) < ROUNDING) == is_guarded
    engine.forget()


def test_prompts_that_are_built_in_one_step_are_exact(engine, tmp_path):
    prefixes = [tokens(length, "together")[::-1] for length in (2, 17, 64, 131, 300)]
    for prefix in prefixes:
        (tmp_path / f"{len(prefix)}.json").write_text(json.dumps({"prompt_token_ids": prefix}))
    assert all(each.built for each in engine.api.register(engine.llm, tmp_path))
    for prefix in prefixes:
        engine.assert_exact_hit([*prefix, 7, 8], len(prefix))


def test_no_request_can_write_the_store(engine):
    def contents():
        files = (path for path in engine.store.path.rglob("*") if path.is_file())
        return {path: path.read_bytes() for path in files}

    before = contents()
    for salt in ("prefixstore-" + "0" * 32, "prefixstore-..", "prefixstore-", "tenant"):
        assert engine.ask({"prompt_token_ids": [*SHORT, 7], "cache_salt": salt}).cached == 0
    extra = {"kv_transfer_params": {"capture": True, "store": str(engine.store.path)}}
    assert engine.ask([*SHORT, 7], extra_args=extra).cached == 100
    assert contents() == before
