"""What clients really send, to one server that was started from a --config file."""

import json
import random

import anthropic
import httpx
import openai
import psutil
import pytest

from cases import CASES, QUESTION, SCHEMA, SHOP, THINKING_FIRST, TOOLS, chat, parts, request, turn
from commands import command
from engines import zeroed
from miniatures import miniature
from prefixstore.prompts.logs import logged_requests
from prefixstore.prompts.requests import as_sent, each_input
from prefixstore.store.records import Settings
from prefixstore.store.store import Store
from servers import SERVE, Server, cached, save_config

pytestmark = pytest.mark.engine
KEY, FEW = "example-key", 4
SAVED = "vllm:prefixstore_tokens_saved_total"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = Store(tmp_path_factory.mktemp("clients") / "store")
    with store.write() as txn:
        txn.put_settings(Settings(model=str(miniature("llama"))))
    return store


@pytest.fixture(scope="module")
def server(store):
    (store.path.parent / "thinking.jinja").write_text(THINKING_FIRST)
    more = (
        "chat-template: thinking.jinja\nenable-auto-tool-choice: true\ntool-call-parser: hermes\n"
    )
    config, port = save_config(
        store.path.parent, "qwen3.5-small", more + "trust-remote-code: false"
    )
    words = [*SERVE, "--store", store.path, "--config", config]
    with Server(words, store.path.parent / "log", api_key=KEY, port=port) as it:
        yield it


@pytest.fixture
def run(cli, store, server):
    """A command on the server's store, which starts each test empty."""
    if names := store.names():
        store.remove(names)
    return lambda *words: cli(*words, "--store", store.path)


@pytest.fixture
def saved(server):
    """Sends a body to its route, and gives the tokens that the store saved."""

    def send(body):
        route, sent = as_sent(body | {"model": "shop"}, generates=True)
        before = server.metric(SAVED, "engine").total()
        server.post(route, **sent)
        return server.metric(SAVED, "engine").total() - before

    return send


def register(run, file, *words):
    (result,) = run("register", CASES / "prompts" / file, "--json", *words).json()
    return result


def text_end(server, text=SHOP):
    start = f"Effort: high.\n<|im_start|>system\n{text}"
    return server.post("/tokenize", prompt=start)["count"]


def test_the_files_model_port_and_key_are_used_and_the_key_is_on_no_command_line(server):
    (card,) = server.http.get("/v1/models").json()["data"]
    assert (card["id"], card["root"]) == ("shop", str(miniature("qwen3.5-small")))
    for route in ("/v1/models", "/v1/prefixstore/render"):
        assert httpx.get(server.url + route, trust_env=False).status_code == 401
    family = psutil.Process(server.process.pid).children(recursive=True)
    assert not any(KEY in word for each in family for word in each.cmdline())


def test_the_official_clients_hit_on_every_route(run, server):
    whole, end = register(run, "shop.txt")["tokens"], text_end(server)
    gpt = openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY).with_options(max_retries=0)
    claude = anthropic.Anthropic(base_url=server.url, api_key=None, auth_token=KEY, max_retries=0)

    def gained(call, **body):
        before = server.metric(SAVED, "engine").total()
        call(model="shop", **body)
        return server.metric(SAVED, "engine").total() - before

    user, dated = [turn("user", QUESTION)], f"{SHOP}\nToday is Monday."
    blocks = parts(SHOP, "\nAccount: 7")
    blocks[0]["cache_control"] = {"type": "ephemeral"}
    complete, respond, say = (
        gpt.chat.completions.create,
        gpt.responses.create,
        claude.messages.create,
    )
    assert gained(complete, **chat(SHOP), max_tokens=1) == whole
    assert gained(respond, instructions=SHOP, input=QUESTION, max_output_tokens=2) == whole
    assert gained(say, system=SHOP, messages=user, max_tokens=1) == whole
    for tokens in (
        gained(complete, **chat(dated), max_tokens=1),
        gained(respond, instructions=dated, input=QUESTION, max_output_tokens=2),
        gained(say, system=blocks, messages=user, max_tokens=1),
    ):
        assert end - FEW <= tokens <= end
    assert gained(complete, **chat(dated), max_tokens=1, reasoning_effort="none") > end - 10 - FEW


@pytest.mark.parametrize("file", ["shop.txt", "spaced.txt", "named.txt"])
def test_a_request_that_goes_on_hits_exactly_at_a_stop(run, server, store, file):
    stops = [stop["tokens"] for stop in register(run, file)["stops"]]
    for name in ("filled-in", "greeting-first")[: 1 + (file == "shop.txt")]:
        tokens = cached(server.post("/v1/chat/completions", **request(name)))
        assert tokens in stops[1:]
        assert tokens >= text_end(server) - FEW
    assert f"stops at token {tokens}" in run("show", file.removesuffix(".txt")).out
    assert f"{len(stops)} states" in run("list").out


@pytest.mark.parametrize("file", ["anthropic.json", "breakpoint.json"])
def test_a_saved_request_of_any_route_is_registered_with_its_system_text(run, server, saved, file):
    assert register(run, file)["tokens"] == saved(request("plain")) > text_end(server)


def test_a_build_costs_one_request_for_each_state_and_none_is_counted(run, server):
    def counts():
        names = ("request_success", "prefixstore_misses", "prefixstore_hits")
        return [server.metric(f"vllm:{name}_total", "engine").total() for name in names]

    before = counts()
    states = len(register(run, "tools.json")["stops"])
    requests, *ours = counts()
    # One more finds the engine, and another may bring vLLM's gauges up to date.
    assert (requests - before[0] - states in (1, 2), ours) == (True, before[1:])
    assert run("verify", "--answers").code == 0
    assert counts()[1:] == before[1:]


def explain(run, body):
    return run("explain", json.dumps(body), "--json").json()


def test_explain_gives_the_servers_verdict_on_each_case(run, saved):
    register(run, "shop.txt")
    for name in ("anthropic", "responses", "breakpoint", "truncated"):
        found = explain(run, request(name))
        assert (found["hit"], found["tokens_saved"]) == (name != "truncated", saved(request(name)))
    assert "truncate_prompt_tokens" in found["fix"]
    assert run("explain", CASES / "requests" / "rerank.json").refused("cannot score")


def varied(rng):
    text = rng.choice(
        [SHOP, SHOP + "\n", SHOP + " More.", "Hi. " + SHOP, SHOP.replace("a", "A", 9)]
    )
    more = rng.choice([[], [], [turn("assistant", "Hello")]])
    turns, tools = (
        [*more, turn("user", rng.choice([QUESTION, "", QUESTION * 9]))],
        rng.random() < 0.2,
    )
    cut = rng.choice([{}, {}, {}, {"truncate_prompt_tokens": 150}])
    cut |= {"truncation_side": "right"} if cut and rng.random() < 0.5 else {}
    echo = rng.choice([{}, {}, {}, {"echo": True}, {"prompt_logprobs": 1}])
    system = rng.choice([text, parts(text), parts(text, "Second part.")])
    body = rng.choice(
        [
            {"messages": [turn("system", system), *turns]}
            | cut
            | echo
            | ({"tools": TOOLS} if tools else {}),
            {"system": system, "messages": turns, "max_tokens": 1}
            | ({"tools": [{"name": "find_job", "input_schema": SCHEMA}]} if tools else {}),
            {"instructions": text, "input": turns, "max_output_tokens": 2},
            {"prompt": [f"{text}\nQ: {n}" for n in range(rng.randint(1, 3))]} | cut | echo,
        ]
    )
    options = [{"cache_salt": "tenant"}, {"chat_template_kwargs": {"enable_thinking": False}}]
    return body | rng.choice([{}, {}, *options[: 2 - ("prompt" in body)]])


def test_explain_agrees_with_the_server_on_varied_requests(run, saved):
    register(run, "shop.txt")
    register(run, "shop.txt", "--raw", "--name", "raw", "--common")
    rng, verdicts = random.Random(0), set()
    for _ in range(80):
        body = varied(rng)
        body |= {} if "instructions" in body else {"max_tokens": 1}
        found = explain(run, body)
        assert found["tokens_saved"] == saved(body), body
        verdicts.add(found["reason"])
    assert verdicts >= {None, "no_match", "salted", "prompt_logprobs"}


def test_explain_names_the_likest_prompt_and_advice_that_fits(run, tmp_path):
    rules = {n: "".join(f"\nRule {i} of the {n} desk is {n * i}." for i in range(5)) for n in "ab"}
    for name, text in rules.items():
        (tmp_path / f"{name}.txt").write_text(SHOP + text)
    (tmp_path / "early.txt").write_text("Greet {customer} warmly." + rules["a"].upper())
    assert "{customer} comes after only" in run("register", tmp_path).err
    for name, text in rules.items():
        assert explain(run, chat(SHOP.replace("price", "cost") + text))["prompt"] == name
    text = SHOP + rules["a"]
    for body, advice in (
        (chat(text, tools=TOOLS), "other tools"),
        (chat("Monday. " + text), "Other text comes before"),
        (chat("Greet Ada warmly." + rules["a"].upper()), "placeholder {customer}"),
    ):
        assert advice in explain(run, body)["fix"]


@pytest.mark.parametrize("log", sorted(file.name for file in (CASES / "logs").iterdir()))
def test_after_suggest_and_apply_the_logged_requests_hit(run, server, saved, tmp_path, log):
    words = ["--model", miniature("qwen3.5-small"), "--output", tmp_path, "--json"]
    report = run("suggest", CASES / "logs" / log, *words).json()
    assert (len(report["prompts"]), report["skipped"]) == (1, 0)
    assert run("apply", report["manifest"], "--url", server.url).code == 0
    for body in logged_requests(str(CASES / "logs" / log)):
        length = "max_output_tokens" if "instructions" in body else "max_tokens"
        assert saved(body | {length: 1}) > 110 * len(each_input(body))


def test_verify_on_a_users_requests_tells_rounding_from_a_wrong_state(run, store, tmp_path):
    register(run, "shop.txt")
    choice = {"structured_outputs": {"choice": [*"abcdefgh"]}, "temperature": 0.7, "stream": True}
    bodies = [chat(SHOP, f"Job {n}?", max_tokens=3, **choice if n % 2 else {}) for n in range(10)]
    bodies += [request("anthropic"), request("responses"), chat("Other", max_tokens=1)]
    (file := tmp_path / "requests.jsonl").write_text("\n".join(map(json.dumps, bodies)))
    found = run("verify", "--answers", "--requests", file, "--json").json()["requests"]
    assert (found["inputs"], found["hits"], found["paused"]) == (13, 12, 12)
    assert (found["misses"], found["changed"]) == ({"no_match": 1}, found["changed_cold"])
    with zeroed(store, "shop", "recurrent"):
        result = run("verify", "--answers", "--requests", file)
    assert result.code == 1
    assert "change more answers than rounding" in result.out


def test_register_and_explain_read_a_config_file_from_any_folder(tmp_path):
    (tmp_path / "last-turn.jinja").write_bytes((CASES / "config" / "last-turn.jinja").read_bytes())
    save_config(tmp_path, "llama", "chat-template: last-turn.jinja")
    words = ["register", CASES / "prompts" / "shop.txt", "--store", "store"]
    built = command(*words, "--", "--config", "server.yaml", cwd=tmp_path)
    assert built.code == 0, built.err
    assert "only a conversation's first turn can hit" in built.err
    assert KEY.encode() not in (tmp_path / "store" / "data.mdb").read_bytes()
    later = CASES / "requests" / "second-turn.json"
    found = command("explain", later, "--json", "--store", tmp_path / "store", cwd="/").json()
    assert (found["hit"], found["prompt"]) == (False, "shop")
    assert "longer conversation" in found["fix"]
