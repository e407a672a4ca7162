"""The learner's decisions, on a model of an engine that checks what each slot really holds."""

import random
from collections import Counter

import pytest
from msgspec.structs import replace

from engines import tokens
from model_engine import GROUPS, ModelEngine
from prefixstore.client.building.worth_keeping import Text, why_leave_out
from prefixstore.client.diagnose import trend
from prefixstore.client.diagnose.savings import savings
from prefixstore.engine.eligibility import Traits
from prefixstore.engine.learning import request_history
from prefixstore.engine.learning.branches import Tree
from prefixstore.engine.learning.places import GRID, places_in
from prefixstore.engine.states.catalog import LEARNED, Entry
from prefixstore.protocol.media import Media
from prefixstore.protocol.messages import LearnedState
from prefixstore.protocol.orders import footprint
from prefixstore.store.pages import shard_bytes
from prefixstore.store.records import pack_tokens, unpack_tokens

P, COARSE = 101, 96
STATE = footprint(shard_bytes(GROUPS, P))
RNG = random.Random(0)
HEADER = [1, 2, 3]


def prompt(name, length=P):
    return tokens(length, name)


def chat(name):
    """A system text, and the header of a user's turn, which ends at token `P`."""
    return prompt(name, P - len(HEADER)) + HEADER


def query(length=12):
    return RNG.choices(range(50_000, 10**6), k=length)


def engine(states=8, **options):
    return ModelEngine(learned=states * STATE, host=4 * STATE, user_header=HEADER, **options)


def length_of(client):
    return getattr(client.decision, "length", 0)


def cached(model, start, rest=12, **traits):
    client = model.submit(start + query(rest), traits=Traits(**traits))
    model.drain()
    return length_of(client)


def states(model):
    return list(model.parts.learner.states.by_id.values())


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
        amounts = model.parts.telemetry.amounts()
        return found, amounts["avoidable_tokens"], amounts["prompt_tokens"]

    assert told(98) == told(99) == told(100) == told(101) != told(95)


@pytest.mark.parametrize("guessed", [1, 4, 9])
def test_a_repeated_request_cannot_be_confirmed_a_token_at_a_time(guessed):
    def told(is_right):
        model, start, private = engine(), prompt("template", COARSE), prompt("private", 12)
        guess = private[:guessed] if is_right else [*private[: guessed - 1], 7]
        found = []
        for number in range(60):
            model.ask(start + private)
            (probe,) = model.ask([*start, *guess, 40_000 + number, 8, 9])
            found.append((length_of(probe), probe.pauses))
        assert found[-1] == (COARSE, 0)
        return found

    assert told(is_right=True) == told(is_right=False)


def test_a_system_prompt_is_exact_from_its_first_hit():
    model = engine()
    assert [cached(model, chat("a")) for _ in range(3)] == [0, 0, P]
    assert held(model) == [P]


def test_any_other_prefix_stays_on_the_grid_but_is_shown_and_kept_whole():
    model = engine()
    assert [cached(model, prompt("a")) for _ in range(2)] == [0, 0]
    (state,) = states(model)
    assert unpack_tokens(state.shared_tokens) == prompt("a")[:COARSE]
    assert {cached(model, prompt("a")) for _ in range(40)} == {COARSE}
    assert unpack_tokens(state.shared_tokens) == prompt("a")


def test_one_requests_own_words_are_never_shown_or_kept():
    model = engine()
    cached(model, prompt("a"))
    cached(model, prompt("a"))
    (state,) = states(model)
    state.continuation.compare(
        model.served[-1].id, pack_tokens(model.served[-1].tokens), 4 * COARSE
    )
    assert unpack_tokens(state.shared_tokens) == prompt("a")[:COARSE]


def test_a_system_prompt_becomes_exact_though_a_variant_of_it_left_a_shorter_state():
    model = engine()
    cached(model, chat("a")[: COARSE + 1])
    assert [cached(model, chat("a")) for _ in range(6)][-1] == P


def test_a_first_word_that_users_share_is_not_kept_with_the_system_prompt():
    model = engine()
    assert [cached(model, [*chat("a"), 7]) for _ in range(5)][-1] == P
    assert [unpack_tokens(each.shared_tokens) for each in states(model)] == [chat("a")]


@pytest.mark.parametrize("length", [COARSE, P])
def test_text_that_an_image_follows_is_learned(length):
    model, found = engine(), []
    for _ in range(3):
        traits = Traits(media=(Media(length, 30),))
        found.append(model.submit(prompt("a", length) + [5] * 40, traits=traits))
        model.drain()
    assert [length_of(each) for each in found] == [0, 0, length]


def test_an_image_placed_at_will_tests_no_guess_at_anothers_text():
    model, private = engine(), prompt("private", 200)
    for _ in range(3):
        model.ask(private[:110])
        probe = model.submit(private[:P] + [5] * 40, traits=Traits(media=(Media(P, 30),)))
        model.drain()
    assert (length_of(probe), held(model)) == (COARSE, [COARSE])


def test_a_state_that_ends_at_an_image_serves_no_text():
    model = engine()
    for _ in range(3):
        model.submit(prompt("a") + [5] * 40, traits=Traits(media=(Media(P, 30),)))
        model.drain()
    assert (held(model), cached(model, prompt("a"))) == ([P], 0)


@pytest.mark.parametrize("seed", range(5))
def test_the_tree_forks_at_the_last_place_that_two_requests_share(seed):
    rng, tree, earlier = random.Random(seed), Tree(4 * GRID, 10**9, stub=0), []
    for _ in range(150):
        start = rng.choice(earlier)[0][: rng.randrange(90)] if earlier else []
        ids = start + [token for _ in range(9) for token in rng.choice([HEADER, [7], [8] * 5])]
        media = [Media(len(ids), 4)] if rng.random() < 0.3 else []
        places = places_in(pack_tokens(ids), pack_tokens(HEADER), media)
        own = {n for n in range(len(ids) + 1) if places.has(4 * n)}
        shared = (n for other, its in earlier for n in own & its if other[:n] == ids[:n])
        visit = tree.add(pack_tokens(ids[: max(own)]), places)
        assert visit.fork.end == 4 * max(shared, default=0)
        earlier.append((ids, own))
    assert tree.bytes == sum(node.size for node in tree._recent)
    while tree._recent:
        tree.forget()
    assert (tree.bytes, tree.root.children) == (0, {})


def test_a_reset_forgets_what_was_learned_and_recorded_but_no_registered_prompt():
    model = engine()
    model.put("p", prompt("registered"))
    assert [cached(model, prompt("a")) for _ in range(3)] == [0, 0, COARSE]
    cached(model, prompt("seen once"))
    model.scheduler.reset()
    assert cached(model, prompt("registered")) == P
    for name in ("a", "seen once"):
        assert [cached(model, prompt(name)) for _ in range(3)] == [0, 0, COARSE]


def test_a_step_that_mixes_the_base_model_with_an_adapter_gives_no_state_where_that_is_wrong():
    def beside_an_adapter(model, tokens, capture=False):
        model.submit(query(), traits=Traits(adapter="digest", adapter_name="x"))
        client = model.submit(tokens, capture)
        model.drain()
        return client

    for adapters_leak in (False, True):
        model = engine(adapters_leak=adapters_leak)
        found = [length_of(beside_an_adapter(model, prompt("a") + query())) for _ in range(3)]
        assert found == [0, 0, 0 if adapters_leak else COARSE]
        build = beside_an_adapter(model, prompt("b"), capture=True)
        assert model.parts.tickets.wait(build.salt, 0).answer.retry == adapters_leak
        assert [cached(model, prompt("a")) for _ in range(2)][-1] == COARSE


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
        {"media": (Media(9, 4, "audio"),)},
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
    assert (last, len(model.learned) < 200) == (COARSE, True)
    assert [cached(model, prompt("new")) for _ in range(4)] == [0, 0, 0, COARSE]


@pytest.mark.parametrize("flood", ["pairs", "long documents", "popular prompts"])
def test_one_tenants_traffic_changes_nothing_for_another(flood, monkeypatch):
    monkeypatch.setattr(request_history, "HISTORY_BYTES", 200_000)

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
    model.parts.learner.forget(*states(model))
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
    assert on_device() == set(model.parts.learner.states.by_id)
    model.put("stored", prompt("stored"))
    assert cached(model, prompt("stored")) == P
    assert [cached(model, prompt("learned")) for _ in range(5)][-1] == COARSE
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
    assert any(getattr(each.decision, "name", "") == LEARNED for each in model.served)
    assert not (model.scheduler._requests)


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
    model.parts.learner.forget(min(states(model), key=lambda each: each.entry.length))
    assert (cached(model, longer), held(model)) == (0, [])


def test_a_stored_state_loads_into_the_room_of_a_learned_one_before_it_evicts_another():
    model = ModelEngine(learned=STATE, host=STATE, device=STATE)
    assert [cached(model, prompt("learned")) for _ in range(3)] == [0, 0, COARSE]
    entries = [Entry(f"{n}/1", "p", b"", 1, STATE) for n in range(2)]
    assert [model.parts.loads.reserve(each, False).tier for each in entries] == ["host", "device"]
    assert held(model) == []


def status(model, minutes=0):
    return savings([model.parts.telemetry.amounts(minutes)])


def test_status_advises_room_for_a_state_that_never_fitted_and_says_what_is_off():
    model = ModelEngine(learned=STATE // 10)
    assert not any(cached(model, prompt("a")) for _ in range(20))
    assert [each.flags[0] for each in status(model).advice] == ["--learn-budget"]
    model.parts.learner.switch_off(KeyError())
    assert status(model).disabled == ["learning"]


def test_status_does_not_blame_the_budget_for_a_stalled_disk():
    model = engine()
    model.put("p", prompt("a"))
    model.stalled, model.parts.learner.is_off, model.may_switch_off = True, True, {"learning"}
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
    assert len(model.parts.telemetry._history._notes) < 400
    assert status(model, minutes=60).hits == pytest.approx(3600 / 11, abs=3)


def test_status_says_when_learning_is_off_or_has_stalled():
    def problems(model):
        for _ in range(40):
            cached(model, prompt("a"))
        return [each.partition(",")[0].partition(":")[0] for each in status(model).problems]

    assert problems(engine()) == []
    assert problems(ModelEngine()) == ["Learning is off"]
    assert problems(ModelEngine(learned=STATE // 10)) == ["Learning has stalled"]


def test_identifiers_are_compared_whole_even_if_their_digests_are_equal(monkeypatch):
    for module in ("learned", "request_history"):
        monkeypatch.setattr(
            f"prefixstore.engine.learning.{module}.key_of", lambda view: view.tokens
        )
    model, text = engine(), prompt("a", 40) + [5] * 30

    def about(*item):
        return cached(model, text, media=(Media(40, 30, *item),))

    assert [about("image", "cat") for _ in range(3)] == [0, 0, 70]
    assert (about("image", "dog"), about("video", "cat"), cached(model, text)) == (0, 0, 0)


def test_no_state_ends_inside_an_image_that_ends_the_prompt():
    model, traits = engine(), Traits(media=(Media(40, 60, "image", "cat"),))
    for _ in range(4):
        last = model.submit(prompt("a", 40) + [5] * 60, traits=traits)
        model.drain()
    assert (length_of(last), held(model)) == (40, [40])


def test_only_requests_that_compute_most_of_a_prompt_have_left_it_early():
    model, text = ModelEngine(host=8 * STATE), prompt("p", 96)
    model.put("p", text)
    model.put("sister", text[:32] + prompt("sister", 64))

    def left_early(request, **traits):
        before = model.parts.telemetry.amounts()["left_early"]
        cached(model, request, **traits)
        after = model.parts.telemetry.amounts()["left_early"]
        return [name for name in after if after[name] > before.get(name, 0)]

    assert left_early([7, *text]) == left_early([*text[:40], 7, *text[40:]]) == ["p"]
    assert left_early(text + query(50)) == left_early(text[:32] + query(64)) == []
    assert left_early([7, *text], salt="may not use it") == left_early(query(200)) == []


def test_each_of_many_prompts_is_named_when_a_date_comes_first():
    model = ModelEngine(host=200 * STATE)
    texts = {f"p{n}": [1, 2, 3, *prompt("preamble", 48), *prompt(n, 45)] for n in range(100)}
    for name, text in texts.items():
        model.put(name, text)
    for text in texts.values():
        cached(model, [*text[:3], *query(5), *text[3:]])
    assert +Counter(model.parts.telemetry.amounts()["left_early"]) == dict.fromkeys(texts, 1)


def lately(model):
    return trend.status(lambda minutes: [model.parts.telemetry.amounts(minutes)])


def test_status_names_a_rare_broken_prompt_until_it_is_mended():
    model, busy, rare = ModelEngine(host=8 * STATE), prompt("busy"), prompt("rare")
    model.put("busy", busy)
    model.put("rare", rare)

    def named_after(minutes, request):
        for _ in range(minutes):
            model.now += 45
            for each in (*[busy] * 30, *[request] * 3):
                cached(model, each)
        return [each.prompt for each in lately(model).left_early]

    assert (named_after(10, [7, *rare]), named_after(25, rare)) == (["rare"], [])


def test_a_few_long_requests_are_no_fall_in_the_saving():
    model, rng, seen = ModelEngine(host=8 * STATE), random.Random(0), []
    model.put("p", prompt("p"))
    for _ in range(60):
        for _ in range(30):
            model.now += 1.7
            cached(model, prompt("p") + query(600 if rng.random() < 0.03 else 0))
        seen.append(lately(model).trend)
    assert [each.has_risen for each in seen[2:]] == [False] * 58


def test_prompts_that_share_a_preamble_and_run_one_after_another_are_all_kept():
    def text(tokens, hits_overdue):
        state = LearnedState("id", b"", "", "", 0, 98, 0, seconds_since_hit=hits_overdue)
        return Text(tokens, "", [replace(state, hits_overdue=hits_overdue)])

    texts = [text(prompt("preamble", 400) + prompt(n, 50), 100 * n) for n in range(5)]
    assert [why_leave_out(each, texts) for each in texts] == [""] * 5
    before_an_edit = text([*texts[0].tokens[:200], 7, *texts[0].tokens[202:]], 100)
    assert "has taken its place" in why_leave_out(before_an_edit, texts)
