"""Tickets, batches and rebuilds, with no engine. Real ones run the same code in tests/engine."""

import os
import signal
import subprocess
import sys

import pytest
import torch

from prefixstore.client.building import service
from prefixstore.client.building.planning import BuildPlanner
from prefixstore.common.errors import PrefixStoreError
from prefixstore.engine.eligibility import Adapter
from prefixstore.protocol.caching import Caching
from prefixstore.protocol.orders import Capture
from prefixstore.protocol.spool import open_spool
from prefixstore.store.transaction import Transaction
from prefixstore.worker.layout import CacheLayout, Layer
from prefixstore.worker.saver import Saver
from scripted import Scripted, bound, prompt, register
from stores import Notes, eventually


def test_prefills_and_commits_are_batched_and_a_shared_state_is_built_once(store, monkeypatch):
    commits, put_settings = [], Transaction.put_settings
    monkeypatch.setattr(Transaction, "put_settings", lambda *c: commits.append(put_settings(*c)))
    prompts = [prompt(f"p{n}", *[n % 60] * 8) for n in range(70)]
    assert register(store, prompts, frontend := Scripted(store)) == [True] * 70
    assert [len(wave) for wave in frontend.waves] == [4] * 15  # half a step's tokens in each
    assert len(commits) == 3
    assert not list(store.path.glob("run/build-*"))


@pytest.mark.parametrize("small", [True, False])
def test_only_force_or_a_removal_gives_a_prompt_new_bytes(store, monkeypatch, small):
    monkeypatch.setattr("prefixstore.store.garbage.SMALL_KEYS", 10_000 * small)
    one, seen = [prompt("p", 1, 2)], set()
    for built, before, force in ((True, 0, 0), (False, 0, 0), (True, 0, 1), (True, 1, 0)):
        if before:
            store.remove(["p"])
        assert register(store, one, force=force) == [built]
        assert (bound(store)["p"] not in seen) == built
        seen.add(bound(store)["p"])


def test_an_engine_with_the_match_unit_adds_a_state_on_its_grid_once(store):
    register(store, [prompt("p", *[1] * 21)])
    frontend = Scripted(store, caching=Caching(block=32, unit=8, checkpoint_alignment=8))
    planner = BuildPlanner(frontend.engine)
    (stale,) = service.unserved(store, planner, ["p"])
    assert register(store, [stale], frontend) == [True]
    assert frontend.waves == [[[1] * 16]]
    assert not service.unserved(store, planner, ["p"])
    assert (frontend.cached([1] * 21), frontend.cached([1] * 21 + [2] * 9)) == (21, 16)


def test_a_rebuild_undoes_no_edit_or_removal_and_goes_on_after_a_failure(store):
    names = ["edited", "fails", "kept", "removed"]
    with store.write() as txn:
        for number, name in enumerate(names):
            txn.put_prompt(prompt(name, number, 9))

    def during(tokens):
        if tokens[0] == 0:
            with store.write() as txn:
                txn.put_prompt(prompt("edited", 7, 7))
                txn.delete_prompt("removed")
        return "No room." if tokens[0] == 1 else None

    errors = service.rebuild(store, BuildPlanner(Scripted(store, during).engine), names, Notes())
    assert (store.names(), list(bound(store))) == (names[:3], ["kept"])
    assert "Cannot build 'fails'. No room." in map(str, errors)


def test_a_prompt_that_vllm_refuses_or_whose_adapter_is_in_doubt_fails_alone(store):
    frontend = Scripted(store)
    frontend.adapter_states = {"doubtful": Adapter.IN_DOUBT}
    prompts = [prompt("a", 1, 2), prompt("beyond", 1, 10**6), prompt("c", 3, 4)]
    prompts.insert(0, prompt("adapted", 5, 6, adapter="doubtful"))
    errors = service.adopt(store, BuildPlanner(frontend.engine), prompts, Notes())
    assert [error.name for error in errors] == ["adapted", "beyond"]
    assert list(bound(store)) == ["a", "c"]


def test_a_shard_is_copied_at_once_and_reaches_its_builder_from_any_machine(store, tmp_path):
    store.folder.create()
    folders = [store.folder, type(store.folder)(tmp_path / "on another machine")]
    with open_spool(store.folder) as spool:
        saved = []
        for rank, folder in enumerate(folders):
            cache = torch.arange(40, dtype=torch.uint8).view(4, 1, 1, 10)
            saver = Saver(folder, CacheLayout([[Layer(cache)]]), rank)
            saver.start(Capture("request", "salt", [(0, 0), (0, 1 + rank)], spool.name), spool.name)
            cache.zero_()  # as the next request to get those blocks would
            saved += [each.saved for each in saver.finished(None)]
        checksums = [saved[0].checksum, spool.write("salt", 1, saved[1].shard)]
        assert [shard.size for shard in spool.shards("salt", checksums)] == [20, 20]
        assert list(spool.chunks("salt", 1)) == [bytes(10) + bytes(range(20, 30))]
        next(store.path.glob("run/*/*.0")).write_bytes(b"spoilt")
        with pytest.raises(PrefixStoreError, match="damaged on its way"):
            spool.shards("salt", checksums)


KILLED = """
import os, pathlib, sys
from prefixstore.protocol.spool import open_spool
from prefixstore.server.launch.guardians import private_folder
from prefixstore.store.folder import Folder
folder = Folder(pathlib.Path(sys.argv[1]))
with private_folder() as path, open_spool(folder) as spool:
    spool.write("salt", 0, b"state")
    (path / "log").touch()
    os.kill(os.getpid(), 9)
"""


@pytest.mark.parametrize("by", ["gc", "register"])
def test_a_killed_build_leaves_nothing_for_good(store, tmp_path, cli, by):
    store.folder.create()
    (temporary := tmp_path / "tmp").mkdir()
    env = os.environ | {"TMPDIR": str(temporary)}
    killed = subprocess.run([sys.executable, "-c", KILLED, store.path], env=env)
    assert killed.returncode == -signal.SIGKILL
    eventually(lambda: not list(temporary.iterdir()))
    assert list(store.path.glob("run/*/*.0"))
    cli("gc", "--store", store.path) if by == "gc" else register(store, [prompt("p", 1, 2)])
    assert not list(store.path.glob("run/*"))
