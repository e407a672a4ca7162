"""Damage never gives wrong bytes or a crash, and repair never loses a prompt."""

import random
import shlex
import shutil
from collections import Counter
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import Raw

from prefixstore.common.errors import DamageError, PrefixStoreError
from prefixstore.engine.states.catalog import Catalog
from prefixstore.engine.states.listings import Reader
from prefixstore.prompts.prompt import Prompt
from prefixstore.store import records, spares
from prefixstore.store.bundles import bundle
from prefixstore.store.records import Settings
from prefixstore.store.repair import find_damage, repair
from prefixstore.store.store import Store
from stores import engine, made_up, put, read_state, texts

TEXTS = {f"prompt {n}": f"text {n} " * (n + 1) for n in range(12)}
ENGINE = engine(size=5000)
SETTINGS = Settings("model", ("--flag",))


def fill(store):
    for name, text in TEXTS.items():
        put(store, name, text, ENGINE, SETTINGS)


def corrupt(store, rng):
    kind = rng.choice(["flip", "flip", "flip header", "flip header", "page", "truncate", "chunk"])
    if kind == "chunk":
        with store.write() as txn:
            txn.delete(rng.choice(txn.keys(rng.choice([records.CHUNKS, records.CHUNK_DATA]))))
        return kind
    data = bytearray(store.folder.data.read_bytes())
    page = rng.randrange(len(data) // 4096) * 4096
    if kind == "truncate":
        del data[rng.randrange(len(data)) :]
    elif kind == "page":
        data[page : page + 4096] = rng.choice([bytes, rng.randbytes])(4096)
    elif kind == "flip header":
        data[rng.choice([0, 4096, page]) + rng.randrange(170)] ^= rng.randrange(1, 256)
    else:
        for _ in range(rng.choice([1, 5, 40])):
            data[rng.randrange(len(data))] ^= rng.randrange(1, 256)
    store.folder.data.write_bytes(data)
    return kind


def served(store):
    """The prompts that a server would hit, after checking each byte that it would inject."""
    names = set()
    with suppress(DamageError):
        for entry in Catalog(Reader(store, ENGINE).updates(store.names())).by_priority():
            with suppress(DamageError):
                data = read_state(store, entry.revision, 0, entry.size)
                assert {entry.tokens: [data]} == made_up(entry.name, TEXTS[entry.name], ENGINE)[3]
                names.add(entry.name)
    return names


@pytest.mark.slow
def test_five_hundred_corruptions(tmp_path):
    fill(original := Store(tmp_path / "original"))
    harmful = Counter()
    for seed in range(500):
        path = shutil.copytree(original.path, tmp_path / "copy")
        store = Store(path)
        assert served(store) == set(TEXTS)  # this handle is a server that was already running
        kind = corrupt(Store(path), random.Random(seed))
        if served(store) != set(TEXTS):
            harmful[kind] += 1
            assert find_damage(Store(path), deep=True).problems, seed
        repair(store, deep=True)
        assert not find_damage(store, deep=True).problems, seed
        assert {p.name: p.request()["prompt"] for p in store.prompts()} == TEXTS, seed
        assert store.settings() == SETTINGS, seed
        for name in set(TEXTS) - served(store):
            put(store, name, TEXTS[name], ENGINE)
        assert texts(store) == TEXTS, seed
        shutil.rmtree(path)
    assert len(harmful) == 5
    assert harmful.total() > 250


def test_verify_has_two_depths_and_prints_a_command_that_repairs(tmp_path, cli):
    fill(store := Store(tmp_path / "it's a $store"))
    assert cli("verify", "--deep", "--store", store.path).code == 0
    data = bytearray(store.folder.data.read_bytes())
    ((shard,),) = made_up("prompt 3", TEXTS["prompt 3"], ENGINE)[3].values()
    data[data.index(shard) + 9] ^= 1
    store.folder.data.write_bytes(data)
    assert cli("verify", "--store", store.path).code == 0
    found = cli("verify", "--deep", "--store", store.path)
    assert found.code == 1
    assert "'prompt 3'" in found.out
    assert cli(*shlex.split(found.out.rpartition("run: prefixstore ")[2])).code == 0
    assert cli("verify", "--deep", "--store", store.path).code == 0
    assert served(store) == set(TEXTS) - {"prompt 3"}


def test_a_missing_chunk_shows_without_reading_every_byte(store):
    fill(store)
    with store.write() as txn:
        txn.delete(txn.keys(records.CHUNK_DATA)[0])
    assert "is missing" in repair(store, deep=False).problems[0]
    assert len(served(store)) == len(TEXTS) - 1


@pytest.mark.parametrize("words", [["list"], ["show", "prompt 1"], ["remove", "prompt 1"], ["gc"]])
def test_commands_on_a_truncated_store_say_how_to_repair_it(store, cli, words):
    fill(store)
    store.folder.data.write_bytes(store.folder.data.read_bytes()[:30_000])
    assert cli(*words, "--store", store.path).refused("damaged", "--repair")


def test_a_removed_prompt_stays_removed_through_a_repair(store):
    fill(store)
    store.remove(["prompt 0"])
    store.folder.data.unlink()
    assert repair(store, deep=False).problems
    assert {prompt.name for prompt in store.prompts()} == set(TEXTS) - {"prompt 0"}


def test_a_repair_keeps_prompts_that_only_a_restored_file_holds(store):
    fill(store)
    backup = store.folder.data.read_bytes()
    store.remove(["prompt 0"])
    put(store, "newer", "newer")
    store.folder.data.write_bytes(backup)
    assert "data.mdb.damaged-" in repair(store, deep=False).problems[-1]
    assert {prompt.name for prompt in store.prompts()} == {*TEXTS, "newer"}


def test_a_prompt_that_cannot_be_recovered_is_reported(store):
    fill(store)
    store.folder.data.unlink()
    next((store.path / "spare").iterdir()).write_bytes(b"")
    assert "may be lost" in repair(store, deep=False).problems[-1]


def examples():
    prompt, binding, fingerprint, _ = made = made_up("p", "text", ENGINE)
    (state,) = made.states()
    entry = bundle.BundleEntry(prompt, binding, fingerprint, (state,))
    version = bundle.Version(1, 1, SETTINGS, (entry.encode()[0],))
    return [
        records.seal(b"", r)[16:] for r in (prompt, binding, fingerprint, state, entry, version)
    ]


@st.composite
def payloads(draw):
    """Arbitrary bytes, and real records with arbitrary bytes spliced in."""
    data = bytearray(draw(st.sampled_from([b"", b"\x91" * 100_000, *examples()])))
    at = draw(st.integers(0, len(data)))
    data[at : at + draw(st.integers(0, 3))] = draw(st.binary(max_size=3 if data else 200))
    return bytes(data)


@settings(max_examples=1500, derandomize=True, deadline=None, database=None)
@given(payloads())
def test_decoders_return_a_record_or_a_clear_error(payload):
    def sealed(key):  # with a true checksum, so that the decoder behind it is reached
        return records.seal(key, Raw(payload)) if payload else b""

    for kind in (Prompt, Settings, records.Binding, records.Fingerprint, records.State):
        with pytest.raises(DamageError):
            records.unseal(b"k", payload, kind)
        with suppress(DamageError):
            assert isinstance(records.unseal(b"k", sealed(b"k"), kind), kind)
    with suppress(PrefixStoreError):
        assert bundle.decode_version(1, sealed(b"versions/00000001")).format == 1
    with suppress(PrefixStoreError):
        entry = records.unseal(b"entry", sealed(b"entry"), bundle.BundleEntry)
        assert bundle.decode_entry(*entry.encode()) == entry


FOREIGN = {key: records.seal(key, {"new": "kind"}) for key in (b"a/1", b"m/later", b"q/1", b"z/1")}
FOREIGN |= {b"u/unsealed": b"anything"}


@pytest.mark.parametrize("damage", ["none", "a record", "the header"])
def test_records_of_unknown_kinds_are_no_damage_and_outlast_repair_and_gc(store, cli, damage):
    fill(store)
    with store.write() as txn:
        for key, value in FOREIGN.items():
            txn.put_raw(key, value)
        if damage == "a record":
            txn.put_raw(txn.keys(records.STATES)[0], b"spoilt")
    if damage == "the header":  # which makes repair begin a new file
        (store.path / "stamp").write_text("[0, 0, 0, 0]")
    assert cli("verify", "--deep", "--store", store.path).code == (damage != "none")
    for words in (["verify", "--deep", "--repair"], ["gc"], ["verify", "--deep"]):
        assert cli(*words, "--store", store.path).code == 0
    with store.read() as txn:
        assert {key: bytes(txn.raw(key)) for key in FOREIGN} == FOREIGN


def test_one_of_our_records_under_a_decayed_key_is_damage(store):
    fill(store)
    with store.write() as txn:
        txn.put_raw(b"n/settings", bytes(txn.raw(records.SETTINGS_KEY)))
        txn.delete(records.SETTINGS_KEY)
        txn.spares.clear()
    assert "n/settings" in repair(store, deep=False).problems[0]
    assert store.settings() == SETTINGS


def test_spares_that_a_kill_left_behind_catch_up_at_the_next_write(store, monkeypatch):
    fill(store)
    with monkeypatch.context() as patch:
        patch.setattr(spares, "write", lambda *_: None)
        with store.write() as txn:
            txn.delete_prompt("prompt 0")
            txn.put_prompt(Prompt("late", '{"prompt": "x"}'))
    put(store, "next", "next")
    store.folder.data.unlink()
    repair(store, deep=False)
    assert set(store.names()) == {*TEXTS, "late", "next"} - {"prompt 0"}
