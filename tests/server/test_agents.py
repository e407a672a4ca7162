"""Requests as coding agents and gateways send them. Each piece of advice is followed to a hit."""

import itertools
import json

import pytest

from cases import CASES, SHOP, chat, parts, turn
from engines import tokens
from miniatures import miniature
from prefixstore.prompts.requests import as_sent
from prefixstore.store.store import Store
from servers import SERVE, VLLM_ARGS, Server

pytestmark = pytest.mark.engine
AGENTS, SHOP_FILE = CASES / "agents", CASES / "prompts" / "shop.txt"
END_OF_SYSTEM = "{{- '<|im_end|>\\n' -}}\n{%- for message"
# As Granite 4.0's template does, it writes documents after the system text.
DOCUMENTS = (
    "{%- if documents -%}{{ '\\n\\nUse these notes, and say so if they do not help:\\n' }}"
    "{{ documents | tojson }}{%- else -%}{{ '\\n\\n' + 'There are no notes today. ' * 4 }}"
    "{%- endif -%}"
)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return Store(tmp_path_factory.mktemp("agents") / "store")


@pytest.fixture(scope="module")
def server(store):
    text = (AGENTS / "effort-first.jinja").read_text()
    assert END_OF_SYSTEM in text
    template = store.path.parent / "template.jinja"
    template.write_text(text.replace(END_OF_SYSTEM, DOCUMENTS + END_OF_SYSTEM))
    words = [*SERVE, miniature("qwen3.5-small"), "--store", store.path, *VLLM_ARGS, "--learn"]
    words += ["--served-model-name", "shop", "--chat-template", template]
    words += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    with Server(words, store.path.parent / "log") as started:
        yield started


@pytest.fixture
def run(cli, store, server):
    """A command on the server, which starts each test with nothing registered or learned."""

    def command(*words):
        return cli(*words, "--store", store.path)

    if names := [*store.names(), *(each["id"] for each in command("learned", "--json").json())]:
        assert command("remove", *names).code == 0
    return command


@pytest.fixture
def register(run, tmp_path):
    def do(source, *words):
        if isinstance(source, dict):
            (file := tmp_path / "advised.json").write_text(json.dumps(source))
            source = file
        (result,) = run("register", source, "--json", *words).json()
        return result

    return do


@pytest.fixture
def explain(run):
    return lambda body: run("explain", json.dumps(body), "--json").json()


@pytest.fixture
def saved(server):
    """Sends a body to its route, and gives the tokens that registered prompts saved."""

    def registered():
        by_prompt = server.metric("vllm:prefixstore_tokens_saved_total", "prompt")
        return by_prompt.total() - by_prompt["(learned)"]

    def send(body):
        route, sent = as_sent(body | {"model": "shop", "max_tokens": 1}, generates=True)
        before = registered()
        server.post(route, **sent)
        return registered() - before

    return send


def case(name):
    return json.loads((AGENTS / f"{name}.json").read_text())


def with_marker(body):
    return body | {"messages": [*body["messages"][:-1], turn("user", "{{input}}")]}


def test_with_nothing_registered_explain_and_suggest_know_the_server(run, explain, tmp_path):
    found = explain(chat(SHOP))
    assert (found["reason"], "once two requests have had it" in found["fix"]) == ("no_match", True)
    assert "Start it with" not in found["fix"]
    (log := tmp_path / "log").write_text(
        "\n".join(json.dumps(chat(SHOP * 6, f"{number}?")) for number in range(5))
    )
    (best,) = run("suggest", log, "--output", tmp_path / "out", "--json").json()["prompts"]
    assert best["stock_tokens"] == 640


def test_a_field_that_the_server_ignores_is_no_obstacle(register, explain, saved):
    request, whole = case("context-management"), register(SHOP_FILE)["tokens"]
    assert explain(request)["tokens_saved"] == saved(request) == whole
    assert register(with_marker(request))["tokens"] == whole


def test_an_agents_request_gets_few_states_and_each_is_the_start_of_a_real_request(
    register, saved, server, store
):
    result = register(AGENTS / "late-system-turn.json")
    assert (len(result["stops"]) <= 6, result["warnings"]) == (True, [])
    second = case("late-system-turn-second")
    assert saved(second) == result["tokens"]
    unthinking = second | {"chat_template_kwargs": {"enable_thinking": False}}
    assert saved(unthinking) > 150
    for stop in result["stops"]:
        assert not stop["ending"].rstrip().endswith(("user\na", "assistant", "<think>"))
    lengths = sorted(stop["tokens"] for stop in result["stops"] if "thinking" not in stop["kind"])
    assert all(longer - shorter >= 8 for shorter, longer in itertools.pairwise(lengths))


def test_the_efforts_that_miss_are_named_and_the_advice_mends_one(register, explain, saved):
    (warning,) = register(SHOP_FILE)["warnings"]
    assert "low" in warning and "xhigh" not in warning
    request = case("effort-low")
    assert (saved(request), "reasoning_effort" in explain(request)["fix"]) == (0, True)
    assert register(with_marker(request))["tokens"] == saved(request)


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("tools-one-more", ["tool was added", "a server that learns"]),
        ("tools-sorted-keys", ["key order"]),
    ],
)
def test_other_tools_are_told_apart(register, explain, saved, name, said):
    whole, request = register(AGENTS / "tools-registered.json")["tokens"], case(name)
    fix = explain(request)["fix"]
    assert all(each in fix for each in said), fix
    assert saved(request) == 0
    assert saved(request | {"tools": case("tools-registered")["tools"]}) == whole
    assert register(with_marker(request))["tokens"] == saved(request)


def test_learning_serves_the_tools_that_requests_share(run, server):
    request = case("tools-one-more") | {"model": "shop", "max_tokens": 1}
    for number in range(3):
        request["tools"][-1]["function"]["name"] = f"{'abc'[number]}_tool"
        answer = server.post("/v1/chat/completions", **request)
    assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] > 200


def test_text_that_is_sent_in_another_role_is_named_as_that(register, explain, saved):
    file, request = AGENTS / "user-turn-template.txt", case("user-turn-request")
    register(file)
    fix = explain(request)["fix"]
    assert "sent as a user turn" in fix and "CONTEXT" not in fix
    register({"messages": [turn("user", file.read_text() + "{{input}}")]})
    assert saved(request) > 70

    register(SHOP_FILE)
    completion = {"prompt": f"{SHOP}\nHello"}
    assert "--raw" in explain(completion)["fix"]
    register(SHOP_FILE, "--raw")
    assert saved(completion) > 100


def test_documents_after_the_text_hit_with_no_advice(register, explain, saved, run):
    request = case("documents-request")
    register(SHOP_FILE)
    found = explain(request)
    assert (found["hit"], found["fix"], found["tokens_saved"]) == (True, None, saved(request))
    run("remove", "shop")
    assert register(AGENTS / "documents-advice.json")["tokens"] == saved(request)


@pytest.mark.parametrize(
    ("registered", "sent", "said", "mended"),
    [
        (SHOP, "Hello. " + SHOP, "Other text comes before", (SHOP, SHOP + " Hello.")),
        (
            "For {name}. " + SHOP,
            "For Ada. " + SHOP,
            "Move it to the end",
            (SHOP + " For {name}.", SHOP + " For Ada."),
        ),
        (SHOP, SHOP.replace("one label", "one  label"), "exactly", (SHOP, SHOP)),
    ],
    ids=["text first", "placeholder", "other text"],
)
def test_advice_about_the_text_leads_to_a_hit(
    register, explain, saved, registered, sent, said, mended
):
    register({"messages": [turn("system", registered)]})
    assert said in explain(chat(sent))["fix"]
    register({"messages": [turn("system", mended[0])]})
    assert saved(chat(mended[1])) > 100


def test_advice_about_a_salt_leads_to_a_hit(register, explain, saved):
    register(SHOP_FILE)
    request = chat(parts(SHOP), cache_salt="tenant")
    assert "--common" in explain(request)["fix"]
    assert register(SHOP_FILE, "--common")["tokens"] == saved(request)


def test_a_kept_prompt_is_not_said_to_have_an_unrelated_requests_text(register, explain):
    register({"prompt_token_ids": tokens(50, "kept")})
    request = chat("Write a poem.")
    request["messages"] += [turn("assistant", "Roses."), turn("user", "Another.")]
    assert "The text is the same" not in explain(request)["fix"]


def test_an_agents_request_with_no_cache_mark_gets_few_states_too(register, saved):
    def request(question):
        rules = [turn("developer", f"Rule {n}: {SHOP[:80]} ${{DIR}} {{name}}\n") for n in range(2)]
        notes = turn("user", f"# Notes\n{SHOP[:200]}\n")
        return {"instructions": SHOP + "\n", "input": [*rules, notes, turn("user", question)]}

    result = register(request("{{input}}"))
    assert len(result["stops"]) <= 6
    assert saved(request("Fix the tests.")) == result["tokens"]


def test_text_that_the_server_strips_is_not_blamed(register, explain):
    register(SHOP_FILE)
    system = parts("x-anthropic-billing-header: cch=1;", SHOP.replace("nothing", " nothing"))
    assert "exactly" in explain({"system": system, "messages": [turn("user", "Hi")]})["fix"]


def test_an_option_that_only_the_prompts_route_has_is_named(register, explain, saved):
    register(with_marker(case("effort-low")))
    turns = [turn("user", "Hi"), turn("assistant", "Hello."), turn("user", "Monday?")]
    request = {"system": SHOP, "messages": turns}
    assert "another reasoning_effort" in explain(request)["fix"]
    assert register(request | {"messages": [turn("user", "{{input}}")]})["tokens"] == saved(request)


def test_a_cache_mark_that_moves_to_an_added_tool_is_no_other_tool(register, explain):
    def request(*names):
        tools = [{"name": name, "input_schema": {"type": "object"}} for name in names]
        tools[-1]["cache_control"] = {"type": "ephemeral"}
        return {"system": SHOP, "tools": tools, "messages": [turn("user", "{{input}}")]}

    register(request("read", "write"))
    assert "A tool was added (search)" in explain(request("read", "write", "search"))["fix"]
