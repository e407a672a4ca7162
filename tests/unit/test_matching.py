"""The index, the residency policy and the plan."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prefixstore.engine.states.catalog import Entry
from prefixstore.engine.states.copy_plan import CopyPlanner, Injection
from prefixstore.engine.states.index import PrefixIndex
from prefixstore.engine.states.residency import HALF_LIFE, Residency
from prefixstore.protocol.orders import NULL_BLOCK, TIERS, PageCopy, Slot
from prefixstore.store.pages import Page, pages, shard_bytes
from prefixstore.store.records import Group

words = st.text("ab", min_size=1, max_size=6).map(str.encode)
GROUPS = (Group("recurrent", 0, 1000), Group("window", 4, 100, 6), Group("attention", 4, 10))


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.lists(st.tuples(words, words), max_size=40))
def test_the_index_finds_what_a_scan_finds_as_keys_come_and_go(steps):
    index, keys = PrefixIndex(), set()
    for key, query in steps:
        if key in keys:
            index.remove(key)
        else:
            index.put(key, key)
        keys ^= {key}
        expected = sorted((key for key in keys if query.startswith(key)), key=len, reverse=True)
        assert list(index.matches(query)) == expected


def test_pages_are_in_the_order_of_the_format():
    attention = [Page(2, block, 10 * block) for block in range(3)]
    rest = [Page(1, 1, 30), Page(1, 2, 130), Page(0, 0, 230)]
    assert pages(GROUPS, 11) == attention + rest
    assert pages(GROUPS, 11, skip=8) == [attention[2], *rest[1:]]
    assert shard_bytes(GROUPS, 11) == 1230


def test_a_plan_reads_each_page_once_and_spares_shared_and_null_blocks():
    planner, slot = CopyPlanner(GROUPS, (4, 4, 4)), Slot("host", 5000, 1230, "s")
    cold = Injection(slot, 11, 0, 1, ([0, 0, 1], [0, 0, 2], [3, 4, 5]))
    warm = Injection(slot, 11, 8, 5, ([0, 0, 6, 7], [0, 2, 8, 9], [3, 4, 10, 11]))
    assert sorted(PageCopy(*c[:3], sorted(c.blocks)) for c in planner.injection([cold, warm])) == [
        PageCopy("host", 5000, 2, [3]),
        PageCopy("host", 5010, 2, [4]),
        PageCopy("host", 5020, 2, [5, 10]),
        PageCopy("host", 5130, 1, [2, 8]),
        PageCopy("host", 5230, 0, [1, 6, 7]),  # 7 is the block that the step runs in
    ]


def test_a_capture_leaves_out_a_page_that_the_window_has_just_left():
    planner, tables = CopyPlanner(GROUPS, (4, 4, 4)), ([0, 0, 1], [2, 3, 4], [5, 6, 7])
    assert planner.capture(9, tables)[3:] == [(1, NULL_BLOCK), (1, 3), (1, 4), (0, 1)]
    assert planner.capture(9, ([0, 0, 0], *tables[1:])) is None


def entry(name, size=1024):
    return Entry(name, name, b"", 1, size)


def use(residency, name, size=1024, busy=()):
    if not residency.ready(name):
        if residency.admit(entry(name, size), busy) is None:
            return
        assert residency.ready(name) is None
        residency.finish_load(name, ok=True)
    residency.use(name)
    if residency.ready(name).tier == "host":
        residency.promote(residency.ready(entry(name, size).revision), busy)


def resident(residency, names):
    return "".join(name for name in names if residency.ready(name))


def test_a_frequent_state_outlasts_a_scan_and_a_forgotten_one_does_not():
    residency = Residency({"device": 0, "host": 2048})
    for name in "aaaabcde":
        use(residency, name)
    assert resident(residency, "abcde") == "ae"
    for _ in range(3 * HALF_LIFE):
        use(residency, "e")
    use(residency, "f")
    assert resident(residency, "aef") == "ef"


def test_use_promotes_and_only_a_more_used_state_takes_the_device():
    residency = Residency({"device": 1024, "host": 4096})
    for name in "aaab":
        use(residency, name)
    assert [residency.ready(name).tier for name in "ab"] == ["device", "host"]
    for name in "bbb":
        use(residency, name)
    assert [residency.ready(name).tier for name in "ab"] == ["host", "device"]


@pytest.mark.parametrize("seed", range(10))
def test_slots_never_overlap_and_pinned_or_busy_states_never_go(seed):
    rng = random.Random(seed)
    sizes = {str(number): rng.randrange(1, 6000) for number in range(30)}
    residency = Residency({"device": rng.choice([0, 9000]), "host": 20_480})
    residency.pin("0", True)
    use(residency, "0", sizes["0"])
    for _ in range(500):
        busy = {
            name: slot for name in rng.sample(sorted(sizes), 3) if (slot := residency.ready(name))
        }
        name = rng.choice(sorted(sizes.keys() - busy.keys()))
        use(residency, name, sizes[name], busy)
        assert residency.ready("0")
        assert all(residency.ready(state) == slot for state, slot in busy.items())
        for tier in TIERS:
            slots = sorted(residency._slots[tier].values())
            edges = [0, *(edge for slot in slots for edge in (slot.offset, slot.end))]
            assert [*edges, residency.capacity[tier]] == sorted([*edges, residency.capacity[tier]])
            assert residency.slabs[tier].used == sum(slot.end - slot.offset for slot in slots)
    for name in sizes:
        residency.drop(name)
    assert residency.admit(entry("whole", 20_480), ()) is not None
