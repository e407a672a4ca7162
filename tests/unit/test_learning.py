"""The learner's decisions, on a model of an engine that checks what each slot really holds."""

import random

import pytest

from engines import connector_log, tokens
from model_engine import BLOCK, GROUPS, ModelEngine
from prefixstore.diagnose.status import savings
from prefixstore.learning import learner
from prefixstore.learning.branches import Tree
from prefixstore.runtime.catalog import Entry
from prefixstore.runtime.eligibility import Miss, Traits, Wait
from prefixstore.transfer.orders import footprint
from prefixstore.transfer.pages import shard_bytes
from prefixstore.transfer.plan import Admitted, Step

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
    return sorted(state.entry.length for state in model.runtime.learner.states.by_id.values())


def test_the_second_request_waits_and_hits_and_a_burst_builds_once():
    model = engine()
    assert [cached(model, prompt("a")) for _ in range(3)] == [0, P + 1, P + 1]
    burst = model.ask(*(prompt("b") + query() for _ in range(64)))
    assert [getattr(each.verdict, "length", 0) for each in burst] == [0] + [P + 1] * 63
    assert model.built == [prompt("a"), prompt("b")]


def test_a_first_branch_that_is_too_deep_gives_way():
    model = engine()
    for start in ([7, 8], [7, 8], [], [], []):
        last = cached(model, prompt("a") + start)
    assert (last, held(model)) == (P + 1, [P + 1])


def test_a_registered_prompt_is_deepened_and_a_kept_one_takes_over():
    model = engine()
    model.put("short", prompt("a")[:41])
    assert [cached(model, prompt("a")) for _ in range(3)] == [41, P + 1, P + 1]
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
        assert [cached(model, prompt("a"), **scope) for _ in range(2)] == [0, P + 1]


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


def computed(model):
    return sum(len(c.tokens) - getattr(c.verdict, "length", 0) for c in model.served)


def test_endless_pairs_cost_no_token_soon_build_nothing_and_flush_nothing_busy():
    model = engine(states=4)
    for number in range(600):
        model.ask(*(prompt(number) + query(1) for _ in range(2)))
        if number % 4 == 0:
            last = cached(model, prompt("busy"))
    clients = [each for each in model.served if not each.salt]
    assert computed(model) <= sum(len(each.tokens) for each in clients)
    assert (last, len(model.built) < 200) == (P + 1, True)
    assert [cached(model, prompt("new")) for _ in range(3)] == [0, 0, P + 1]


def test_one_tenants_long_prefixes_stop_no_other_from_learning():
    model = engine(states=400)
    for number in range(3 * learner.MAX_PENDING):
        for _ in range(3):
            model.submit(prompt(number) + query(), traits=Traits("greedy"))
    others = [model.submit(prompt("a") + query(), traits=Traits("modest")) for _ in range(3)]
    model.drain()
    assert [getattr(each.verdict, "length", 0) for each in others] == [0, P + 1, P + 1]


def test_a_build_has_its_requests_priority_and_nobody_waits_for_a_less_urgent_one():
    model = engine()
    cached(model, prompt("a"))
    asking, urgent = (model.submit(prompt("a") + query()) for _ in range(2))
    asking.priority, urgent.priority = -1, -5
    model.drain()
    (build,) = (each for each in model.served if each.salt)
    assert (build.priority, asking.verdict.length, urgent.verdict) == (-1, P + 1, Miss.NO_MATCH)


def test_a_forgotten_prefix_serves_nobody_and_takes_two_new_requests_to_learn():
    model = engine()
    assert [cached(model, prompt("a")) for _ in range(3)][-1] == P + 1
    model.runtime.learner.forget(*model.runtime.learner.states.by_id.values())
    assert [cached(model, prompt("a")) for _ in range(2)] == [0, P + 1]


def test_new_bytes_of_a_stored_state_drop_what_was_learned_from_the_old():
    model = engine()
    model.put("short", prompt("a")[:41])
    assert [cached(model, prompt("a")) for _ in range(2)] == [41, P + 1]
    model.put("short", prompt("a")[:41])
    assert (cached(model, prompt("a")), model.flushes) == (41, 1)


def test_stored_and_learned_states_share_the_device_and_stored_ones_come_first():
    def on_device():
        return {slot.revision for slot in model.workers[0].slots if slot.tier == "device"}

    model = engine(device=STATE)
    for _ in range(20):
        cached(model, prompt("learned"))
    assert on_device() == set(model.runtime.learner.states.by_id)
    model.put("stored", prompt("stored"))
    for name in ("stored", *["learned"] * 20):
        assert cached(model, prompt(name)) == P + 1
        assert on_device() == {model.stored["stored"].revision}


def test_a_build_that_never_comes_fails_no_request():
    model = engine()
    model.builder_is_lost = True
    assert [cached(model, prompt("a")) for _ in range(4)] == [0] * 4
    model.builder_is_lost, model.now = False, model.now + 60
    assert [cached(model, prompt("a")) for _ in range(3)][-1] == P + 1


@pytest.mark.parametrize("seed", range(6))
def test_slots_are_reused_safely_under_aborts_and_late_reports(seed):
    model, rng = (
        engine(states=3, seed=seed, ranks=2, lag=seed % 3, chaos=0.03, device=2 * STATE),
        random.Random(seed),
    )
    for step in range(600):
        for _ in range(rng.randrange(3)):
            model.submit(prompt(step // 60 + rng.randrange(3)) + query() * (1 + step // 60))
        model.step()
    model.drain()
    assert len(model.built) > 3
    assert any(getattr(each.verdict, "name", "") == learner.NAME for each in model.served)
    assert not model.runtime.learner._recent.sightings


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
    assert ["prefixstore status" in line for line in log] == [True]


def test_nobody_waits_long_for_a_build_that_has_stopped_running():
    model = engine()
    cached(model, prompt("a"))
    asking = model.submit(prompt("a") + query())
    model.step()
    model._send_builds()
    (build,) = (each for each in model.waiting if each.salt)
    model.waiting.remove(build)  # it runs for one token, and is preempted
    model.runtime.orders(Step({build.id: 1}, lambda _: (), {build.id: Admitted(0, P + 1)}))
    urgent = model.submit(prompt("a") + query())
    urgent.priority = -1
    for _ in range(5):
        model.step()
    assert (urgent.verdict, asking.verdict) == (Miss.NO_MATCH, Wait.BUILD)
    model.now += 30
    model.step()
    assert asking.verdict is Miss.NO_MATCH


def test_removing_a_prefix_removes_the_longer_ones_that_hold_its_text():
    model, longer = engine(), prompt("a") + prompt("b", 41)
    for start in (prompt("a"), longer) * 4:
        cached(model, start)
    assert held(model) == [P + 1, P + 42]
    states = model.runtime.learner.states.by_id.values()
    model.runtime.learner.forget(min(states, key=lambda each: each.entry.length))
    assert (cached(model, longer), held(model)) == (0, [])


def test_a_stored_state_loads_into_the_room_of_a_learned_copy_before_it_evicts_another():
    model = ModelEngine(learned=STATE, host=STATE, device=STATE)
    assert [cached(model, prompt("learned")) for _ in range(2)] == [0, P + 1]
    entries = [Entry(f"{n}/1", "p", b"", 1, STATE) for n in range(2)]
    assert [model.runtime.loads.reserve(each, False).tier for each in entries] == ["host", "device"]


def status(model):
    return savings([model.runtime.telemetry.amounts()])


def test_status_advises_room_for_a_state_that_never_fitted_and_says_what_is_off():
    model = ModelEngine(learned=STATE // 10)
    assert not any(cached(model, prompt("a")) for _ in range(20))
    assert [each.flags[0] for each in status(model).advice] == ["--learn-budget"]
    model.runtime.learner.switch_off(KeyError())
    assert status(model).disabled == ["learning"]


def test_status_does_not_blame_the_budget_for_a_stalled_disk():
    model = engine()
    model.put("p", prompt("a"))
    model.stalled, model.runtime.learner.is_off = True, True
    assert not any(cached(model, prompt("a")) for _ in range(20))
    assert status(model).advice == []
