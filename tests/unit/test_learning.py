"""The learner's decisions, on a model of an engine that checks what each slot really holds."""

import random

import pytest

from engines import tokens
from model_engine import GROUPS, ModelEngine
from prefixstore.diagnose.savings import savings
from prefixstore.learning import partings, recent
from prefixstore.learning.branches import Tree
from prefixstore.learning.learned import NAME
from prefixstore.runtime.catalog import Entry
from prefixstore.runtime.eligibility import Traits
from prefixstore.transfer.orders import footprint
from prefixstore.transfer.pages import shard_bytes

P, COARSE = 101, 96
STATE = footprint(shard_bytes(GROUPS, P))
RNG = random.Random(0)


def prompt(name, length=P):
    return tokens(length, name)


def query(length=12):
    return RNG.choices(range(50_000, 10**6), k=length)


def engine(states=8, **options):
    return ModelEngine(learned=states * STATE, host=4 * STATE, **options)


def length_of(client):
    return getattr(client.verdict, "length", 0)


def cached(model, start, rest=12, **traits):
    client = model.submit(start + query(rest), traits=Traits(**traits))
    model.drain()
    return length_of(client)


def states(model):
    return list(model.runtime.learner.states.by_id.values())


def held(model):
    return sorted(state.entry.length for state in states(model))


def test_the_second_request_pauses_and_a_burst_waits_for_it():
    model = engine()
    assert [cached(model, prompt("a")) for _ in range(3)] == [0, 0, COARSE]
    burst = model.ask(*(prompt("b") + query() for _ in range(64)))
    assert [each.pauses for each in burst[:2]] == [0, 1]
    assert all(length_of(each) >= COARSE for each in burst[2:])
    assert model.learned[:2] == [COARSE, COARSE]
    assert sum(each.pauses for each in burst) <= 2


@pytest.mark.parametrize("rest", [1, 12, 200])
def test_a_client_learns_only_in_steps_of_16_where_it_leaves_anothers_request(rest):
    def told(shared):
        model, secret = engine(), prompt("secret", 200)
        model.ask(secret)
        found = []
        for _ in range(5):  # with one guess at the next token
            (probe,) = model.ask([*secret[:shared], 7, *query(rest + 101 - shared)])
            model.ask(secret)
            found.append((length_of(probe), probe.pauses))
        amounts = model.runtime.telemetry.amounts()
        return found, amounts["avoidable_tokens"], amounts["prompt_tokens"]

    assert told(98) == told(99) == told(100) == told(101) != told(95)


def test_the_exact_token_takes_a_secret_number_of_continuations_and_replaces_the_step():
    def continuations(name):
        model = engine()
        found = [cached(model, prompt(name)) for _ in range(30)]
        assert (set(found[2:]), held(model)) == ({COARSE, P}, [P])
        return found.count(COARSE)

    needed = [continuations(name) for name in range(300)]
    assert set(needed) == set(range(partings.FEWEST, partings.MOST + 1))
    assert needed[:20] == [continuations(name) for name in range(20)]


def test_the_secret_number_under_one_salt_says_nothing_of_anothers():
    def continuations(salt):
        model = engine()
        return [cached(model, prompt("a"), salt=salt) for _ in range(30)].count(COARSE)

    assert len({continuations(f"tenant {number}") for number in range(20)}) > 5


@pytest.mark.parametrize("remembers", [True, False])
def test_a_client_that_flushes_the_record_cannot_test_guesses_at_anothers_token(
    remembers, monkeypatch
):
    if not remembers:
        monkeypatch.setattr(partings, "MOST_REVEALED", 0)
    model, start, secret_token = engine(), prompt("a"), 7

    def experiment(guess):
        found = [cached(model, [*start, 100 + number]) for number in range(3)]
        model.ask([*start, secret_token, *query()])
        found += [cached(model, [*start, token]) for token in (guess, *range(200, 230))]
        model.runtime.learner.forget(*states(model))
        assert found[-1] == P
        return found

    experiment(guess=8)
    assert (experiment(guess=8) == experiment(guess=secret_token)) == remembers


def test_the_memory_of_popular_places_is_bounded(monkeypatch):
    monkeypatch.setattr(partings, "MOST_REVEALED", 5)
    model = engine()
    for name in range(40):
        assert [cached(model, prompt(name)) for _ in range(30)][-1] == P
        model.runtime.learner.forget(max(states(model), key=lambda each: each.last_hit))
    assert len(model.runtime.learner._recent._revealed) == 5


@pytest.mark.parametrize("secret", range(20))
def test_a_common_first_word_gets_no_state_just_past_the_exact_token(secret, monkeypatch):
    monkeypatch.setattr(partings, "_KEY", bytes([secret]))
    model, start = engine(), prompt("a", 111)
    for number in range(60):
        cached(model, [*start, 7 if number % 2 else number])
    assert held(model) == [111]


def test_repeats_and_few_continuations_never_reach_the_exact_token():
    model = engine()
    for number in range(200):
        model.ask([*prompt("a"), number % (partings.FEWEST - 1), *query(3)])
    assert P not in held(model)


def test_requests_that_leave_just_before_the_exact_token_get_the_step_back():
    model = engine()
    assert [cached(model, prompt("a")) for _ in range(30)][-1] == P
    assert [cached(model, prompt("a")[:99]) for _ in range(3)] == [0, 0, COARSE]
    assert cached(model, prompt("a")) == P


@pytest.mark.parametrize("length", [COARSE, P])
def test_text_that_an_image_follows_is_learned(length):
    model, found = engine(), []
    for number in range(30):
        traits = Traits(first_media_token=length, first_media=f"image {number}")
        found.append(model.submit(prompt("a", length) + [5] * 40, traits=traits))
        model.drain()
    assert [length_of(found[n]) for n in (1, 2, -1)] == [0, COARSE, length]


def test_a_registered_prompt_is_deepened_and_a_kept_one_takes_over():
    model = engine()
    model.put("short", prompt("a")[:41])
    assert [cached(model, prompt("a")) for _ in range(3)] == [41, 41, COARSE]
    model.put("kept", prompt("a")[:COARSE])
    assert ([cached(model, prompt("a")) for _ in range(2)], held(model)) == ([COARSE] * 2, [])


@pytest.mark.parametrize(("ending", "most"), [([], 0), ([1, 2, 3], 25)])
def test_conversations_pause_only_where_a_template_takes_back_the_end_of_a_step(ending, most):
    model = engine()
    for name in range(5):
        history = prompt(name)
        for _ in range(20):
            model.ask(history + ending)
            history += query(51)
    assert len(model.learned) <= most


def test_a_prefix_serves_only_its_own_salt_and_adapter():
    model, lora = engine(), {"adapter": "digest", "adapter_name": "x"}
    scopes = [{"salt": "a"}, {"salt": "b"}, {}, lora, lora | {"adapter_name": "y"}]
    for scope in scopes:
        assert [cached(model, prompt("a"), **scope) for _ in range(3)] == [0, 0, COARSE]


@pytest.mark.parametrize(
    "traits",
    [
        {"prompt_logprobs": True},
        {"skips_cache": True},
        {"salt": "prefixstore-" + "0" * 32},
        {"first_media_token": 9},
    ],
)
def test_requests_that_may_not_hit_teach_nothing(traits):
    model = engine()
    assert not any(cached(model, prompt("a"), **traits) for _ in range(4))
    assert (model.learned, cached(model, prompt("a"))) == ([], 0)


def test_a_tenant_whose_salt_starts_like_ours_is_a_client():
    model = engine()
    found = [cached(model, prompt("a"), salt="prefixstore-production") for _ in range(3)]
    assert found == [0, 0, COARSE]


def test_endless_pairs_soon_pause_nothing_and_flush_nothing_busy():
    model = engine(states=4)
    for number in range(600):
        for _ in range(2):
            cached(model, prompt(number))
        if number % 4 == 0:
            last = cached(model, prompt("busy"))
    assert (last, len(model.learned) < 200) == (P, True)
    assert [cached(model, prompt("new")) for _ in range(4)] == [0, 0, 0, COARSE]


@pytest.mark.parametrize("flood", ["pairs", "long documents", "popular prompts"])
def test_one_tenants_traffic_changes_nothing_for_another(flood, monkeypatch):
    monkeypatch.setattr(recent, "RECORD_BYTES", 200_000)

    def others_traffic(model, number):
        if flood == "popular prompts":
            for each in range(12):
                cached(model, prompt(f"popular {each}"), salt="greedy")
        else:
            for _ in range(2 if flood == "pairs" else 3):
                cached(model, prompt(number, P if flood == "pairs" else 500), salt="greedy")

    def modest_tenant(is_alone):
        model, found = engine(states=8), []
        for number in range(300):
            if not is_alone:
                others_traffic(model, number)
            if number >= 200:
                request = prompt(f"modest {number // 5}") + query()
                client = model.submit(request, traits=Traits("modest"))
                model.drain()
                found.append((length_of(client), client.pauses))
        return found

    alone = modest_tenant(is_alone=True)
    assert alone[:5] == [(0, 0), (0, 1), *[(COARSE, 0)] * 3]
    assert modest_tenant(is_alone=False) == alone


def test_a_state_goes_to_the_device_if_there_is_room_and_to_the_host_only_if_that_pays():
    def tiers(**options):
        model = engine(**options)
        for _ in range(20):
            cached(model, prompt("a"))
        return {slot.tier for slot in model.workers[0].slots}

    dear, cheap = 2 * P / STATE, P / 10 / STATE
    assert tiers(device=STATE, bus=dear) == {"device"}
    assert tiers(bus=cheap) == {"learned"}
    assert tiers(bus=dear) == set()


def test_hits_that_share_a_step_share_its_crossing():
    model = engine(bus=2 * P / STATE)
    for _ in range(3):
        burst = model.ask(*(prompt("a") + query() for _ in range(32)))
    assert all(map(length_of, burst))


def test_a_forgotten_prefix_serves_nobody_and_takes_two_new_requests_to_learn():
    model = engine()
    assert [cached(model, prompt("a")) for _ in range(3)][-1] == COARSE
    model.runtime.learner.forget(*states(model))
    assert [cached(model, prompt("a")) for _ in range(3)] == [0, 0, COARSE]


def test_new_bytes_of_a_stored_state_drop_what_was_learned_from_the_old():
    model = engine()
    model.put("short", prompt("a")[:41])
    assert [cached(model, prompt("a")) for _ in range(3)] == [41, 41, COARSE]
    model.put("short", prompt("a")[:41])
    assert (cached(model, prompt("a")), model.flushes) == (41, 1)


def test_stored_and_learned_states_share_the_device_and_stored_ones_come_first():
    def on_device():
        return {slot.revision for slot in model.workers[0].slots if slot.tier == "device"}

    model = engine(device=STATE)
    for _ in range(30):
        cached(model, prompt("learned"))
    assert on_device() == set(model.runtime.learner.states.by_id)
    model.put("stored", prompt("stored"))
    assert cached(model, prompt("stored")) == P
    assert [cached(model, prompt("learned")) for _ in range(5)][-1] == P
    assert on_device() == {model.stored["stored"].revision}


@pytest.mark.parametrize("seed", range(6))
def test_slots_are_reused_safely_under_aborts_and_late_reports(seed):
    model = engine(states=3, seed=seed, ranks=2, lag=seed % 3, chaos=0.03, device=2 * STATE)
    rng = random.Random(seed)
    for step in range(600):
        for _ in range(rng.randrange(3)):
            model.submit(prompt(step // 60 + rng.randrange(3)) + query() * (1 + step // 60))
        if step % 20 == 0:
            model.put(f"stored {step % 3}", prompt(f"stored {step}"))
            model.submit(prompt(f"stored {step}") + query())
        model.step()
    model.drain()
    assert len(model.learned) > 3
    assert any(getattr(each.verdict, "name", "") == NAME for each in model.served)
    assert not (model.runtime.requests or model.runtime.learner.lessons.by_teacher)


def test_the_tree_stays_bounded_and_keeps_what_is_common():
    rng, tree, common = random.Random(0), Tree(1, 50_000), b"R" * 300
    for number in range(5000):
        start = common if number % 5 == 0 else common[: rng.randrange(300)]
        tree.add(start + b"x" + rng.randbytes(100))
        assert tree.bytes <= 53_000
    path = tree.find(common + b"x")
    assert (path[-1].end, path[-1].weight) == (301, 1000)
    assert len(path) < 50


def test_removing_a_prefix_removes_the_longer_ones_that_hold_its_text():
    model, longer = engine(), prompt("a") + prompt("b", 41)
    for start in (prompt("a"), longer) * 4:
        cached(model, start)
    assert held(model) == [COARSE, 128]
    model.runtime.learner.forget(min(states(model), key=lambda each: each.entry.length))
    assert (cached(model, longer), held(model)) == (0, [])


def test_a_stored_state_loads_into_the_room_of_a_learned_one_before_it_evicts_another():
    model = ModelEngine(learned=STATE, host=STATE, device=STATE)
    assert [cached(model, prompt("learned")) for _ in range(3)] == [0, 0, COARSE]
    entries = [Entry(f"{n}/1", "p", b"", 1, STATE) for n in range(2)]
    assert [model.runtime.loads.reserve(each, False).tier for each in entries] == ["host", "device"]
    assert held(model) == []


def status(model, minutes=0):
    return savings([model.runtime.telemetry.amounts(minutes)])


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


def test_status_names_the_main_reasons_for_misses_and_can_leave_out_the_past():
    model = engine()
    for _ in range(300):
        cached(model, prompt("a"))
    model.now += 3600
    for _ in range(56):
        cached(model, prompt("a"), prompt_logprobs=True)
    always, lately = status(model), status(model, minutes=5)
    assert (always.requests, always.hits) == (356, 298)
    assert [(each.reason, each.requests) for each in always.misses] == [("prompt_logprobs", 56)]
    assert (lately.requests, lately.hits, lately.misses) == (56, 0, always.misses)
    assert lately.computed == lately.prompt_tokens < always.prompt_tokens
    model.now += 600
    assert status(model, minutes=5).requests == 0


def test_the_history_of_the_counters_stays_small():
    model = engine()
    for _ in range(2000):
        model.now += 11
        cached(model, prompt("a"))
    assert len(model.runtime.telemetry._history._notes) < 400
    assert status(model, minutes=60).hits == pytest.approx(3600 / 11, abs=3)


def test_status_says_when_learning_is_off_or_has_stalled():
    def problems(model):
        for _ in range(40):
            cached(model, prompt("a"))
        return [each.partition(",")[0].partition(":")[0] for each in status(model).problems]

    assert problems(engine()) == []
    assert problems(ModelEngine()) == ["Learning is off"]
    assert problems(ModelEngine(learned=STATE // 10)) == ["Learning has stalled"]
