"""The learner's decisions, on a model of an engine that checks what each slot really holds."""

import random

import pytest

from engines import connector_log, tokens
from model_engine import BLOCK, GROUPS, ModelEngine
from prefixstore.runtime import learner
from prefixstore.runtime.branches import Tree
from prefixstore.runtime.eligibility import Traits
from prefixstore.transfer.orders import footprint
from prefixstore.transfer.pages import shard_bytes

P = 100
STATE = footprint(shard_bytes(GROUPS, P + 1))
RNG = random.Random(0)


def prompt(name, length=P + 1):
    assert length % BLOCK
    return tokens(length, name)


def query(length=12):
    return RNG.choices(range(50_000, 10**6), k=length)


def engine(states=8, **options):
    return ModelEngine(learned=states * STATE, host=4 * STATE, **options)


def cached(model, start, **traits):
    client = model.submit(start + query(), traits=Traits(**traits))
    model.drain()
    return getattr(client.verdict, "length", 0)


def held(model):
    return sorted(state.entry.length for state in model.runtime.learner.states.values())


def test_the_third_request_hits_and_a_burst_builds_once():
    model = engine()
    assert [cached(model, prompt("a")) for _ in range(3)] == [0, 0, P + 1]
    burst = model.ask(*(prompt("b") + query() for _ in range(64)))
    assert [getattr(each.verdict, "length", 0) for each in burst] == [0, 0] + [P + 1] * 62
    assert model.built == [prompt("a"), prompt("b")]


def test_a_first_branch_that_is_too_deep_gives_way():
    model = engine()
    for start in ([7, 8], [7, 8], [], [], []):
        last = cached(model, prompt("a") + start)
    assert (last, held(model)) == (P + 1, [P + 1])


def test_a_registered_prompt_is_deepened_and_a_kept_one_takes_over():
    model = engine()
    model.put("short", prompt("a")[:41])
    assert [cached(model, prompt("a")) for _ in range(3)] == [41, 41, P + 1]
    model.put("kept", prompt("a"))
    assert (cached(model, prompt("a")), held(model)) == (P + 1, [])


@pytest.mark.parametrize("ending", [[], [1, 2, 3]])
def test_conversations_and_repeats_build_nothing(ending):
    model = engine()
    for name in range(5):
        history = prompt(name)
        for _ in range(6):
            model.ask(history + ending, history + ending)
            history += query(30)
    assert model.built == []


def test_a_prefix_serves_only_its_own_salt_and_adapter():
    model, lora = engine(), {"adapter": "digest", "adapter_name": "x"}
    scopes = [{"salt": "a"}, {"salt": "b"}, {}, lora, lora | {"adapter_name": "y"}]
    for scope in scopes:
        assert [cached(model, prompt("a"), **scope) for _ in range(3)] == [0, 0, P + 1]


@pytest.mark.parametrize(
    "traits",
    [
        {"prompt_logprobs": True},
        {"skips_cache": True},
        {"salt": "prefixstore-x"},
        {"first_media_token": 9},
    ],
)
def test_requests_that_may_not_hit_teach_nothing(traits):
    model = engine()
    assert not any(cached(model, prompt("a"), **traits) for _ in range(4))
    assert (model.built, cached(model, prompt("a"))) == ([], 0)


def test_endless_new_prefixes_get_a_fifth_of_the_engine_and_flush_nothing_busy():
    model = engine(states=4)
    for _ in range(30):
        cached(model, prompt("busy"))
    for number in range(600):
        model.ask(*(prompt(number) + query(1) for _ in range(2)))
        if number % 50 == 0:
            assert cached(model, prompt("busy")) == P + 1
    computed = sum(len(c.tokens) - getattr(c.verdict, "length", 0) for c in model.served)
    assert 0 < sum(map(len, model.built)) <= computed / 5 + learner.MAX_CREDIT
    assert model.runtime.learner.slab.used <= 4 * STATE


def test_with_room_to_spare_the_share_still_holds():
    model = engine(states=2000)
    for number in range(1500):
        model.ask(*(prompt(number) + query(1) for _ in range(2)))
    computed = sum(len(c.tokens) for c in model.served)
    assert computed / 6 < sum(map(len, model.built)) <= computed / 5 + learner.MAX_CREDIT


def test_a_build_that_never_comes_fails_no_request():
    model = engine()
    model.builder_is_lost = True
    assert [cached(model, prompt("a")) for _ in range(4)] == [0] * 4
    model.builder_is_lost, model.now = False, model.now + 60
    assert [cached(model, prompt("a")) for _ in range(3)][-1] == P + 1


@pytest.mark.parametrize("seed", range(6))
def test_slots_are_reused_safely_under_aborts_and_late_reports(seed):
    model, rng = engine(states=3, seed=seed, ranks=2, lag=seed % 3, chaos=0.03), random.Random(seed)
    for step in range(600):
        for _ in range(rng.randrange(3)):
            model.submit(prompt(step // 60 + rng.randrange(3)) + query() * (1 + step // 60))
        model.step()
    model.drain()
    assert len(model.built) > 3
    assert any(getattr(each.verdict, "name", "") == learner.NAME for each in model.served)
    assert not model.runtime.learner._seen


def test_the_tree_stays_bounded_and_keeps_what_is_common():
    rng, tree, common = random.Random(0), Tree(1, 50_000), b"R" * 300
    for number in range(5000):
        start = common if number % 5 == 0 else common[: rng.randrange(300)]
        tree.count(tree.add(None, start + b"x" + rng.randbytes(100)))
        assert tree.bytes <= 53_000
    path = tree.find(None, common + b"x")
    assert (path[-1].end, path[-1].weight) == (301, 1000)
    assert len(path) < 50


def test_hits_that_keep_crossing_a_block_are_warned_of_once():
    advice = engine().runtime.advice
    with connector_log() as log:
        for number in range(1000):
            advice.hit(is_split=number > 400 and number % 2)
    assert ["--no-enable-prefix-caching" in line for line in log] == [True]
