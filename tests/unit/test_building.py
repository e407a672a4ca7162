"""Tickets, batches and rebuilds, with no engine. Real ones run the same code in tests/engine."""

import os
import signal
import subprocess
import sys

import pytest
import torch

from prefixstore.building import service
from prefixstore.control import tickets
from prefixstore.errors import PrefixStoreError
from prefixstore.store.transaction import Transaction
from prefixstore.transfer.layout import CacheLayout, Layer
from prefixstore.transfer.orders import Capture
from prefixstore.transfer.saver import Saver
from scripted import FACTS, Scripted, bound, prompt, register
from stores import Notes, eventually


def test_prefills_and_commits_are_batched_and_a_shared_state_is_built_once(store, monkeypatch):
    commits, put_settings = [], Transaction.put_settings
    monkeypatch.setattr(Transaction, "put_settings", lambda *c: commits.append(put_settings(*c)))
    prompts = [prompt(f"p{n}", *[n % 60] * 8) for n in range(70)]
    assert register(store, prompts, frontend := Scripted(store)) == [True] * 70
    assert [len(wave) for wave in frontend.waves] == [4] * 15  # half a step's tokens in each
    assert len(commits) == 3
    assert not list(store.path.glob("run/*"))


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

    service.rebuild(store, Scripted(store, during), "model", notes := Notes())
    assert (store.names(), list(bound(store))) == (names[:3], ["kept"])
    assert "Cannot build 'fails'. No room." in notes


def test_a_ticket_is_good_once_and_only_for_its_tokens(store):
    store.folder.create()
    with tickets.open_mailbox(store.folder) as mailbox:
        salt = mailbox.file(tickets.Ticket(b"abcd", True))
        assert tickets.take_ticket(store.folder, salt, b"abce") is None
        assert tickets.take_ticket(store.folder, salt, b"abcd").capture
        assert tickets.take_ticket(store.folder, salt, b"abcd") is None


def test_a_shard_reaches_its_builder_from_any_machine_and_is_checked(store, tmp_path):
    store.folder.create()
    cache = torch.arange(40, dtype=torch.uint8).view(4, 1, 1, 10)
    folders = [store.folder, type(store.folder)(tmp_path / "on another machine")]
    with tickets.open_mailbox(store.folder) as mailbox:
        salt, saved = mailbox.file(tickets.Ticket(b"", True)), []
        tickets.take_ticket(store.folder, salt, b"")
        for rank, folder in enumerate(folders):
            saver = Saver(folder, CacheLayout([[Layer(cache)]]), rank)
            saver.start(Capture("request", salt, [(0, 0), (0, 1 + rank)]))
            saved += [each.saved for each in saver.finished(None)]
        tickets.deliver(store.folder, salt, tickets.Answer(FACTS), saved)
        assert [shard.size for shard in mailbox.shards(salt, mailbox.answer(salt))] == [20, 20]
        assert list(mailbox.chunks(salt, 1)) == [bytes(10) + bytes(range(20, 30))]
        next(store.path.glob("run/*/*.0")).write_bytes(b"spoilt")
        with pytest.raises(PrefixStoreError, match="damaged on its way"):
            mailbox.shards(salt, mailbox.answer(salt))


KILLED = """
import os, pathlib, sys
from prefixstore.control import tickets
from prefixstore.launch.guardians import private_folder
from prefixstore.store.folder import Folder
folder = Folder(pathlib.Path(sys.argv[1]))
with private_folder() as path, tickets.open_mailbox(folder) as mailbox:
    tickets.file_shard(folder, mailbox.file(tickets.Ticket(b"", True)), 0, [b"state"])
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
