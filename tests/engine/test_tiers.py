"""Every tier gives the same answers, and no fault of the store fails a request."""

import shutil

import pytest

from engines import ROUNDING, Engine, connector_log, flip_state, tokens

pytestmark = pytest.mark.engine
MODEL = "qwen3.5-small"
ONE_STATE = 600_000
PREFIXES = {name: tokens(60, name) for name in "abc"}
REQUESTS = {name: prefix + tokens(5, 0) for name, prefix in PREFIXES.items()}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    with Engine(MODEL, store) as engine:
        for name, prefix in PREFIXES.items():
            engine.register(name, prefix)
        return store, {name: engine.cold(request, 60) for name, request in REQUESTS.items()}


@pytest.fixture
def built(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "store")


@pytest.fixture
def assert_hits(original):
    def check(engine, names):
        for name in names:
            answer = engine.ask(REQUESTS[name])
            assert answer.cached == 60
            assert answer.same(original[1][name])

    return check


@pytest.mark.parametrize(
    ("device", "host", "evicting"),
    [(3, 0, ""), (0, 3, ""), (0, 1, "host"), (1, 0, "device"), (1, 1, "device host")],
)
def test_each_tier_gives_identical_output(built, assert_hits, device, host, evicting):
    budgets = {"device_budget": device * ONE_STATE, "host_budget": host * ONE_STATE}
    with Engine(MODEL, built, budgets) as engine:
        before = engine.metric("evictions", "tier")
        assert_hits(engine, "ababcbcb")
        assert set(engine.metric("evictions", "tier") - before) == set(evicting.split())
        used = engine.metric("bytes", "tier")
        for tier in ("device", "host"):
            assert bool(used[tier]) == bool(budgets[f"{tier}_budget"])
            assert used[tier] <= budgets[f"{tier}_budget"]


def test_one_batch_may_want_more_states_than_fit(built, original):
    with Engine(MODEL, built, {"host_budget": ONE_STATE}) as engine:
        answers = engine.ask_all([REQUESTS[name] for name in "abcabc"])
        for name, answer in zip("abcabc", answers, strict=True):
            assert answer.cached == 60
            assert answer.distance(original[1][name]) < ROUNDING


def test_a_pinned_state_is_never_evicted(built, assert_hits):
    with Engine(MODEL, built, {"host_budget": ONE_STATE}) as engine:
        engine.register("c", PREFIXES["c"], pin=True)
        assert_hits(engine, "c")
        with engine.missing("over_budget", times=2):
            assert [engine.ask(REQUESTS[name]).cached for name in "ab"] == [0, 0]
        assert_hits(engine, "c")


def test_a_slow_disk_holds_up_only_those_who_need_it_and_not_for_ever(built, assert_hits):
    with Engine(MODEL, built, {"host_budget": 2 * ONE_STATE, "load_timeout": 3}) as engine:
        assert_hits(engine, "ab")
        with engine.store.locks.data(exclusive=True), engine.missing("load_timeout"):
            slow, quick = (engine.submit(REQUESTS[name], max_tokens=1) for name in "cb")
            (first,) = engine.steps.step()
            assert (first.request_id, first.num_cached_tokens) == (quick, 60)
            assert engine.finish()[slow].cached == 0
        while engine.ask(REQUESTS["c"]).cached == 0:  # until the load is acknowledged
            pass
        assert_hits(engine, "c")


def test_a_damaged_state_is_a_miss_said_once_and_rebuilt_by_registering(built, assert_hits, store):
    flip_state(store, "a")
    with connector_log() as log, Engine(MODEL, built) as engine:
        with engine.missing("damaged", times=3):
            assert [engine.ask(REQUESTS["a"]).cached for _ in range(3)] == [0, 0, 0]
        assert_hits(engine, "bc")
        assert sum("fails its checksum" in line for line in log) == 1
        engine.register("a", PREFIXES["a"])
        assert_hits(engine, "a")


@pytest.mark.parametrize("fault", ["truncate", "delete"])
def test_a_store_destroyed_under_the_engine_fails_no_request(built, assert_hits, store, fault):
    with Engine(MODEL, built, {"host_budget": 2 * ONE_STATE, "load_timeout": 10}) as engine:
        assert_hits(engine, "ab")
        if fault == "truncate":
            store.folder.data.write_bytes(store.folder.data.read_bytes()[:20_000])
        else:
            shutil.rmtree(built)
        answers = engine.ask_all([REQUESTS[name] for name in "cbc"])
        assert [answer.cached for answer in answers] == [0, 60, 0]


def test_prompts_with_a_common_start_share_chunks(tmp_path):
    start = tokens(1800, "start")
    with Engine("llama", tmp_path, dtype="float32") as engine:
        for name in "ab":
            engine.register(name, start + tokens(20, name))
            engine.forget()
            engine.assert_exact_hit(start + tokens(25, name), 1820)
        with engine.store.read() as txn:
            chunks = [[r.digest for r in txn.state(b.states[0]).refs()] for b in txn.bindings()]
            assert chunks[0][:3] == chunks[1][:3]
            assert len(txn.keys(b"c/")) == 5


@pytest.mark.latest
def test_the_worker_class_takes_the_device_tier_out_of_vllms_cache(tmp_path, monkeypatch):
    def as_with_a_startup_plan(worker):
        worker.cache_config.kv_cache_memory_bytes = 2**24
        return 2**24

    monkeypatch.setattr(
        "vllm.v1.worker.cpu_worker.CPUWorker.determine_available_memory", as_with_a_startup_plan
    )
    options = {"kv_cache_memory_bytes": None, "worker_cls": "prefixstore.compat.worker.Worker"}
    with Engine("llama", tmp_path, {"device_budget": 2**22}, **options) as engine:
        assert engine.scheduler.kv_cache_manager.block_pool.num_gpu_blocks == 3 * 2**22 // 2**17
        engine.register("p", (request := tokens(30, "worker"))[:20])
        engine.assert_exact_hit(request, 20)
        assert engine.metric("bytes", "tier")["device"] == 2**17
