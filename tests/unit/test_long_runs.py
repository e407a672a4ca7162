"""Structures that live as long as a server, run far past their bounds and checked at every step."""

import itertools
import random

import pytest

from engines import connector_log, tokens
from model_engine import GROUPS, ModelEngine, view_of
from prefixstore.engine.admission import Admission
from prefixstore.engine.eligibility import Miss, Traits
from prefixstore.engine.learning import request_history
from prefixstore.engine.learning.branches import NODE_BYTES, PLACE_BYTES, Tree
from prefixstore.engine.learning.learned import LearnedStates
from prefixstore.engine.metrics.avoidable import AvoidableTokens
from prefixstore.engine.series import MAX_PROMPT_LABELS
from prefixstore.engine.states.catalog import Entry
from prefixstore.engine.states.residency import Residency
from prefixstore.engine.states.slab import Slab
from prefixstore.protocol.orders import TIERS, Slot, footprint
from prefixstore.store.pages import shard_bytes


def check_tree(tree):
    nodes, waiting = [], list(tree.root.children.values())
    while waiting:
        nodes.append(node := waiting.pop())
        waiting += node.children.values()
        assert node.parent.children[node.key] is node
        assert node.end == node.parent.end + len(node.edge)
    assert set(nodes) == set(tree._recent)
    extras = sum(len(node.edge) + PLACE_BYTES * len(node.places.others) for node in nodes)
    assert tree.bytes == NODE_BYTES * len(nodes) + extras


def check_slab(slab, slots):
    """The slots and the gaps tile the slab, and no two gaps touch."""
    ranges = sorted([*((slot.offset, slot.end) for slot in slots), *slab._gaps])
    assert [start for start, _ in ranges] + [slab.capacity] == [0] + [end for _, end in ranges]
    assert all(a[1] < b[0] for a, b in itertools.pairwise(slab._gaps))
    assert slab.used == sum(footprint(slot.size) for slot in slots)


@pytest.mark.parametrize("seed", range(4))
def test_a_full_tree_stays_whole(seed):
    rng, tree = random.Random(seed), Tree(1, 20_000, stub=1)
    for _ in range(4000):
        data = bytes(rng.choices(b"ab", k=rng.randrange(1, 12)))
        assert tree.add(data).path[-1].data() == data
        check_tree(tree)
        assert tree.bytes < 25_000


@pytest.mark.parametrize("seed", range(4))
def test_a_slab_never_overlaps_or_leaks(seed):
    rng, slab, slots = random.Random(seed), Slab(2**16), []
    for number in range(5000):
        size = rng.randrange(1, 2**14)
        if found := slab.room(size, rng.sample(slots, len(slots) // 2)):
            offset, in_the_way = found
            for slot in in_the_way:
                slots.remove(slot)
                slab.vacate(slot)
            slots.append(Slot("host", offset, size, str(number)))
            slab.occupy(slots[-1])
        check_slab(slab, slots)


@pytest.mark.parametrize("seed", range(4))
def test_both_tiers_stay_whole_as_states_load_move_up_and_go(seed):
    rng, residency = random.Random(seed), Residency({"device": 2**14, "host": 2**16})
    entries = [Entry(f"{n}/1", "p", b"", 1, rng.randrange(1, 2**13)) for n in range(60)]
    for _ in range(5000):
        entry = rng.choice(entries)
        slot = residency.ready(entry.revision)
        if slot is None:
            if residency.admit(entry, ()):
                residency.finish_load(entry.revision, ok=rng.random() < 0.9)
        elif rng.random() < 0.2:
            residency.drop(entry.revision)
        else:
            residency.use(entry.revision)
            residency.pin(entry.revision, rng.random() < 0.1)
            if slot.tier == "host":
                residency.promote(slot, ())
        for tier in TIERS:
            check_slab(residency.slabs[tier], residency._slots[tier].values())
    assert min(residency._counters.totals()["evictions"][tier] for tier in TIERS) > 100


def learning_engine(**options):
    return ModelEngine(learned=6 * footprint(shard_bytes(GROUPS, 80)), **options)


@pytest.mark.parametrize("seed", range(3))
def test_the_learner_outlasts_tenants_who_come_edit_their_prompts_and_leave(seed, monkeypatch):
    monkeypatch.setattr(request_history, "HISTORY_BYTES", 60_000)
    monkeypatch.setattr("prefixstore.engine.learning.usage.HALF_LIFE", 20)
    rng, model = random.Random(seed), learning_engine(seed=seed, lag=seed, chaos=0.01, device=2**14)
    learning, hits = model.parts.learner, 0
    record, residency = learning._history, model.parts.residency
    for step in range(4000):
        tenant, edit = step // 90 + rng.randrange(2), step // 30
        prompt = tokens(30, tenant) + tokens(rng.choice([30, 45]), f"{tenant} {edit}")
        model.submit(prompt + tokens(9, f"query {step}"), traits=Traits(f"tenant {tenant}"))
        model.step()
        if rng.random() < 0.01 and learning.states.by_id:
            learning.forget(rng.choice(list(learning.states.by_id.values())))
        assert not learning.is_off
        assert set(residency._learned) == set(learning.states.by_id)
        for tier in ("device", "learned"):
            check_slab(residency.slabs[tier], residency._slots[tier].values())
        for scope in record._recorded.values():
            check_tree(scope.tree)
        assert record.bytes == sum(map(request_history._cost, record._recorded.values())) < 70_000
        assert len(record._in_use) < 50
        hits += sum(isinstance(each.decision, Entry) for each in model.served)
        model.served.clear()
    model.drain()
    assert hits > 1000
    assert model.parts.telemetry.amounts()["evictions"]["learned"] > 50
    assert not (model.scheduler._requests or residency._scores)


def test_prompts_that_came_and_went_without_a_hit_take_no_label_from_one_that_hits():
    model = ModelEngine()
    for number in range(3 * MAX_PROMPT_LABELS):
        model.put(f"gone {number}", [number])
        model.parts.telemetry.take_news()
        assert len(model.parts.telemetry.amounts()["hits"]) <= MAX_PROMPT_LABELS + 2
        model.remove(f"gone {number}")
    model.put("live", [7, 7])
    model.ask([7, 7, 7])
    assert model.parts.telemetry.amounts()["hits"]["live"] == 1


def test_the_labels_of_prompts_are_bounded():
    telemetry = ModelEngine().parts.telemetry
    for number in range(10 * MAX_PROMPT_LABELS):
        hit = Entry("", f"prompt {number}", b"", 5, 5)
        telemetry.count([Admission(view_of("", [0] * 6, Traits()), hit, 5, 5)])
    hits = telemetry.take_news()["hits"]
    assert (len(hits), sum(hits.values())) == (MAX_PROMPT_LABELS + 1, 10 * MAX_PROMPT_LABELS)


@pytest.mark.parametrize(
    ("part", "owner", "method"),
    [
        ("learning", Tree, "add"),
        ("learning", LearnedStates, "worth"),
        ("learning", Slab, "occupy"),
        ("advice", AvoidableTokens, "_count_repeated"),
        ("metrics", None, "_caching"),
    ],
)
def test_an_error_switches_off_its_own_part_and_says_so(part, owner, method, monkeypatch):
    def broken(*arguments):
        raise KeyError("a client's text")

    model = learning_engine(host=2**16)
    model.put("registered", [7] * 5)
    model.ask([7] * 6)
    model.may_switch_off = {part}
    monkeypatch.setattr(owner or model.parts.telemetry, method, broken)
    with connector_log() as log:
        for number in range(5):
            model.ask(tokens(50, "shared") + tokens(9, number))
            assert model.ask([7] * 6)[0].decision.name == "registered"
    (line,) = log
    assert f"{part} is off" in line
    assert "client's text" not in line.replace('KeyError("a client\'s text")', "")
    disabled = model.parts.telemetry.take_news()["disabled"]
    assert [reason for reason, is_on in disabled.items() if is_on] == [part]
    assert isinstance(model.ask([1, 2])[0].decision, Miss)
