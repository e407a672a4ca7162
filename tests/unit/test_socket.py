"""Who may use an engine's socket, and what becomes of its tickets."""

import errno
import os
import random
import shutil
import socket
import stat
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from commands import AS_A_USER
from engines import connector_log
from prefixstore.client.frontends.frontend import Prefill
from prefixstore.common.errors import PrefixStoreError
from prefixstore.protocol import channel, messages
from prefixstore.protocol.channel import sockets_on
from prefixstore.protocol.tickets import TICKET_SECONDS, Ticket, ToMemory, ToProof, Trial
from prefixstore.server.keeper.keeper import Keeper
from prefixstore.server.keeper.roster import Roster
from prefixstore.store.folder import Folder
from prefixstore.store.records import pack_tokens
from prefixstore.store.store import Store
from scripted import Scripted
from stores import eventually

ASK = """
import pathlib, sys
from prefixstore.protocol import channel
from prefixstore.protocol import messages
from prefixstore.store.folder import Folder
(address,) = channel.sockets_on(Folder(pathlib.Path(sys.argv[1])))
address.ask(messages.ListLearned())
"""


def test_only_whoever_may_write_the_store_can_ask_its_engine(store):
    def ask():
        words = [*AS_A_USER, sys.executable, "-c", ASK, store.path]
        return subprocess.run(words, capture_output=True, text=True)

    store.folder.create()
    store.folder.marker.chmod(0o644)
    file = Path(Scripted(store).engine.address.name)
    assert stat.S_IMODE(file.stat().st_mode) == 0o644
    assert ask().returncode == 0
    file.chmod(0o444)  # this user now has what any other has
    assert "who may write the store" in ask().stderr


def test_an_engine_that_cannot_write_the_store_answers_its_own_user_alone(store, monkeypatch):
    def read_only(*arguments):
        raise OSError(errno.EROFS, "read-only")

    monkeypatch.setattr(Folder, "subfolder", read_only)
    engine = Scripted(store).engine
    assert engine.address.name.startswith("@")
    assert engine.status().doubt == ""
    monkeypatch.setattr(os, "geteuid", lambda: 12345)
    monkeypatch.setattr(channel, "_idle", {})
    with pytest.raises(PrefixStoreError):
        engine.status()
    assert sockets_on(store.folder) == []


def test_the_socket_works_under_a_long_path_and_outlasts_a_restore(tmp_path):
    store = Store(tmp_path / ("long" * 40) / "store")
    store.folder.create()
    backup = shutil.copytree(store.path, tmp_path / "backup")
    engine = Scripted(store).engine
    store.path.rename(tmp_path / "replaced")
    backup.rename(store.path)
    eventually(lambda: sockets_on(store.folder) == [engine.address])
    assert engine.status().doubt == ""


def test_a_killed_engines_socket_is_cleared_away(store, monkeypatch):
    store.folder.create()
    monkeypatch.chdir(store.folder.subfolder("run"))
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind("dead.socket")
    assert (sockets_on(store.folder), list(Path().iterdir())) == ([], [])


def test_a_failed_accept_is_logged_and_closes_nothing(store, monkeypatch):
    frontend, accept, failures = Scripted(store), socket.socket.accept, [1, 2]

    def failing(self):
        if failures and failures.pop():
            raise OSError(errno.EMFILE, "Too many open files")
        return accept(self)

    with connector_log() as log:
        monkeypatch.setattr(socket.socket, "accept", failing)
        assert frontend.engine.status().doubt == ""
    assert not failures
    assert sum("Too many open files" in line for line in log) == 1


def test_a_keeper_needs_one_connection_and_leaves_none_to_an_engine_that_has_gone(
    store, monkeypatch
):
    accept, accepted = socket.socket.accept, []
    monkeypatch.setattr(socket.socket, "accept", lambda self: accepted.append(1) or accept(self))
    frontend = Scripted(store)
    keeper = Keeper(Roster(store.folder, [frontend]), threading.Event())
    for _ in range(50):
        keeper.catch_up()
        (address,) = sockets_on(store.folder)
    assert len(accepted) == 1
    frontend.close()
    assert sockets_on(store.folder) == []
    assert address.name not in channel._idle


def test_a_ticket_is_good_once_and_only_for_its_tokens(store):
    frontend = Scripted(store)
    ticket = Ticket(ToMemory("(batch 1)"), pack_tokens([1, 2]))
    frontend.engine.ask(messages.FileTickets([ticket]))
    for tokens in ([1, 3], [1, 2], [1, 2]):
        frontend.prefill([Prefill(tokens, ticket.salt, "")])
    assert frontend.waves == [[[1, 2]]]


def test_withdrawn_tickets_do_not_pile_up_on_an_idle_engine(store):
    frontend = Scripted(store)
    engine = frontend.engine
    for to in (Trial(), ToMemory("(batch 1)")) * 2:
        tickets = [Ticket(to) for _ in range(3000)]
        engine.ask(messages.FileTickets(tickets))
        engine.withdraw([each.salt for each in tickets])
    assert not frontend.parts.tickets._jobs


def test_a_proofs_state_serves_no_client_and_no_other_proof(store):
    frontend = Scripted(store)
    engine = frontend.engine
    engine.prefill([Ticket(ToProof("one", pack_tokens([5, 6])), pack_tokens([1, 2]))], [""])
    trials = [Ticket(Trial(True, proof=name), pack_tokens([5, 6, 7])) for name in ("one", "two")]
    assert [each.seen.saved for each in engine.prefill(trials, ["", ""])] == [2, 0]
    assert frontend.cached([5, 6]) == 0


def test_tickets_that_are_left_at_any_stage_expire_and_free_their_slots(store):
    rng, frontend = random.Random(0), Scripted(store, host=40_000)
    engine, parts, built = frontend.engine, frontend.parts, 0
    for number in range(600):
        tokens = [number, 1]
        to = rng.choice([Trial(), ToMemory("(batch 1)"), ToProof("p", pack_tokens(tokens))])
        ticket, stage = Ticket(to, pack_tokens(tokens)), rng.randrange(4)
        engine.ask(messages.FileTickets([ticket]))
        if stage >= 1:
            frontend.prefill([Prefill(tokens, ticket.salt, "")])
        if stage == 2:
            engine.withdraw([ticket.salt])
        if stage == 3:
            built += not engine.ask(messages.Collect(ticket.salt), dict)["error"]
        frontend.now += TICKET_SECONDS / 10
        assert len(parts.tickets._jobs) < 30
    assert built > 100
    engine.ask(messages.Release("(batch"))
    frontend.now += TICKET_SECONDS
    frontend.cached([1])
    assert (parts.residency.slabs["host"].used, parts.tickets._jobs) == (0, {})
    assert not parts.residency._pinned
