"""What the tiers take, and which weights count as the same."""

from pathlib import Path

import pytest
import torch
from msgspec.structs import replace

from prefixstore.common import identity
from prefixstore.common.errors import UnsupportedError, UsageError
from prefixstore.common.options import ConnectorOptions
from prefixstore.engine.states.watcher import Watcher
from prefixstore.protocol.device_tier import NoDeviceTier
from prefixstore.store.records import Fingerprint
from prefixstore.worker import sizing, tiers
from prefixstore.worker.copier import BulkCopier, make_copier
from prefixstore.worker.layout import CacheLayout, Layer
from stores import engine, put

GIB, STATE = 2**30, 70 * 2**20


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


def test_nothing_is_pinned_where_vllm_has_turned_pinning_off(monkeypatch):
    pinned, device = [], torch.device("meta")
    monkeypatch.setattr(tiers, "pin", lambda memory, _: pinned.append(len(memory)) or 4096)
    unpinned = tiers.Tiers(device, 0, 2**20, may_pin=False)
    assert (pinned, unpinned.capacity["host"]) == ([], 2**20)
    # The kernel reads host memory where it lies, which needs it pinned.
    layout = CacheLayout([[Layer(torch.empty(4, 256, dtype=torch.uint8, device=device))]])
    assert isinstance(make_copier(layout, unpinned), BulkCopier)
    assert tiers.Tiers(device, 0, 2**20).pins_memory
    assert pinned == [2**20]


@pytest.mark.parametrize(
    ("own_groups", "limit_file"),
    [
        ("0::/", "memory.max"),
        ("0::/jobs/7/step", "jobs/7/memory.max"),
        ("4:memory:/docker/ab\n3:cpu:/other", "memory/docker/ab/memory.limit_in_bytes"),
    ],
)
def test_host_budgets_must_fit_the_container(store, tmp_path, monkeypatch, own_groups, limit_file):
    (tmp_path / "own").write_text(own_groups)
    (limit := tmp_path / limit_file).parent.mkdir(parents=True, exist_ok=True)
    monkeypatch.setattr(sizing, "_CGROUPS", tmp_path)
    monkeypatch.setattr(sizing, "_OWN_CGROUPS", tmp_path / "own")
    options = ConnectorOptions(store.path, host_budget=GIB // 2, learn=True, learn_budget=GIB // 4)

    def budgets(workers):
        return sizing.host_budgets(options, sizing.host_memory(workers), lambda _: STATE)

    limit.write_text("max\n")
    assert budgets(workers=2) == (GIB // 2, GIB // 4)
    limit.write_text(f"{GIB}\n")
    assert budgets(workers=1) == (GIB // 2, GIB // 4)
    with pytest.raises(UsageError, match=r"container has 512\.0 MiB for each"):
        budgets(workers=2)


def test_the_start_up_line_says_why_there_is_no_device_tier(store):
    put(store, "p", "text")
    watcher = Watcher(store, engine(), {"device": 0, "host": GIB}, False, NoDeviceTier.MAX_NUM_SEQS)
    line = watcher._status(watcher.catalog.census, is_building=False)
    assert "device budget 0 B" in line and "lower --max-num-seqs" in line


def test_weights_are_read_once_though_their_digest_cannot_be_saved(tmp_path, monkeypatch):
    (tmp_path / "not a folder").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "not a folder"))
    (snapshot := tmp_path / "snapshots" / ("1" * 40)).mkdir(parents=True)
    (weights := snapshot / "model.safetensors").write_text("w")
    opened, open_file = [], Path.open

    def spy(path, *mode, **more):
        opened.append(path)
        return open_file(path, *mode, **more)

    monkeypatch.setattr(Path, "open", spy)
    first = identity.weights_identities(str(snapshot), None, 0)
    assert identity.weights_identities(str(snapshot), None, 0) == first  # as for an MTP drafter
    assert opened.count(weights) == 1
    weights.write_text("other")
    assert identity.weights_identities(str(snapshot), None, 0)[0] != first[0]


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
