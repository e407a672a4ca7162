"""The store against a plain model, and in awkward surroundings."""

import os
import random
import shutil
import stat
import subprocess
import sys
import threading
from pathlib import Path

import lmdb
import msgpack
import pytest
from blake3 import blake3
from msgspec.structs import replace
from xxhash import xxh3_128_digest

from commands import AS_A_USER, command
from prefixstore.common.errors import PrefixStoreError
from prefixstore.protocol.spool import open_spool
from prefixstore.store.bundles.pull import pull
from prefixstore.store.bundles.push import push
from prefixstore.store.garbage import collect, collect_if_due
from prefixstore.store.records import Settings, digest
from prefixstore.store.repair import find_damage
from prefixstore.store.space import file_bytes
from prefixstore.store.store import Store
from scripted import Scripted
from stores import contents, engine, made_up, put, texts
from synthetic import commit

FIXTURES = Path(__file__).parent.parent / "fixtures" / "format-1"
BIG = engine(size=2_500_000)


@pytest.mark.parametrize("seed", range(5))
def test_the_store_behaves_like_a_dictionary(store, seed):
    rng, model = random.Random(seed), {}
    store.folder.create()
    for _ in range(120):
        name, action = rng.choice(["a", "a b", "ab", "é", "p/x"]), rng.random()
        if action < 0.6:
            text, on = f"text {rng.randrange(4)}", rng.choice("xy")
            put(store, name, text, engine(on, ranks=1 + (on == "y")))
            old_text, engines = model.get(name, (None, set()))
            model[name] = (text, {on} | (engines if old_text == text else set()))
        elif action < 0.8 and name in model:
            store.remove([name])
            del model[name]
        elif action < 0.8:
            with pytest.raises(PrefixStoreError, match="no prompt called"):
                store.remove([*model, name])
        else:
            rng.choice([collect_if_due, collect])(store)
        assert contents(Store(store.path)) == model
    assert not find_damage(store, deep=True).problems
    store.remove(model)
    collect(store)
    with store.read() as txn:
        assert txn.key_count() == 0


def test_a_dated_binding_gives_way_to_the_next_days(store):
    made = made_up("p", "text", engine())
    for day in (b"monday", b"tuesday"):
        binding = replace(made.binding, renderer=digest(day), dated=True)
        commit(store, [made._replace(binding=binding)])
    with store.read() as txn:
        assert [each.renderer for each in txn.bindings()] == [digest(b"tuesday")]


@pytest.mark.parametrize("prompts", [1, 8])
def test_repeated_replacement_keeps_the_file_near_its_live_bytes(store, prompts):
    rng = random.Random(0)
    for round_number in range(prompts + 25):
        put(
            store,
            f"p{round_number % prompts}",
            "x" * rng.randrange(1, 9000) + str(round_number),
            BIG,
        )
        collect_if_due(store)
        with store.read() as txn:
            live_bytes = sum(txn.state(b.states[0]).size for b in txn.bindings())
        assert file_bytes(store.folder) <= 1.3 * live_bytes


def test_gc_gives_space_back_and_drops_old_fingerprints_only_on_request(store, cli, monkeypatch):
    new, old, running = (engine(name, size=2_000_000) for name in ("new", "old", "running"))
    monkeypatch.setattr("scripted.engine", lambda name: running)
    for each in (old, running, new):
        put(store, "p", "text", each, Settings(fingerprint=each.id, renderer=digest(b"")))
    put(store, "gone", "gone", new)
    store.remove(["gone"])
    assert cli("gc", "--store", store.path).code == 0
    assert contents(store) == {"p": ("text", {"new", "old", "running"})}
    assert file_bytes(store.folder) < 6_200_000

    server = Scripted(store)
    before = store.folder.data.read_bytes()
    planned = cli("gc", "--old", "--dry-run", "--json", "--store", store.path).json()
    assert store.folder.data.read_bytes() == before
    done = cli("gc", "--old", "--json", "--store", store.path).json()
    assert (done["states"], done["chunks"]) == (planned["states"], planned["chunks"]) == (1, 2)
    assert contents(store) == {"p": ("text", {"new", "running"})}
    assert done["bytes_after"] == file_bytes(store.folder) < 4_200_000
    server.close()


def modes(store):
    return {stat.S_IMODE(path.stat().st_mode) for path in (store.path, *store.path.rglob("*"))}


def test_a_new_store_is_private_and_stays_shared_once_shared(store):
    put(store, "p", "text")
    assert modes(store) == {0o600, 0o700}
    subprocess.run(["chmod", "-R", "g+rwX", store.path], check=True)
    put(store, "q", "text")
    with open_spool(store.folder) as spool:
        spool.write("salt", 0, b"x")
        collect(store)
        assert modes(store) == {0o660, 0o770}


def test_threads_with_their_own_handles_and_forks_lose_nothing(store):
    def write(number):
        for each in range(10):
            put(Store(store.path), f"{number}-{each}", f"text {number}")

    threads = [threading.Thread(target=write, args=[number]) for number in range(3)]
    for thread in threads:
        thread.start()
    children = []
    for number in (3, 4):
        if not (child := os.fork()):
            try:
                write(number)
            finally:
                os._exit(0)
        children.append(child)
    for thread in threads:
        thread.join()
    for child in children:
        os.waitpid(child, 0)
    assert len(texts(store)) == 50


def test_a_read_only_store_can_be_read_and_refuses_writes_by_name(store):
    put(store, "p", "text")
    subprocess.run(["chmod", "-R", "a-w", store.path], check=True)
    options = ("--store", store.path)
    assert command("list", "--json", *options, before=AS_A_USER).json()[0]["name"] == "p"
    assert command("verify", "--deep", *options, before=AS_A_USER).code == 0
    assert command("remove", "p", *options, before=AS_A_USER).refused("read-only")
    assert texts(store) == {"p": "text"}


@pytest.fixture
def bundle(tmp_path):
    source = Store(tmp_path / "source")
    put(source, "big", "big", engine(size=6_000_000))
    push(source, str(tmp_path / "bundle"))
    return tmp_path / "bundle"


def on_small_disk(store, tmp_path, megabytes, script):
    """Runs `script` with the store on a disk of its own. `run` there is a command on that store."""
    (disk := tmp_path / "disk").mkdir()
    script = f"""mount -t tmpfs -o size={megabytes}m tmpfs "$1" || exit 77
        cd "$1"; cp -a "$2" store; python=$3
        run() {{ "$python" -m prefixstore_cli "$@" --store store; }}
        fill() {{ cat /dev/zero >>filler 2>/dev/null; }}
        ({script}); code=$?
        rm -r "$2"; cp -a store "$2"; exit $code"""
    words = ["unshare", "-rm", "sh", "-c", script, "sh", disk, store.path, sys.executable]
    done = subprocess.run(words, capture_output=True, text=True)
    if done.returncode == 77 or done.stderr.startswith("unshare:"):
        pytest.skip("this machine does not let a test mount a small disk")
    assert "Traceback" not in done.stderr
    assert not find_damage(store, deep=True).problems
    return done


def test_a_full_disk_is_named_and_loses_nothing(store, bundle, tmp_path):
    put(store, "p", "text")
    done = on_small_disk(store, tmp_path, 3, f"run pull '{bundle}'")
    assert done.returncode == 1
    assert "is full" in done.stderr
    assert texts(store) == {"p": "text"}


@pytest.mark.parametrize("prompts", [6, 1500])
def test_remove_and_gc_get_out_of_a_full_disk_with_no_room_for_a_copy(store, tmp_path, prompts):
    made = [
        made_up(f"p{n}", f"text {n}", engine(size=12_000_000 // prompts)) for n in range(prompts)
    ]
    commit(store, made)
    collect(store)
    names = " ".join(f"p{n}" for n in range(0, prompts, 6))
    script = f"fill; run remove {names} >/dev/null && {{ fill; run gc; }} && stat -f -c %a ."
    done = on_small_disk(store, tmp_path, 40, script)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout.split()[-1]) * 4096 > 1_400_000
    assert len(texts(store)) == prompts * 5 // 6


def test_gc_leaves_the_file_alone_if_there_is_nothing_to_free(store):
    put(store, "p", "text", BIG)
    put(store, "q", "other", BIG)
    before = store.stamp.identity()
    assert collect(store).chunks == 0
    assert store.stamp.identity() == before


def test_a_large_store_collects_once_enough_has_gathered(store, monkeypatch):
    monkeypatch.setattr("prefixstore.store.garbage.SMALL_KEYS", 0)
    commit(store, [made_up(f"p{n}", f"text {n}", engine(size=50_000)) for n in range(40)])
    for name, states in (("p0", 40), ("p1", 40), ("p2", 37)):
        store.remove([name])
        collect_if_due(store)
        assert find_damage(store, deep=False).states == states


def test_an_address_space_limit_works_until_the_store_cannot_fit(store):
    put(store, "p", "text")
    put(store, "q", "other")
    limit = ["prlimit", f"--as={600 * 2**20}"]
    assert command("remove", "q", "--store", store.path, before=limit).code == 0
    os.truncate(store.folder.data, 2**30)
    assert command("list", "--store", store.path, before=limit).refused("ulimit -v")
    assert texts(store) == {"p": "text"}


def test_a_newer_format_is_refused_untouched(store, cli):
    put(store, "p", "text")
    store.folder.marker.write_text("prefixstore 2\n")
    before = store.folder.data.read_bytes()
    for words in (["list"], ["remove", "p"], ["gc"], ["verify", "--repair"]):
        assert cli(*words, "--store", store.path).refused("format 2", "Upgrade")
    assert store.folder.data.read_bytes() == before


FIXTURE = {"café": ("Bonjour", {"one", "two"}), "intent": ("Sort the message.", {"one"})}


def test_the_released_store_opens_whole_and_can_be_written(tmp_path):
    store = Store(shutil.copytree(FIXTURES / "store", tmp_path / "store"))
    assert contents(store) == FIXTURE
    assert [(p.pin, p.common) for p in store.prompts()] == [(False, False), (True, True)]
    assert store.settings().vllm_args == ("--max-model-len", "2048")
    assert not find_damage(store, deep=True).problems
    put(store, "new", "new")
    assert contents(store) == FIXTURE | {"new": ("new", {"a"})}


def test_the_released_bundle_opens_whole_at_each_version(store):
    pull(store, str(FIXTURES / "bundle"), trust_settings=True)
    assert contents(store) == FIXTURE
    assert store.settings().model == "example/model"
    pull(store, str(FIXTURES / "bundle"), version=1, prune=True)
    assert contents(store) == {"intent": FIXTURE["intent"]}


def test_the_format_page_is_enough_to_read_a_store(store):
    put(store, "p", "text", engine(size=1_500_000))
    with lmdb.open(str(store.folder.data), subdir=False, lock=False, readonly=True) as env:
        raw = dict(env.begin().cursor())
    (key,) = (key for key in raw if key.startswith(b"s/"))
    assert raw[key][:16] == xxh3_128_digest(key + raw[key][16:])
    state = msgpack.unpackb(raw[key][16:])
    assert (
        key[2:].decode()
        == blake3(f"{state['fingerprint']}//".encode() + state["tokens"]).hexdigest()
    )
    references = state["shards"][0]["chunks"]
    chunks = [raw[b"x/" + references[at : at + 32].hex().encode()] for at in (0, 48)]
    assert [len(chunk) for chunk in chunks] == [2**20, state["shards"][0]["size"] - 2**20]
    assert references[32:48] == xxh3_128_digest(chunks[0])
