"""How a running server follows its store, and what it waits for. No engine is needed."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest
from msgspec.structs import replace

from commands import command
from engines import connector_log
from prefixstore.engine.eligibility import Miss, Traits
from prefixstore.engine.states.watcher import Watcher
from prefixstore.protocol import presence
from prefixstore.store import changes
from prefixstore.store.bundles.pull import pull
from prefixstore.store.bundles.push import push
from prefixstore.store.garbage import collect
from prefixstore.store.records import digest, pack_tokens
from prefixstore.store.space import file_bytes
from prefixstore.store.store import Store
from prefixstore.store.transaction import Transaction
from stores import Notes, engine, eventually, made_up, put, read_state, stopped_writer
from synthetic import commit

ENGINE = engine()


@contextmanager
def server(store):
    with closing(Watcher(Store(store.path), ENGINE, {"device": 0, "host": 2**30})) as watcher:
        watcher.start()
        yield watcher.catalog


def hit(catalog, text, salt=None):
    found = catalog.lookup(pack_tokens([*text.encode(), 0]), len(text) + 1, Traits(salt))
    return None if isinstance(found, Miss) else found[0]


def many(number):
    return [made_up(f"p{n}", f"text {n}.", ENGINE) for n in range(number)]


def test_every_server_has_seen_a_change_when_its_command_returns(store, tmp_path):
    source = Store(tmp_path / "source")
    commit(source, [made_up(f"p{n}", f"text {n}.", ENGINE) for n in range(600)])
    push(source, str(tmp_path / "bundle"))
    store.folder.create()
    with server(store) as one, server(store) as two:
        for round_number in range(5):
            put(store, "p", f"round {round_number}", common=True)
            assert [hit(each, f"round {round_number}", "salt").name for each in (one, two)] == [
                "p"
            ] * 2
            assert hit(one, f"round {round_number}") and hit(two, f"round {round_number}")
            store.remove(["p"])
            assert not hit(one, f"round {round_number}") and not hit(two, f"round {round_number}")
        pull(store, str(tmp_path / "bundle"))
        assert [hit(each, "text 599.").name for each in (one, two)] == ["p599"] * 2
        assert one.census.ready == 600
    assert not list((store.path / "changes").iterdir())


def test_a_change_reads_as_many_records_in_a_large_store_as_in_a_small_one(tmp_path, monkeypatch):
    def records_read(prompts):
        store, reads, raw = Store(tmp_path / str(prompts)), [], Transaction.raw
        commit(store, many(prompts))
        with server(store) as catalog, monkeypatch.context() as patch:
            patch.setattr("prefixstore.store.garbage.SMALL_KEYS", 0)
            patch.setattr(Transaction, "raw", lambda *call: reads.append(call) or raw(*call))
            put(store, "new", "new")
            assert hit(catalog, "new") and hit(catalog, "text 1.")
            store.remove(["p1"])
            assert not hit(catalog, "text 1.")
        return len(reads)

    assert records_read(10) == records_read(1000) < 100


def test_pulled_bytes_replace_those_in_a_server_and_leak_nothing(store, tmp_path):
    source, url, big = Store(tmp_path / "source"), str(tmp_path / "bundle"), engine(size=3_000_000)
    for seed in "01234567":
        put(source, "p", "text", big, seed=seed)
        push(source, url)
    store.folder.create()
    with closing(Watcher(store, big, {"device": 0, "host": 2**30})) as watcher:
        watcher.start()
        for version in (*range(1, 9), 2):
            pull(Store(store.path), url, version)
            entry, made = hit(watcher.catalog, "text"), made_up("p", "text", big, f"{version - 1}")
            assert [read_state(store, entry.revision, 0, entry.size)] == made.contents[entry.tokens]
            assert file_bytes(store.folder) < 1.3 * entry.size


def test_a_generation_with_no_list_of_changes_is_followed_too(store):
    put(store, "old", "old")
    with server(store) as catalog:
        assert hit(catalog, "old")
        with store.write() as txn:
            txn.delete_prompt("old")
            txn.change = None
        store.folder.write(store.folder.generation, os.urandom(16))
        eventually(lambda: not hit(catalog, "old"))


def test_a_stopped_server_delays_a_command_which_says_so(store, monkeypatch):
    put(store, "p", "text")
    monkeypatch.setattr(changes, "MAX_WAIT_SECONDS", 0.05)
    with closing(Watcher(store, ENGINE, {"device": 0, "host": 2**30})) as stopped:
        assert hit(stopped.catalog, "text")
        Store(store.path, notes := Notes()).remove(["p"])
        assert f"a server (process {os.getpid()}) has not seen it" in notes[0]
        put(store, "q", "other")
        stopped.look()
        assert (hit(stopped.catalog, "text"), hit(stopped.catalog, "other").name) == (None, "q")


@pytest.mark.parametrize("how", ["swap", "copy over"])
def test_a_restore_is_followed_and_commands_still_find_the_server(store, tmp_path, how):
    put(store, "old", "old")
    with server(store) as catalog, closing(presence.Presence(store.folder, presence.Server("url"))):
        backup = shutil.copytree(store.path, tmp_path / "backup")
        assert hit(catalog, "old")
        store.remove(["old"])
        put(store, "new", "new")
        assert hit(catalog, "new") and not hit(catalog, "old")
        if how == "swap":
            store.path.rename(tmp_path / "replaced")
            backup.rename(store.path)
        else:
            subprocess.run(["cp", "-a", f"{backup}/.", store.path], check=True)
        eventually(lambda: hit(catalog, "old") and not hit(catalog, "new"))
        eventually(lambda: [each.url for each in presence.servers(store.folder)] == ["url"])
        put(store, "later", "later")
        assert hit(catalog, "later")


def test_reads_go_on_while_a_writer_prepares_and_a_second_writer_says_that_it_waits(store):
    put(store, "p", "text")
    with ThreadPoolExecutor() as pool, stopped_writer(store, committing=False) as writer:
        assert command("list", "--json", "--store", store.path).json()[0]["name"] == "p"
        removal = pool.submit(Store(store.path, notes := Notes()).remove, ["p"])
        eventually(lambda: notes)
        assert notes == [f"Waiting for process {writer.pid}, which has locked {store.path}."]
    removal.result()
    assert store.names() == []


def test_reads_go_on_while_gc_copies_the_file(store, monkeypatch):
    put(store, "p", "text", engine(size=2_000_000))
    put(store, "q", "other")
    store.remove(["p"])
    listed = []
    monkeypatch.setattr(
        "prefixstore.store.database.sync",
        lambda draft: listed.extend(command("list", "--json", "--store", store.path).json()),
    )
    collect(store)
    assert [each["name"] for each in listed] == ["q"]


def test_gc_waits_for_a_pull_and_takes_none_of_its_chunks(store):
    made = made_up("p", "text", ENGINE)
    ((shard,),), ((ref,),) = made.contents.values(), (state.refs() for state in made.states())
    with ThreadPoolExecutor() as pool, store.filling() as put_chunks:
        put_chunks([(ref, shard)])
        collected = pool.submit(collect, Store(store.path, notes := Notes()))
        eventually(lambda: notes)
        commit(store, [made])
    assert collected.result().chunks == 0


CUT_SHORT = """
import pathlib, subprocess, sys, time
from prefixstore.store import database
from prefixstore.store import store
if sys.argv[3] == "unprotected":
    database.leased = lambda path: __import__("contextlib").nullcontext()
opened, cp = store.Store(pathlib.Path(sys.argv[1])), []
def sink(offset, chunk):
    if not cp:
        cp.append(subprocess.Popen(["cp", "/dev/null", opened.folder.data]))
        time.sleep(0.5)
    bytes(chunk)
opened.read_shard(sys.argv[2], 0, 3_000_064, sink)
cp[0].wait()
"""


@pytest.mark.parametrize(("mode", "code"), [("protected", 0), ("unprotected", -7)])
def test_a_copy_over_the_file_waits_for_a_load_instead_of_killing_it(store, mode, code):
    commit(store, [made := made_up("p", "text", engine(size=3_000_000))])
    words = [sys.executable, "-c", CUT_SHORT, store.path, made.states()[0].revision, mode]
    assert subprocess.run(words).returncode == code
    assert store.folder.data.stat().st_size == 0


@pytest.mark.parametrize(
    ("told", "line"),
    [
        (digest(b""), "2 prompts ready, 0 stale; block size 16"),
        (digest(b"edited"), "1 prompt ready, 1 stale; "),
        (None, "2 prompts built for this engine, 0 not; chat template unchecked"),
    ],
)
def test_the_status_line_claims_only_what_is_known(store, told, line):
    ids = made_up("ids", "ids", ENGINE)
    prompt = replace(ids.prompt, body='{"prompt_token_ids": [1]}')
    ids = ids._replace(prompt=prompt, binding=replace(ids.binding, source=prompt.source))
    commit(store, [made_up("text", "text", ENGINE), ids])
    with (
        connector_log() as log,
        closing(Watcher(store, ENGINE, {"device": 0, "host": 2**30})) as watcher,
    ):
        if told is not None:
            watcher.set_renderer(told)
            watcher.look()
            assert len(log) == 1  # while the keeper builds
            watcher.end_silence()
            watcher.look()
    assert line in log[-1]
    assert ("another tokenizer or chat template" in log[-1]) == ("1 stale" in line)


def test_an_upgrade_is_told_once_and_is_no_warning_while_a_keeper_builds(store):
    for name in "pq":
        put(store, name, name, engine("0123456789abcdef" * 4))
    with connector_log() as log:
        watcher = Watcher(Store(store.path), ENGINE, {"device": 0, "host": 2**30}, True)
        watcher.look()
        assert len(log) == 1
        assert log[0].endswith("(a here, 01234567… there). They are being built.")
        watcher.set_renderer(digest(b""))
        watcher.end_silence()
        watcher.look()
        watcher.close()
    assert len(log) == 2
    assert "2 stale" in log[1]
    assert "differs" not in log[1]
    assert "`prefixstore serve`" not in "".join(log)
