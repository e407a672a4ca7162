"""vLLM's real scheduler with no model: what learning computes, and that each advice holds."""

import itertools
import json
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from engines import tokens, vllm_is_before

if vllm_is_before(35):
    pytest.skip("the replay needs vLLM 0.35 or later", allow_module_level=True)

import replay
from fairness import CASES, Case, compare
from modelless import PAGE_BYTES, TOKEN_SECONDS, ModellessEngine, Setup
from traces import least_possible, turn
from traffic_shapes import SHAPES, shape

from prefixstore.engine.learning.learned import Learned, LearnedStates

pytestmark = [pytest.mark.engine, pytest.mark.latest]
STOCK = Setup()
PLAIN = replace(STOCK, connector=True)
LEARNING = replace(PLAIN, learn=True)
ALONE = replace(LEARNING, device_budget=0)
STATE = 4 * PAGE_BYTES
needs_0_36 = pytest.mark.skipif(vllm_is_before(36), reason="vLLM 0.35 cuts more prefills")


def classification(length=470, prompts=1, salt=None):
    requests = (tokens(length, n % prompts) + tokens(24, f"query {n}") for n in range(400))
    return [[turn(each, None, salt)] for each in requests]


def documents():
    texts = [tokens(2000 + 37 * n, f"document {n}") for n in range(40)]
    return [
        [turn(text + tokens(40, (n, q)), None) for q in range(5)] for n, text in enumerate(texts)
    ]


def conversations():
    def turns(number):
        history = tokens(300, number)
        for count in range(8):
            yield turn(history, reply := tokens(5, (number, count)))
            history = history + reply + tokens(150, (count, number))

    return [list(turns(number)) for number in range(24)]


def play(setup, traffic, registered=(), common=False):
    engine = ModellessEngine(setup)
    for number, prefix in enumerate(registered):
        engine.register(f"prompt {number}", prefix, common)
    return replay.play(engine, traffic)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("unit", [None, 64])
@pytest.mark.parametrize("make", [partial(classification, 464), documents, conversations])
def test_learning_never_computes_more_than_stock_and_status_counts_it(make, unit, is_async):
    traffic, flags = make(), {"unit": unit, "is_async": is_async}
    stock, ours = (play(replace(each, **flags), traffic) for each in (STOCK, LEARNING))
    assert ours.status.computed == ours.computed <= stock.computed
    assert ours.seconds <= stock.seconds * 1.005
    assert ours.status.prompt_tokens == sum(len(t.prompt) for turns in traffic for t in turns)
    if make is not conversations:
        assert ours.computed < 1.15 * least_possible(traffic)


@pytest.mark.parametrize(
    ("flag", "setup", "traffic", "registered"),
    [
        ("--learn", PLAIN, classification(), []),
        ("--prefix-match-unit", LEARNING, conversations(), []),
        ("--learn-budget", replace(ALONE, learn_budget=6 * STATE), classification(470, 20), []),
        (
            "--host-budget",
            replace(PLAIN, host_budget=STATE // 2, device_budget=0),
            classification(),
            [0],
        ),
        (
            "--common",
            PLAIN,
            [[t._replace(salt=f"{n}")] for n, (t,) in enumerate(classification())],
            [0],
        ),
        pytest.param("--prefix-match-unit", LEARNING, classification(565), [], marks=needs_0_36),
        (
            "--no-enable-prefix-caching",
            replace(LEARNING, checkpoints_in_pass=False),
            classification(565),
            [],
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_following_the_advice_gains_about_what_it_said(flag, setup, traffic, registered):
    prefixes = [tokens(470, seed) for seed in registered]
    before = play(setup, traffic, prefixes)
    (advice,) = (each for each in before.status.advice if each.flags[0] == flag)
    after = play(replay.with_flags(setup, advice.flags), traffic, prefixes, flag == "--common")
    if advice.passes:
        assert before.passes - after.passes == pytest.approx(advice.passes, rel=0.2)
        assert after.computed <= before.computed
    else:
        assert before.computed - after.computed == pytest.approx(advice.tokens, rel=0.2)
    assert after.status.advice == []


@pytest.mark.parametrize("name", SHAPES)
def test_no_shape_costs_more_than_on_stock(name):
    traffic = [[turn(line.prompt, None, line.salt)] for line in shape(name, 200)]
    stock = play(STOCK, traffic)
    for setup in (LEARNING, ALONE):
        ours = play(setup, traffic)
        assert ours.computed < stock.computed
        # These hits save under 50 tokens each, which barely repays their copies from the host.
        most = 1.01 if (name, setup) == ("products", ALONE) else 1.005
        assert ours.seconds <= stock.seconds * most


def bursts_and_lulls(setup):
    """The modelled time of each stretch, behind a prompt too short to repay a lone copy."""
    queries, seconds = itertools.count(), []
    with closing(ModellessEngine(setup)) as engine:
        for at_once in (32, 1, 32):
            before = engine.modelled_seconds
            for _ in range(640 // at_once):
                for _ in range(at_once):
                    engine.add(tokens(48, "p") + tokens(20, next(queries)))
                engine.run()
            seconds.append(engine.modelled_seconds - before)
    return seconds


def test_a_short_state_in_host_memory_is_held_only_while_its_hits_share_steps(monkeypatch):
    def against_stock():
        return [a / b for a, b in zip(bursts_and_lulls(ALONE), stock, strict=True)]

    stock = bursts_and_lulls(STOCK)
    bursts, lull, later_bursts = against_stock()
    assert max(bursts, later_bursts) < 0.6
    assert lull < 1.15
    monkeypatch.setattr(LearnedStates, "drop_if_it_is_a_loss", lambda *_: None)
    assert against_stock()[1] > 2


@needs_0_36
def test_under_the_unit_no_state_crosses_the_bus_to_save_what_vllm_would(monkeypatch):
    """Some of these requests end so soon that vLLM's own checkpoint is inside the prefix."""

    def seconds(setup):
        traffic = [[turn(tokens(565, "p") + tokens(5 + n % 20, n), None)] for n in range(200)]
        return replay.play(ModellessEngine(replace(setup, unit=64)), traffic, at_once=1).seconds

    stock = seconds(STOCK)
    assert seconds(ALONE) <= 1.02 * stock
    monkeypatch.setattr(Learned, "note_stock_checkpoint", lambda *_: None)
    assert seconds(ALONE) > 1.5 * stock


def in_a_full_cache(setup, name):
    """The cache holds a few of the sixteen requests that are under way."""
    prompts = [line.prompt for line in shape(name, 100)]
    registered = [prompts[0][:60]] if setup == PLAIN else []
    return play(replace(setup, pages=60), [[turn(each, None)] for each in prompts], registered)


@pytest.mark.parametrize("setup", [PLAIN, LEARNING], ids=["registered", "learned"])
@pytest.mark.parametrize("name", ["rag", "pairs", "choices"])
def test_in_a_full_cache_hits_get_nobody_preempted(name, setup):
    stock, ours = in_a_full_cache(STOCK, name), in_a_full_cache(setup, name)
    assert ours.status.saved_by_prefixstore > 0
    assert ours.preemptions <= stock.preemptions
    assert ours.computed < stock.computed


def test_without_room_kept_for_the_rest_of_a_hit_they_would(monkeypatch):
    monkeypatch.setattr("prefixstore.compat.headroom.Headroom.set_watermark", lambda *_: 0)
    stock, ours = in_a_full_cache(STOCK, "rag"), in_a_full_cache(PLAIN, "rag")
    assert ours.preemptions > stock.preemptions + 50
    assert ours.computed > stock.computed


@pytest.mark.parametrize("keeps_room", [True, pytest.param(False, marks=needs_0_36)])
def test_in_a_full_cache_siblings_are_not_parted_from_their_shared_blocks(keeps_room, monkeypatch):
    """Those who overtook them would take the free blocks, and then evict each other's."""
    if not keeps_room:
        monkeypatch.setattr(
            "prefixstore.engine.chunking.Chunking.tokens_in_common", lambda *_: 10**6
        )
    prompts = [line.prompt for line in shape("choices", 240)]
    traffic, full = [[turn(each, None)] for each in prompts], {"pages": 42, "is_async": True}
    stock = play(replace(STOCK, **full), traffic)
    ours = play(replace(PLAIN, **full), traffic, [prompts[0][:300]])
    assert (ours.computed < stock.computed) == keeps_room


@pytest.mark.parametrize("on_device", [0, 1, 2])
def test_status_says_when_hits_spend_their_time_crossing_the_bus(on_device):
    engine = ModellessEngine(replace(PLAIN, device_budget=on_device * STATE))
    for number in range(2):
        engine.register(f"p{number}", tokens(470, number), is_loaded=True)
    status = replay.play(engine, classification(prompts=2), at_once=1).status
    assert any("--device-budget" in each for each in status.problems) == (on_device < 2)
    assert status.device_tier_bytes == on_device * STATE
    counted = engine.parts.telemetry.amounts()["crossing_tokens"][""] * TOKEN_SECONDS
    assert counted == pytest.approx(engine.bytes_over_bus / PLAIN.bus_bytes_a_second, rel=0.01)


def test_traffic_that_shares_nothing_gets_no_advice():
    found = play(PLAIN, [[turn(tokens(700, n), None)] for n in range(200)]).status
    assert (found.advice, found.avoidable) == ([], None)


def test_the_command_reads_a_trace_and_prints_json(tmp_path):
    def run(text):
        (trace := tmp_path / "trace.jsonl").write_bytes(text.encode())
        words = [sys.executable, Path(replay.__file__), trace, "--block", "640", "--json"]
        return subprocess.run(words, capture_output=True, text=True)

    lines = [
        {"conversation": "a", "prompt": [*range(100), 200 + n], "salt": None} for n in range(5)
    ]
    found = json.loads(run("\ufeff" + "\r\n".join(map(json.dumps, lines))).stdout)
    computed = {each["arm"]: each["computed"] for each in found["results"]}
    assert (found["least"], computed["stock"], computed["learn"]) == (105, 505, 217)
    assert computed["registered"] == 5
    assert "Line 2" in run('{"prompt": [1]}\n{"prompt": "text"}').stderr


@needs_0_36
@pytest.mark.parametrize("name", CASES)
def test_with_nested_prefixes_first_tokens_come_no_later_than_on_stock(name):
    case = CASES[name]
    found = compare(case, range(8))
    assert found.ours.mean <= 1.05 * found.stock.mean
    assert found.ours.p99 <= 1.1 * found.stock.p99
    if case.in_bursts:
        assert 0 < found.most_steps_later <= 8


def test_a_batch_that_is_queued_all_at_once_teaches_to_its_end():
    prompts = [tokens(470, n // 50) + tokens(200, f"query {n}") for n in range(1000)]
    engine = ModellessEngine(LEARNING)
    found = replay.play(engine, [[turn(each, None)] for each in prompts], at_once=len(prompts))
    assert found.status.hits > 0.9 * len(prompts)


def test_siblings_that_did_not_wait_would_compute_more(monkeypatch):
    monkeypatch.setattr(
        "prefixstore.engine.scheduler.Scheduler._waits_for_sibling", lambda *_: False
    )
    assert compare(Case(PLAIN, 100), range(8)).computed_more > 0


@pytest.mark.parametrize(
    ("name", "block", "most"),
    [
        ("photos", 576, 1.35),
        ("photos", 1088, 1.7),
        ("scans", 576, 1.25),
        ("scans", 1088, 1.45),
        ("products", 576, 1.05),
        ("products", 1088, 1.15),
        ("new_photos", 576, 1.01),
        ("new_photos", 1088, 1.01),
    ],
)
def test_a_shared_image_is_computed_little_more_than_once(name, block, most):
    conversations = {}
    for number, line in enumerate(shape(name)):
        key = -1 - number if line.conversation is None else line.conversation
        conversations.setdefault(key, []).append(turn(line.prompt, None))
    traffic = list(conversations.values())
    assert play(replace(LEARNING, block=block), traffic).computed < most * least_possible(traffic)


@pytest.mark.parametrize("pages", [100, 3300])
def test_offloading_is_advised_only_where_vllm_evicts_what_comes_back(pages):
    in_turn = [[turns[question]] for question in range(5) for turns in documents()]
    found, with_room = (play(replace(LEARNING, pages=each), in_turn) for each in (pages, 3300))
    advice = [each for each in found.status.advice if each.flags[0] == "--kv-offloading-size"]
    assert len(advice) == (pages == 100)
    for each in advice:
        assert each.flags[1] == "4"
        assert 0.6 < each.tokens / (found.computed - with_room.computed) < 1.1
