"""A server on an empty store learns its traffic's prompts."""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from cases import SHOP, TOOLS, chat, turn
from engines import FAULT, Engine, tokens
from miniatures import miniature
from prefixstore.prompts.requests import as_sent
from prefixstore.prompts.starts import shared_start
from servers import SERVE, VLLM_ARGS, VLLM_SERVE, Server, cached

pytestmark = pytest.mark.engine
MODEL = "qwen3.5-small"
QUERIES = ["How do I pay?", "How do I book?", "Is it ready?", "Thanks!", "Where are you?", "Bye"]
VARIED = [f"{word} it" for word in sorted({*SHOP.lower().split()}) if word.isalpha()][:40]
SHOTS = [turn("user", "[[ ## question ## ]]\nHello"), turn("assistant", "[[ ## label ## ]]\nother")]
APPLICATIONS = {
    "a system text": lambda q: chat(SHOP, q),
    "an agent": lambda q: chat("Use the tools. " * 9, q, tools=TOOLS, tool_choice="none"),
    "few shots": lambda q: {"messages": [*SHOTS * 3, turn("user", f"[[ ## question ## ]]\n{q}")]},
    "a template": lambda q: {"prompt": f"Translate. {SHOP[::-1][:150]}\nText:\n{q}\nFrench:"},
}


def send(server, body):
    route, sent = as_sent(body | {"return_token_ids": True}, generates=True)
    answer = server.post(route, **sent)
    return cached(answer), answer.get("prompt_token_ids") or answer["choices"][0][
        "prompt_token_ids"
    ]


def test_four_applications_converge_and_a_kept_one_outlasts_a_restart(
    store, tmp_path, cli, monkeypatch
):
    def run(*words):
        return cli(*words, "--store", store.path)

    request, secret = tokens(130, "learn"), tokens(48, "secret")
    with Engine(MODEL) as stock:
        right, other = stock.cold(request, 96), stock.cold(tokens(96, 0) + request[96:], 96)
    words = [*SERVE, miniature(MODEL), "--store", store.path, *VLLM_ARGS]
    env = {"PREFIXSTORE_ADMIN_KEY": "k"}
    with Server([*words, "--learn", "--learn-budget", "64MiB"], tmp_path / "log", env) as server:
        boundaries, hits = {}, {}
        for name, make in APPLICATIONS.items():
            seen = [send(server, make(query)) for query in QUERIES + VARIED]
            boundaries[name] = len(shared_start([each for _, each in seen]))
            hits[name] = seen[-1][0]
            assert seen[3][0] == hits[name] > max(50, boundaries[name] - 16)
        for name in ("a system text", "an agent"):  # which end where a user's turn begins
            assert hits[name] == boundaries[name]
        assert hits["a template"] % 16 == 0 < boundaries["a template"] % 16
        listed = run("learned", "--json").json()
        assert sorted(each["tokens"] for each in listed) == sorted(hits.values())
        assert (
            run("explain", json.dumps(chat(SHOP)), "--json").json()["tokens_saved"]
            == boundaries["a system text"]
        )

        def builds():
            return server.metric("vllm:prefixstore_learn_builds_total", "outcome")

        before = builds()
        assert [server.ask([*request[:96], n]).cached for n in range(2)] == [0, 0]
        with ThreadPoolExecutor(64) as pool:
            burst = list(pool.map(lambda n: server.ask([*request[:96], n, 9]), range(64)))
        assert {each.cached for each in burst} == {96}
        assert builds() - before == {"built": 1}
        hit = server.ask(request)
        assert hit.cached == 96
        assert hit.same(right)
        assert hit.distance(other) > FAULT

        asked = [server.ask([*secret, n], cache_salt=s).cached for n, s in enumerate("aaab")]
        assert asked == [0, 0, 48, 0]
        (salted,) = (each["id"] for each in run("learned", "--json").json() if each["salted"])
        assert run("keep", salted).refused("--common")
        assert run("show", salted, "--json").json()["source"] == {"prompt_token_ids": secret}
        assert run("remove", salted, "nothing").refused("no prompt called 'nothing'")
        assert server.ask([*secret, 7], cache_salt="a").cached == 48
        assert run("remove", salted).code == 0
        assert server.ask([*secret, 8], cache_salt="a").cached == 0
        assert run("keep", "nothing").refused("prefixstore learned")
        files = (p for p in store.path.rglob("*") if p.is_file())
        assert sum(p.stat().st_size for p in files if p.name != "reserve") < 100_000
        assert "bicycle" not in server.log + server.http.get("/metrics").text

        (shop,) = (each["id"] for each in listed if "bicycle" in each["start"])
        assert run("keep", shop, "--name", "shop", "--json").json()[0]["built"]
        assert SHOP[:60] in run("show", "shop").out
        (template,) = (each["id"] for each in listed if "Translate" in each["start"])
        assert run("keep", template, "--json").json()[0]["tokens"] == boundaries["a template"]
        monkeypatch.setenv("PREFIXSTORE_ADMIN_KEY", "k")
        remote = ["--url", server.url, "--store", tmp_path / "none", "--json"]
        (agent,) = (each for each in cli("learned", *remote).json() if "Tools" in each["start"])
        assert cli("keep", agent["id"], *remote).json()[0]["tokens"] == agent["tokens"]
        assert "Use the tools." in cli("show", f"learned-{agent['id']}", *remote).json()["text"]
    assert run("learned").refused("--learn")

    with Server(words, tmp_path / "log") as server:
        for name, make in APPLICATIONS.items():
            kept = name != "few shots"
            assert send(server, make("First!"))[0] == boundaries[name] * kept


def test_status_agrees_with_vllms_own_counters_and_keep_all_keeps_the_unsalted(
    store, tmp_path, cli
):
    def run(*words):
        return cli(*words, "--store", store.path)

    def ask(prompt, **options):
        told.append(server.ask(prompt, **options).cached)

    def converse(number):
        history = tokens(200, number)
        for count in range(4):
            ask(history, max_tokens=1)
            history += tokens(150, (number, count))

    words = [*SERVE, miniature(MODEL), "--store", store.path, *VLLM_ARGS, "--learn"]
    with Server(words, tmp_path / "log") as server, ThreadPoolExecutor(4) as pool:
        assert "No client" in run("status").out
        assert 'prompt="(learned)"} 0.0' in server.http.get("/metrics").text
        document = tokens(1400, "document")
        told = list(pool.map(lambda query: cached(server.chat(SHOP, query)), QUERIES * 2))
        list(pool.map(lambda n: ask(document + tokens(20, n)), range(5)))
        list(pool.map(lambda n: ask([*tokens(90, "a"), n], cache_salt="a"), range(5)))
        list(pool.map(converse, range(3)))

        found = run("status", "--json").json()
        vllm = server.metric("vllm:prompt_tokens_by_source_total", "source")
        checks = server.metric("vllm:prefixstore_check_tokens_total", "engine").total()
        assert found["computed"] + checks == vllm["local_compute"]
        assert 0 < found["saved_by_prefixstore"] + found["built"] == vllm["external_kv_transfer"]
        assert 0 < found["saved_by_vllm"] == vllm["local_cache_hit"]
        saved = found["saved_by_vllm"] + found["saved_by_prefixstore"]
        assert saved + found["built"] == sum(told)
        assert found["prompt_tokens"] == saved + found["computed"]
        assert found["advice"][0]["flags"][0] == "--prefix-match-unit"
        assert found == cli("status", "--url", server.url, "--store", tmp_path, "--json").json()
        assert "--prefix-match-unit 64" in run("status").out

        explained = run("explain", json.dumps({"prompt": [*document, 1]}), "--json").json()
        assert explained["tokens_saved"] + explained["stock_tokens"] == 1392
        assert 0 < explained["tokens_saved"] < 640
        listed = run("learned", "--json").json()
        assert all(0 < each["cost"] <= each["tokens"] for each in listed)
        kept = run("keep", "--all", "--json")
        assert len(kept.json()) == 1  # only a chat has turns to go by
        assert "1 salted one" in kept.err
    assert run("status").refused("No server")


@pytest.mark.latest
def test_the_connector_alone_learns_and_tells_a_probe_only_steps_of_16(store, tmp_path, cli):
    config = cli("config", "--learn", "--store", store.path)
    assert not config.err
    words = [*VLLM_SERVE, miniature(MODEL), *VLLM_ARGS, "--enable-prompt-tokens-details"]
    with Server([*words, "--kv-transfer-config", config.out], tmp_path / "log") as server:
        for shared in (98, 99, 100, 101):
            secret = tokens(130, shared)
            server.ask(secret, max_tokens=1)
            told = [server.ask([*secret[:shared], 7, n], max_tokens=1).cached for n in range(3)]
            assert told == [0, 96, 96]
        assert [cached(server.chat(SHOP, query)) > 50 for query in QUERIES][2:] == [True] * 4
        listed = cli("learned", "--json", "--store", store.path).json()
        (shop,) = (each for each in listed if "bicycle" in each["start"])
        assert "prefixstore attach" in cli("keep", shop["id"], "--store", store.path).err


@pytest.mark.latest
def test_run_batch_learns_and_says_what_it_saved(store, tmp_path, cli):
    model, (given, answers) = str(miniature(MODEL)), (tmp_path / "in", tmp_path / "out")
    bodies = (chat(SHOP, query) | {"model": model, "max_tokens": 1} for query in QUERIES * 2)
    route = {"method": "POST", "url": "/v1/chat/completions"}
    lines = (route | {"custom_id": str(n), "body": body} for n, body in enumerate(bodies))
    given.write_text("\n".join(map(json.dumps, lines)))
    words = [*VLLM_SERVE[:-1], "run-batch", "-i", given, "-o", answers, "--model", model]
    config = cli("config", "--learn", "--store", store.path).out
    words += [*VLLM_ARGS, "--enable-prompt-tokens-details", "--kv-transfer-config", config]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    saved = [cached(json.loads(line)["response"]["body"]) for line in answers.open()]
    assert sum(map(bool, saved)) == 10
    (line,) = re.findall(r"prefixstore: saved .*", done.stdout + done.stderr)
    assert re.match(rf"prefixstore: saved {sum(saved):,} of .*, in 10 of 12 requests", line)
