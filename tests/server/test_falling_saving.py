"""What `status`, the log, the alerts, `explain` and `keep` say when traffic changes."""

import json
import subprocess
from pathlib import Path

import pytest

from alerts import assert_alerts, counted
from cases import SHOP, chat
from engines import tokens
from miniatures import miniature
from prefixstore.protocol import presence
from prefixstore.store.store import Store
from servers import SERVE, VLLM_ARGS, Server, cached

pytestmark = pytest.mark.engine
INTENT = (Path(__file__).parents[2] / "examples" / "intent.txt").read_text()
QUERIES = [f"{word} it?" for word in sorted({*SHOP.lower().split()}) if word.isalpha()]
FALLEN, LEFT_EARLY = "PrefixStoreSavingHasFallen", "PrefixStoreRequestsLeaveAPromptEarly"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return Store(tmp_path_factory.mktemp("falling") / "store")


@pytest.fixture(scope="module")
def server(store):
    words = [*SERVE, miniature("qwen3.5-small"), "--store", store.path, *VLLM_ARGS, "--learn"]
    starting = Server(words, store.path.parent / "log", {"PREFIXSTORE_ADMIN_KEY": "admin"})
    starting.wait_for(lambda: presence.servers(store.folder))
    status = subprocess.run([*SERVE[:-1], "status", "--store", store.path], capture_output=True)
    with starting as started:
        started.early_status = status.stderr.decode()
        yield started


@pytest.fixture
def run(cli, store, server, monkeypatch, tmp_path):
    """A command on the server, which starts each test with nothing registered or learned."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PREFIXSTORE_STORE", str(store.path))
    if names := [*store.names(), *(each["id"] for each in cli("learned", "--json").json())]:
        assert cli("remove", *names).code == 0
    return cli


def send(server, system, count=20, **options):
    """`system` gives each request's system text from its number."""
    return [cached(server.chat(system(n), QUERIES[n], **options)) for n in range(count)]


def test_status_says_that_a_server_is_starting(server):
    assert "is still starting" in server.early_status


def test_a_prefix_just_past_a_block_is_no_miss(run, server, store, tmp_path):
    block = int(server.metric("vllm:prefixstore_setting", "name")["block"])
    prefix, numbers = tokens(block + 5, "past a block"), iter(range(1000))

    def traffic():
        told = [server.ask(prefix + tokens(20, next(numbers)), max_tokens=1) for _ in range(60)]
        assert told[-1].cached == block

    Path("other.txt").write_text(SHOP)
    assert run("register", "other.txt").code == 0
    traffic()
    steady = counted(store, traffic)
    assert (steady["vllm_hits", ""], steady["misses", "no_match"]) == (60, 0)
    status = run("status").out
    assert "vLLM already caches the start of 119" in status
    assert ("missed" in status, "none of the last" in server.log) == (False, False)

    request = json.dumps({"prompt": [*prefix, 7, 8]})
    assert run("explain", request).out.startswith(f"vLLM already caches this: {block} ")
    assert run("explain", json.dumps({"prompt": tokens(block + 7, "new")})).out.startswith("Miss")
    assert_alerts(tmp_path, steady, steady, firing=[])


def test_a_ticket_id_early_in_a_registered_prompt(run, server, store, tmp_path):
    opening, rest = INTENT[:200], INTENT[200:]
    Path("intent.txt").write_text(INTENT)
    Path("sister.txt").write_text(opening + SHOP * 3)
    built = {each["name"]: each for each in run("register", ".", "--json").json()}
    before = counted(store, lambda: send(server, lambda _: INTENT))
    assert before["tokens_saved", "intent"] == 20 * built["intent"]["tokens"]
    assert "early" not in run("status").out + server.log

    def with_ticket(number):
        return f"{opening}Ticket {number * 7919}.{rest}"

    after = counted(store, lambda: send(server, with_ticket))
    assert (after["hits", "(learned)"] > 15, after["left_early", "intent"]) == (True, 20)
    assert run("status", "--json").json()["left_early"] == [{"prompt": "intent", "requests": 20}]
    status = run("status").out
    assert "20 recent requests left the prompt 'intent' early" in status
    assert ("`prefixstore explain`" in status, "Nothing to change" in status) == (True, False)
    assert server.log.count("requests leave the prompt 'intent' early") == 1
    assert "Ticket" not in server.log
    assert "Ticket·7839" in run("explain", json.dumps(chat(with_ticket(99)))).out
    assert_alerts(tmp_path, before, after, firing=[FALLEN, LEFT_EARLY])


def test_explain_shows_one_space_in_a_learned_prompt_only_within_its_salt(
    run, server, monkeypatch, tmp_path
):
    Path("unrelated.txt").write_text(SHOP)
    assert run("register", "unrelated.txt").code == 0
    assert send(server, lambda _: INTENT, 3, cache_salt="ours")[-1] > 400
    spaced = chat(INTENT.replace("cancelling an order", "cancelling  an order"))

    shown = run("explain", json.dumps(spaced | {"cache_salt": "ours"})).out
    assert ("learned     ·an·order" in shown, "request     ··an·order" in shown) == (True, True)
    assert ("unrelated" in shown, "--learn" in shown) == (False, False)
    for other in ({}, {"cache_salt": "theirs"}):
        assert (
            "an·order"
            not in run("explain", json.dumps(spaced | other)).out.partition("request  ")[0]
        )
    remote = ["explain", json.dumps(spaced | {"cache_salt": "ours"}), "--url", server.url]
    assert run(*remote, "--store", tmp_path / "none").refused("admin key")
    monkeypatch.setenv("PREFIXSTORE_ADMIN_KEY", "admin")
    assert run(*remote, "--store", tmp_path / "none").out == shown


def test_keep_all_after_a_prompt_was_edited(run, server):
    edited = INTENT.replace("cancelling an order", "calling off an order")
    old, other = (send(server, lambda _, text=text: text, 8)[-1] for text in (INTENT, SHOP))
    *_, fragment, new = dict.fromkeys(send(server, lambda _: edited, 25))
    ids = {each["tokens"]: each["id"] for each in run("learned", "--json").json()}
    assert len({old, other, fragment, new}) == len(ids) == 4

    kept = run("keep", "--all", "--json")
    assert {each["tokens"]: each["learned_from"] for each in kept.json()} == {
        other: [ids[other]],
        new: [ids[new]],
    }
    assert f"{ids[old]}  it has stopped hitting, and {ids[new]} has taken its place" in kept.err
    assert f"{ids[fragment]}  it hit only once" in kept.err
    assert f"from {ids[old]}" in run("keep", ids[old]).out
