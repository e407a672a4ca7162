"""Finding prefixes in a log, with vLLM's own rendering and no weights."""

import json
import random
import re

import pytest

from cases import CASES, SHOP, TOOLS_AFTER, chat, parts, turn
from miniatures import TEMPLATE, miniature
from prefixstore.common.progress import SILENT
from prefixstore.prompts.manifest import read_manifest
from prefixstore.server.launch.target import Target, renderer
from prefixstore.store.records import Settings
from prefixstore.store.store import Store

pytestmark = pytest.mark.engine
RULES = "".join(f"Rule {n}: answer kindly and briefly.\n" for n in range(12))
TOOLS = [{"type": "function", "function": {"name": "look_up", "description": RULES}}]


def query(rng):
    return rng.choice(["How do I ", "How can I ", "Why "]) + f"{rng.random()}?"


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    """Its template is the usual one, unless a request has `tools_later`."""
    template = f"{{% if tools_later %}}{TOOLS_AFTER}{{% else %}}{TEMPLATE}{{% endif %}}"
    settings = Settings(
        str(miniature("qwen3.5")), ("--max-model-len", "4096", "--chat-template", template)
    )
    with renderer(Store(tmp_path_factory.mktemp("none")), Target(), settings, SILENT) as client:
        yield client.shown_url


@pytest.fixture
def suggest(cli, tmp_path, url):
    def run(bodies, *words, junk=""):
        log, output = tmp_path / "log.jsonl", tmp_path / "out"
        log.write_text(junk + "\r\n".join(map(json.dumps, bodies)), encoding="utf-8-sig")
        result = cli("suggest", log, "--url", url, "--output", output, "--json", *words)
        report = result.json()
        prompts = read_manifest(report["manifest"]).prompts if report["manifest"] else []
        return report, [prompt.request() for prompt in prompts]

    return run


SHOTS = [turn("system", RULES), turn("user", "Hello"), turn("assistant", "greeting")]
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda q: {"messages": [SHOTS[0], turn("user", q)]}, {"messages": SHOTS[:1]}),
        (lambda q: {"body": {"messages": [*SHOTS, turn("user", q)]}}, {"messages": SHOTS}),
        (lambda q: {"messages": [SHOTS[0], turn("user", [IMAGE])]}, {"messages": SHOTS[:1]}),
        (
            lambda q: {"messages": [turn("user", q)], "tools": TOOLS},
            {"messages": [], "tools": TOOLS},
        ),
        (
            lambda q: {"messages": [turn("user", f"{RULES}Text: {q}")]},
            {"messages": [turn("user", RULES + "Text:{{input}}")]},
        ),
        (lambda q: {"prompt": RULES + q}, {"prompt": RULES}),
        (
            lambda q: {"prompt": [*range(100, 200), *map(ord, q)]},
            {"prompt_token_ids": [*range(100, 200)]},
        ),
    ],
    ids=["system", "few-shot batch", "media", "tools", "inside a turn", "completion", "token ids"],
)
def test_the_fixed_part_of_each_kind_of_request_is_found(suggest, make, expected):
    rng = random.Random(0)
    report, prompts = suggest([make(query(rng)) for _ in range(60)], junk="Log of May\n\n{broken\n")
    assert prompts == [expected]
    assert (report["requests"], report["skipped"], report["prompts"][0]["requests"]) == (60, 2, 60)


def test_ranking_is_by_tokens_saved_beyond_stock_for_each_byte(suggest):
    rng = random.Random(0)
    counts = {
        "Busy. " + RULES: 90,
        "Quiet. " + RULES: 30,
        "Rare. " + RULES: 2,
        "Long. " + RULES * 6: 60,
    }
    bodies = [
        {"messages": [turn("system", text), turn("user", query(rng))]}
        for text, number in counts.items()
        for _ in range(number)
    ]
    report, _ = suggest(rng.sample(bodies, len(bodies)))
    found = {each["start"].split(".")[0]: each for each in report["prompts"]}
    assert set(found) == {"Busy", "Quiet", "Long"}
    assert found["Long"]["stock_tokens"] > 500
    for each in found.values():
        assert each["tokens_saved"] == each["requests"] * (each["tokens"] - each["stock_tokens"])
    worth = [each["tokens_saved"] / each["bytes"] for each in report["prompts"]]
    assert worth == sorted(worth, reverse=True)


def test_one_prefix_gets_one_entry_however_it_is_sent(suggest):
    forms = [
        lambda q: chat(SHOP, q),
        lambda q: chat(SHOP + "\n", q, response_format={"type": "json_object"}),
        lambda q: chat(parts(SHOP, q), q, chat_template_kwargs={"enable_thinking": False}),
        lambda q: {"system": SHOP, "messages": [turn("user", q)]},
        lambda q: {"instructions": f"{SHOP} It is {q}", "input": q},
    ]
    rng = random.Random(0)
    report, prompts = suggest([form(query(rng)) for form in forms * 8])
    assert prompts == [{"messages": [turn("system", SHOP)]}]
    assert report["prompts"][0]["requests"] == 40


def test_tools_that_vary_hide_nothing_if_the_template_writes_them_later(suggest):
    later = {"chat_template_kwargs": {"tools_later": True}}
    tools = ([{"type": "function", "function": {"name": f"f{n}"}}] for n in range(9))
    report, (prompt,) = suggest([chat(SHOP, tools=each, **later) for each in tools])
    assert (prompt["messages"], "tools" in prompt) == ([turn("system", SHOP)], False)
    assert report["prompts"][0]["requests"] == 9


def test_a_large_log_is_sampled(suggest, monkeypatch):
    monkeypatch.setattr("prefixstore.client.suggest.sampling.MAX_INPUTS", 200)
    bodies = [chat(SHOP if n < 3000 else RULES, f"{n}?") for n in range(4000)]
    report, _ = suggest(bodies)
    assert [each["requests"] for each in report["prompts"]] == pytest.approx([3000, 1000], abs=400)


@pytest.mark.parametrize(
    "fields", [{"cache_salt": "t"}, {"prompt_logprobs": 0}, {"truncate_prompt_tokens": 50}]
)
def test_requests_that_could_not_hit_give_no_promise(suggest, fields):
    assert suggest([chat(SHOP, f"{n}", **fields) for n in range(9)])[1] == []


def test_unrelated_requests_give_no_files(suggest, tmp_path):
    rng = random.Random(0)
    assert suggest([{"prompt": query(rng)} for _ in range(50)])[1] == []
    assert not (tmp_path / "out").exists()


def test_existing_files_are_never_overwritten(cli, tmp_path, url):
    (tmp_path / "log.jsonl").write_text("not JSON")
    words = ("suggest", tmp_path / "log.jsonl", "--url", url, "--output")
    assert cli(*words, tmp_path).refused("in the way")
    assert cli(*words, tmp_path / "new").refused("holds no requests", "Line 1")


def test_no_customers_message_gets_into_a_suggestion(suggest, tmp_path):
    rng, bodies = random.Random(0), []
    for customer in range(12):
        history = [turn("system", RULES)]
        for number in range(8):
            history += [turn("user", f"Customer {customer // 4}: {RULES}{number and query(rng)}")]
            if customer < 8 or number > 2:  # the log lacks the first turns of some
                bodies.append({"messages": list(history)})
            history += [turn("assistant", query(rng) * 9)]
    _, prompts = suggest(bodies[:64])
    assert prompts
    assert all(each["messages"][0] == turn("system", RULES) for each in prompts)
    assert not any("assistant" in json.dumps(each) for each in prompts)
    assert suggest(bodies[64:69], "--output", tmp_path / "alone")[1] == [
        {"messages": [turn("system", RULES)]}
    ]


@pytest.mark.parametrize(
    "ending",
    [
        lambda text, n: [turn("user", text), turn("system", f"{n} is the time")],
        lambda text, n: [turn("user", f"{text}\n\n{n} is the context")],
    ],
    ids=["a reminder", "context"],
)
def test_a_conversation_whose_requests_end_in_passing_text_stays_out(suggest, ending):
    history, bodies = [turn("system", RULES)], []
    for number in range(8):
        text = f"I am Ada, and this is message {number}.\n" * 5
        bodies.append({"messages": history + ending(text, number)})
        history += [turn("user", text), turn("assistant", f"Answer {number}.")]
    assert suggest(bodies)[1] == [{"messages": [turn("system", RULES)]}]


@pytest.mark.parametrize("turns", [1, 2])
def test_a_stray_request_that_ends_early_hides_no_examples(suggest, turns):
    shots = [SHOTS[0], turn("user", RULES), SHOTS[2]]
    bodies = [{"messages": [*shots, turn("user", f"{number}?")]} for number in range(8)]
    _, prompts = suggest([*bodies, {"messages": shots[:turns]}])
    assert shots[:2] in [each["messages"][:2] for each in prompts]


def test_the_line_that_vllm_strips_from_a_system_text_hides_no_prompt(suggest):
    line = "x-anthropic-billing-header: cch={};"
    forms = [lambda n: parts(line.format(n), SHOP), lambda n: f"{line.format(n)}\n{SHOP}"]
    bodies = [chat(form(n), f"{n}?") for n in range(4) for form in forms]
    assert suggest(bodies)[1] == [{"messages": [turn("system", SHOP)]}]


def test_what_agents_logs_are_told(cli, tmp_path, url):
    def run(name):
        words = ["--url", url, "--output", tmp_path / name]
        return cli("suggest", CASES / "agents" / f"{name}.jsonl", *words)

    assert run("context-management").code == 0
    (file,) = (tmp_path / "context-management").glob("*.txt")
    assert file.read_text().strip() == SHOP
    assert "order of the tools varies" in (told := run("tool-order").err) and "--learn" in told
    assert run("otel-spans").refused("LiteLLM", "Langfuse", "batch")


def test_fields_that_are_one_requests_own_stay_out(suggest):
    def request(n):
        call = {
            "id": f"{n}",
            "type": "function",
            "function": {"name": "f", "arguments": f'{{"Ada": {n}}}'},
        }
        user = turn("user", f"{RULES}Text: {n}") | {"name": f"Ada{n}"}
        messages = [user, turn("assistant", "") | {"tool_calls": [call]}]
        return {"messages": messages, "chat_template_kwargs": {"reference": f"Ada {n}"}}

    assert suggest([*map(request, range(6))])[1] == [
        {"messages": [turn("user", RULES + "Text:{{input}}")]}
    ]


def test_a_question_with_several_candidate_replies_is_not_fixed_text(suggest):
    questions = [turn("user", f"{name} here. {SHOP}") for name in ("Ada", "Bob", "Cy")]
    replies = [turn("assistant", f"{n} is the answer.") for n in range(4)]
    bodies = [{"messages": [SHOTS[0], each, reply]} for each in questions for reply in replies]
    assert suggest(bodies)[1] == [{"messages": SHOTS[:1]}]


@pytest.mark.parametrize(
    "text", ["请判断下面的内容是否违规。" * 4 + "内容\uff1a", "Sort this note, please. " * 6]
)
def test_an_instruction_of_one_line_is_found(suggest, text):
    _, (prompt,) = suggest([{"messages": [turn("user", text + each)]} for each in "abcde"])
    assert prompt == {"messages": [turn("user", text.rstrip() + "{{input}}")]}


def test_a_last_word_or_a_part_that_no_other_request_has_stays_out(suggest):
    def request(n):
        thought = {"type": "thinking", "thinking": f"Ada {n}"}
        messages = [SHOTS[0], SHOTS[1], turn("assistant", [thought, *parts("greeting")])]
        return {"messages": [*messages, turn("user", f"{n}?")]}

    bodies = [chat(f"{SHOP}\nPIN: {n}411") for n in range(6)] + [*map(request, range(6))]
    _, prompts = suggest(bodies)
    assert len(prompts) == 2
    assert not re.search("411|Ada", json.dumps(prompts))


def test_a_log_may_hold_the_marker_itself(suggest):
    bodies = [{"prompt": f"{RULES}Fill in {{{{input}}}} as told.\nText: {n}"} for n in range(6)]
    (prompt,) = suggest(bodies)[1]
    assert prompt["prompt"].startswith(RULES)
