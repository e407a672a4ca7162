"""What the tiers take, and which weights count as the same."""

from pathlib import Path

import pytest
import torch
from msgspec.structs import replace

from prefixstore import identity
from prefixstore.errors import UnsupportedError
from prefixstore.options import ConnectorOptions
from prefixstore.runtime import sizing
from prefixstore.runtime.watcher import Watcher
from prefixstore.store.records import Fingerprint
from prefixstore.transfer import tiers
from stores import engine, put

GIB, STATE = 2**30, 70 * 2**20
DEFAULT = ConnectorOptions(Path("none"))
# total, weights and graphs, peak of activations, and the cache for one request of full length
SETUPS = {
    "4B on an H100": (79.6, 10, 2, 8),
    "27B on an H100": (79.6, 53, 4, 8),
    "4B on an L4": (22.0, 10, 1.5, 1),
    "9B on an L4": (22.0, 18.5, 1.2, 0.5),
}


@pytest.mark.latest
@pytest.mark.slow
@pytest.mark.parametrize("setup", SETUPS)
def test_vllms_cache_loses_the_tier_and_no_more_and_activations_lose_nothing(setup):
    measure = pytest.importorskip("vllm.v1.worker.extensible_kv_cache").measure_kv_cache_bytes
    total, used, peak, needed = (int(each * GIB) for each in SETUPS[setup])
    start = total - GIB // 2

    def cache(tier):
        free = start - used - tier
        size = measure(
            init_free_memory=start,
            free_memory=free,
            committed_bytes=0,
            requested_memory=total,
            transient_peak_bytes=peak,
        )
        return size, free - size

    (stock, left_free), estimate = cache(0), total - used - peak
    assert stock >= needed
    for states, learned in ((STATE, 0), (100 * STATE, 2 * GIB)):
        share = sizing.device_share(DEFAULT, states, learned, estimate, needed, peak)
        assert cache(share) == (stock - share, left_free)
        assert stock - share >= needed
        assert bool(share) == (setup != "9B on an L4")
        if setup == "4B on an H100":
            assert share == min(states, 2 * GIB) + learned

    for longer in range(stock, 0, -GIB // 8):  # any --max-model-len that stock can start with
        share = sizing.device_share(DEFAULT, 100 * STATE, 2 * GIB, estimate, longer, peak)
        assert cache(share)[0] >= longer


def test_the_tiers_are_sized_from_the_states(store):
    options = ConnectorOptions(store.path)
    put(store, "p", "x" * 1000)
    assert sizing.wanted_bytes(options, lambda tokens: 256 * tokens) == 256 * (1000 + 2 * 500)
    assert sizing.host_budget(options, 16 * GIB, lambda _: STATE) == GIB
    assert sizing.host_budget(options, 16 * GIB, lambda _: 3 * GIB) == 3 * GIB
    assert sizing.host_budget(options, 16 * GIB, lambda _: 5 * GIB) == GIB


def test_a_state_that_fits_no_tier_is_not_ready(store):
    put(store, "p", "text")
    small, large = (Watcher(store, engine(), {"device": 0, "host": n}) for n in (1000, 10_000))
    assert (small.catalog.census.ready, large.catalog.census.ready) == (0, 1)
    assert "fits in no tier" in small._status(small.catalog.census, is_building=False)


def test_only_a_default_budget_shrinks_if_it_cannot_be_pinned(monkeypatch):
    monkeypatch.setattr(tiers, "pin", lambda memory, _: 4096 if len(memory) < 100 * 2**20 else None)
    device = torch.device("meta")
    found = tiers.Tiers(device, 0, 2**28, 2**27, may_shrink=True)
    assert found.capacity == {"device": 0, "host": 2**26, "learned": 2**25}
    assert (found.addresses["host"], found.addresses["learned"]) == (4096, 4096 + 2**26)
    with pytest.raises(UnsupportedError, match="Cannot pin"):
        tiers.Tiers(device, 0, 2**28)


def test_a_hub_model_is_the_same_online_offline_and_after_a_readme_commit(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    (repo := tmp_path / "models--a--b" / "blobs").mkdir(parents=True)

    def commit(digit, **files):
        (snapshot := repo.parent / "snapshots" / (digit * 40)).mkdir(parents=True)
        for name, text in {"config_json": "{}", **files}.items():
            (repo / text).write_text(text)
            (snapshot / name.replace("_", ".")).symlink_to(repo / text)
        return snapshot

    first = commit("1", model_safetensors="w")
    commit("2", model_safetensors="w", README_md="new", args_bin="x")
    commit("3", model_safetensors="other")
    online = [identity.weights_identities("a/b", digit * 40, 0) for digit in "123"]
    offline = identity.weights_identities(str(first), None, 0)
    assert online[0][0] == online[1][0] == offline[0] != online[2][0]
    assert f"commit {'1' * 40}" in set(online[1]) - set(online[2])


def test_states_under_an_earlier_identity_of_the_same_weights_are_served(store):
    put(store, "p", "text", engine("commit 1"))
    now = engine("content")
    for aliases, ready in (((), 0), (("commit 2",), 0), (("commit 2", "commit 1"), 1)):
        fingerprint: Fingerprint = replace(now, aliases=aliases)
        assert fingerprint.id == now.id
        assert Watcher(store, fingerprint, {"device": 0, "host": GIB}).catalog.census.ready == ready
