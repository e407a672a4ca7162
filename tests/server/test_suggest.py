"""Finding prefixes in a log, with vLLM's own rendering and no weights."""

import json
import random
import re
import shutil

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
# With no engine to tell it, each run would otherwise start vLLM to ask.
BLOCK = ("--block-size", 640)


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
        result = cli("suggest", log, "--url", url, *BLOCK, "--output", output, "--json", *words)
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
        (
            lambda q: {"token_ids": [*range(100, 200), *map(ord, q)], "sampling_params": {}},
            {"prompt_token_ids": [*range(100, 200)]},
        ),
        (lambda q: {"texts": [RULES + q], "embedding_types": ["float"]}, {"prompt": RULES}),
    ],
    ids=[
        "system",
        "few-shot batch",
        "media",
        "tools",
        "inside a turn",
        "completion",
        "token ids",
        "/inference/v1/generate",
        "/v2/embed",
    ],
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
        words = ["--url", url, *BLOCK, "--output", tmp_path / name]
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


def with_prefix(length, requests=50, **fields):
    start = [*range(1000, 1000 + length)]
    return [{"prompt": [*start, *[100 + n] * 24]} | fields for n in range(requests)]


def test_the_totals_add_up_to_a_verdict(suggest):
    report, _ = suggest(with_prefix(560), "--block-size", 576)
    assert (report["block_size"], report["block_size_source"]) == (576, "given")
    assert (report["prompt_tokens"], report["saved_by_vllm"]) == (50 * 584, 0)
    assert report["saved_by_prefixstore"] == report["saved_by_registering"] == 49 * 560
    assert report["prefixstore_share"] == pytest.approx(49 * 560 / (50 * 584))
    assert (report["verdict"], report["is_sampled"]) == ("register", False)


def test_a_prefix_just_past_a_block_is_told_that_we_will_not_help(cli, tmp_path, url):
    (log := tmp_path / "log").write_text("\n".join(map(json.dumps, with_prefix(644, 200))))
    out = cli("suggest", log, "--url", url, *BLOCK, "--output", tmp_path / "out").out
    assert "Block size: 640 tokens, from --block-size." in out
    assert re.search(rf"vLLM's own cache saves +{199 * 640:,} +95\.3%", out)
    assert out.split("\n\n")[-1].startswith("prefixstore will not help this traffic.")


def test_with_no_engine_vllms_own_rule_gives_an_attention_only_models_block(cli, tmp_path, url):
    shape = {"hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 2}
    llama = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "bfloat16"}
    shutil.copytree(miniature("qwen3.5"), model := tmp_path / "llama")
    (model / "config.json").write_text(json.dumps(llama | shape))
    (log := tmp_path / "log").write_text("\n".join(map(json.dumps, with_prefix(520))))
    words = ["--url", url, "--model", model, "--output", tmp_path / "out", "--json"]
    report = cli("suggest", log, *words).json()
    assert (report["block_size_source"], report["block_size_is_estimate"]) == ("vllm", True)
    assert (report["saved_by_vllm"], report["verdict"]) == (49 * 512, "no_help")


def test_documents_that_are_asked_about_a_few_times_need_learning(suggest):
    documents = [[1000 + number] * 500 for number in range(20)]
    bodies = [{"prompt": [*each, *[100 + n] * 24]} for each in documents for n in range(4)]
    report, prompts = suggest(bodies, "--min-requests", 5)
    assert (prompts, report["verdict"]) == ([], "learn")
    assert report["saved_by_learning"] == 20 * 2 * 496


def test_salted_requests_count_but_share_only_within_their_salt(suggest):
    bodies = [each | {"cache_salt": f"{n % 2}"} for n, each in enumerate(with_prefix(650))]
    report, _ = suggest([*bodies, *with_prefix(650, 10, prompt_logprobs=0)])
    assert (report["prompt_tokens"], report["saved_by_vllm"]) == (60 * 674, 48 * 640)
    assert report["saved_by_registering"] == 0


def test_a_sample_of_conversations_still_shows_what_vllm_saves(suggest, tmp_path, monkeypatch):
    rng, bodies = random.Random(0), []
    for _ in range(40):
        history = [turn("system", RULES)]
        for _ in range(6):
            history += [turn("user", query(rng) * 15)]
            bodies.append({"messages": list(history)})
            history += [turn("assistant", query(rng))]
    whole, _ = suggest(bodies, "--block-size", 128)
    monkeypatch.setattr("prefixstore.client.suggest.sampling.MAX_INPUTS", 70)
    part, _ = suggest(bodies, "--block-size", 128, "--output", tmp_path / "part")
    assert (whole["is_sampled"], part["is_sampled"]) == (False, True)
    assert whole["vllm_share"] > 0.5
    assert part["vllm_share"] == pytest.approx(whole["vllm_share"], abs=0.06)
    assert part["prefixstore_share"] == pytest.approx(whole["prefixstore_share"], abs=0.02)
    assert "scaled from 1 in" in " ".join(part["assumptions"])


def test_arguments_that_cannot_apply_are_refused(cli, tmp_path, url):
    (log := tmp_path / "log").write_text(json.dumps(chat(SHOP)))
    words = ["--url", url, "--output", tmp_path / "out"]
    assert "has its own vLLM arguments" in cli("suggest", log, *words, "--", "-tp", 2).err
    assert "Give one log" in cli("suggest", log, log, *words).err
