"""Prompt libraries' files, other routes' bodies and tables: each is read rightly, or named."""

import json

import pytest

from cases import CASES, SHOP, chat, turn
from prefixstore.client.diagnose.comparing import is_changed
from prefixstore.common.errors import PrefixStoreError
from prefixstore.prompts.boundary import with_input
from prefixstore.prompts.files import read_prompts
from prefixstore.prompts.logs import Log, logged_request
from prefixstore.prompts.other_formats import doubt_about
from prefixstore.prompts.placeholders import first_placeholders
from prefixstore.prompts.prompt import MARKER, Prompt, make_prompt
from prefixstore.prompts.queries import read_queries
from prefixstore.prompts.requests import (
    checked_request,
    each_input,
    read_request,
    rendered_fields,
    wants_prompt_logprobs,
)
from prefixstore.prompts.served import served_by

REAL = CASES / "real-files"
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
QUESTIONS = {"a": {"type": "noul", "instructions": "Urgent?"}, "b": {"type": "noul"}}


def fixed(body):
    return make_prompt("p", body, "It").request()


@pytest.fixture
def save(tmp_path):
    def write(name, text):
        (tmp_path / name).write_text(text)
        return str(tmp_path / name)

    return write


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (
            {"query": "Q:", "items": ["a"], "label_token_ids": [1]},
            {"prompt": "Q:" + MARKER, "label_token_ids": [1]},
        ),
        (
            {"query": [1, 2], "items": [[3], [3, 4]], "label_token_ids": [1]},
            {"prompt_token_ids": [1, 2]},
        ),
        (
            {"instructions": SHOP, "state": {"from": "Ada"}, "questions": QUESTIONS},
            chat(SHOP, MARKER) | NO_THINKING,
        ),
        (
            {"input": [turn("user", "Rules. " + MARKER)], "questions": [{"type": "predicate"}]},
            {"messages": [turn("user", "Rules. " + MARKER)]} | NO_THINKING,
        ),
        ({"token_ids": [1, 2], "sampling_params": {"seed": 1}}, {"prompt_token_ids": [1, 2]}),
        (
            {"texts": ["Find: a", "Find: b"], "truncate": "END"},
            {"prompt": "Find: " + MARKER, "embedding_types": ["float"]},
        ),
        (
            chat(SHOP, MARKER, safety_mode="STRICT", k=3),
            chat(SHOP, MARKER, chat_template_kwargs={"safety_mode": "strict"}),
        ),
        ({"custom_id": "1", "params": chat(SHOP, MARKER)}, chat(SHOP, MARKER)),
        ({"recordId": "1", "modelInput": chat(SHOP, MARKER)}, chat(SHOP, MARKER)),
        ({"url": "/gate/chat/completions?v=1", "body": chat(SHOP, MARKER)}, chat(SHOP, MARKER)),
    ],
)
def test_the_fixed_part_of_an_unusual_routes_body_is_registered(body, expected):
    assert fixed(body) == expected


def test_each_item_or_question_is_an_input_even_when_it_is_read_again():
    scoring = {"query": "Q", "items": ["a", "b"], "label_token_ids": [1], "item_first": True}
    assert [each["prompt"] for each in each_input(read_request(scoring, "It"))] == ["aQ", "bQ"]
    inputs = each_input(read_request({"state": "S", "questions": QUESTIONS}, "It"))
    assert [each_input(read_request(each, "It")) for each in inputs] == [[one] for one in inputs]
    assert len(inputs) == 2


def test_sampling_parameters_of_a_body_of_tokens_count():
    body = {"token_ids": [1, 2], "sampling_params": {"prompt_logprobs": 1}}
    assert wants_prompt_logprobs(read_request(body, "It"))


def test_a_whole_message_batch_is_a_log(save):
    lines = [*map(json.loads, (REAL / "message-batch.jsonl").read_text().splitlines())]
    file = save("batch.json", json.dumps({"requests": lines}, indent=1))
    assert list(Log(file)) == [each["params"] for each in lines]


def test_a_decision_changes_with_its_choice_and_not_with_rounding():
    def answer(choice, probability):
        return {"answers": {"a": {"choice": choice, "probabilities": [probability]}}, "usage": {}}

    others = (answer("x", 0.501), answer("y", 0.5), answer("x", 0.6))
    assert [is_changed(answer("x", 0.5), each) for each in others] == [False, True, True]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"url": "/v1/moderations", "body": {"input": "x"}}, "not know.*/v1/moderations"),
        ({"url": "/api/generate", "body": {"prompt": "x"}}, "not know.*/api/generate"),
        ({"contents": [{"parts": [{"text": "x"}]}]}, "not know.*Gemini"),
        ({"inputs": "x", "parameters": {}}, "not know.*Hugging Face"),
        ({"prompt": "x", "keep_alive": 1}, 'not know.*"prompt" and "keep_alive".*Ollama'),
        ({"inputs": [{"name": "text_input", "data": ["a"]}]}, "not know.*Triton"),
        ({"text": "x", "sampling_params": {}}, "not know.*SGLang"),
        ({"input": "x", "voice": "a"}, "not know.*speech"),
        ({"system": "x", "prompt": "y"}, 'not know.*"prompt", but no "messages"'),
        ({"instructions": "x", "query": "y"}, 'not know.*"query", but no "input"'),
        ({"texts": ["x"], "input_type": "query"}, "/v2/embed, but.*input_type"),
        ({"query": "x", "items": [[1]], "label_token_ids": [1]}, "/generative_scoring, but"),
        ({"query": "x" * 10**5, "items": ["y"] * 1000, "label_token_ids": [1]}, "too large"),
        ({"state": "x", "questions": 3}, "/v1/systemone, but.*questions"),
        ({"token_ids": [1], "features": {"a": 1}}, "media"),
        ({"token_ids": "x"}, "whole numbers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_body_that_cannot_be_read_is_named_and_not_taken_for_another_routes(body, cause):
    with pytest.raises(PrefixStoreError, match=cause):
        read_request(body, "It")


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": "x", "options": {"temperature": 0}},
        {"prompt": "x", "keep_alive": 1},
        chat(SHOP, modelId="qwen"),
        chat(SHOP, safety_mode="strict"),
    ],
)
def test_a_stored_prompt_with_a_field_of_another_route_is_whole_and_rendered_as_it_is(body):
    Prompt("p", json.dumps(body)).check()
    sent = rendered_fields(with_input(body, "Hi"))
    assert checked_request(sent, "It") == sent


@pytest.mark.parametrize(
    ("body", "more"),
    [
        ({"system": "x"}, {"purpose": "Sorts tickets by team", "user": "ada"}),
        ({"prompt": "x"}, {"file": "a.txt"}),
        ({"prompt": "x"}, {"options": {"temperature": 0}, "size": 3}),
        (chat(SHOP), {"modelId": "qwen"}),
    ],
)
def test_an_everyday_field_is_no_sign_of_another_route(body, more):
    assert fixed(body | more).items() >= body.items()


@pytest.mark.parametrize("body", [chat(SHOP, "Hi"), {"prompt": "x"}])
@pytest.mark.parametrize("to", [{"url": "http://host:8000/v1"}, {"path": "/api/chat"}])
def test_a_base_url_or_an_applications_path_says_nothing_of_the_route(body, to):
    assert logged_request(to | {"request": body}, "It") == body


@pytest.mark.parametrize("sign", [{"strict_tools": True}, {"safety_mode": "STRICT"}])
def test_a_chat_keeps_its_options_beside_a_field_of_coheres(sign):
    options = {"reasoning_effort": "low", "response_format": {"type": "json_object"}}
    assert fixed(chat(SHOP) | options | sign).items() >= options.items()


def test_coheres_schema_is_spelt_as_a_chats():
    form = {"type": "json_object", "json_schema": {"type": "object"}}
    found = fixed(chat(SHOP, safety_mode="STRICT", response_format=form))["response_format"]
    assert (found["type"], found["json_schema"]["schema"]) == ("json_schema", {"type": "object"})


@pytest.mark.parametrize(
    ("body", "route"),
    [
        ({"inputs": [{"content": [{"type": "text", "text": "x"}]}]}, "/v2/embed"),
        ({"texts": ["x"]}, "/v2/embed"),
        ({"query": "x", "items": ["a"], "label_token_ids": [1]}, "/generative_scoring"),
        ({"prompt": "x"}, "/v1/completions"),
    ],
)
def test_a_prompt_names_its_own_route_and_only_a_completion_gets_advice_on_chats(body, route):
    served = served_by(make_prompt("p", body, "It"))
    assert served.routes[0] == route
    assert ("For a chat" in served.turn) == (route == "/v1/completions")


@pytest.mark.parametrize(
    ("body", "routes", "turn_"),
    [
        ({"messages": [turn("system", "x")]}, 3, "system text, then input in user turn 1"),
        ({"instructions": "x " + MARKER}, 3, "input inside the system text"),
        (
            {"messages": [turn("user", "a"), turn("assistant", "b"), turn("user", "c" + MARKER)]},
            3,
            "2 fixed turns and fixed words, then input in user turn 2",
        ),
        ({"system": "x", "tools": [{}]}, 1, "tools and system text, then input in user turn 1"),
        ({"query": "x"}, 2, "input in the document"),
    ],
)
def test_a_prompt_says_which_routes_and_turn_it_serves(body, routes, turn_):
    served = served_by(make_prompt("p", body, "It"))
    assert (len(served.routes), served.turn) == (routes, turn_)


@pytest.mark.parametrize(
    ("name", "text", "sign"),
    [
        ("Modelfile", '# Desk\r\nFROM m\r\nSYSTEM """Sort."""\r\n', "Modelfile"),
        ("p.txt", '{"messages": []}', "JSON"),
        ("p.txt", '{"messages": [{"role": "user", "content": {{ q }}}]}', "JSON"),
        ("p.md", "name: p\ntemplate: |\n  Sort {x}.\n", "YAML"),
        ("p", "- role: system\n  content: Sort.", "YAML"),
        ("p.txt", '# Ours\nSYSTEM_PROMPT = """Sort."""', "source code"),
        ("p.txt", "export const prompt = `Sort.`", "source code"),
        ("p.txt", "[prompt]\nsystem = Sort.", "settings"),
        ("p.hbs", "{{#system}}Sort.{{/system}}", "role marks"),
        ("p.txt", '<message role="system">Sort.</message>', "role marks"),
        ("p.jinja2", "# system:\nSort.\n\n# user:\n{{q}}", "several turns"),
        ("p.md", "---\nname: p\n---\nsystem:\nSort.\nuser:\n{{q}}", "several turns"),
        ("p.txt", "<|im_start|>system\nSort.", "own tokens"),
        ("p.jinja", "{% for m in messages %}{{ m.content }}{% endfor %}", "a chat template"),
        ("p.txt", "curl -d @p.json $URL", "HTTP"),
        ("p.txt", "{\\rtf1 Sort.}", "document"),
        ("p.baml", "function Sort(x: string)", "a .baml file"),
        ("Modelfile", 'SYSTEM """Sort."""', "name suggests an Ollama Modelfile"),
        ("p.txt", 'FROM llama3 # base\nSYSTEM """Sort."""', "Modelfile"),
        ("p.txt", '"Sort.\\nBe brief."\n', "JSON"),
        ("p.yaml.j2", "Sort.", "a .yaml file"),
    ],
)
def test_a_file_that_is_more_than_plain_text_is_warned_of(name, text, sign):
    assert sign in doubt_about(name, text, raw=False)


@pytest.mark.parametrize(
    ("name", "text", "raw"),
    [
        ("p.v2", SHOP, False),
        ("support.en", SHOP, False),
        ("triage.system", SHOP, False),
        ("p.txt", "Write SQL.\nSystem tables are off limits.\nSELECT name\nFROM users\n", False),
        ("p.md", "# System\nSort.\n\n## Examples\nUser: hi\nAssistant: greeting", False),
        ("p.txt", '"Urgent" means today.', False),
        ("p.md.j2", "---\nname: p\n---\n# Task\nSort {{ x }}.", False),
        ("p.txt", "Task: sort.\nsystem: a broken boiler.\nuser: a lost key.", False),
        ("p.txt", 'Reply like this:\n{"role": "user"}\nUser: Hi\nAssistant: greeting', False),
        ("p.txt", "<rules>\nSort.\n</rules>", False),
        ("p.txt", "<|im_start|>system\nSort.", True),
    ],
)
def test_an_ordinary_text_is_not(name, text, raw):
    assert doubt_about(name, text, raw) is None


def test_register_and_apply_warn_of_a_modelfile(cli, store, save):
    file, words = REAL / "desk.Modelfile", ("--no-build", "--store", store.path)
    (result,) = cli("register", file, "--json", *words).json()
    assert "Ollama Modelfile" in result["warnings"][0]
    assert result["serves"]["routes"][0] == "/v1/chat/completions"
    applied = cli("apply", save("m.toml", f'[[prompt]]\nfile = "{file}"'), *words)
    assert applied.out == "The store matches the manifest.\n"
    assert "Ollama Modelfile" in applied.err


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (["{question}", "{answer}"], [MARKER, MARKER]),
        (["{{question}}", "{{ answer }}"], [MARKER, MARKER]),
        ([MARKER, "${answer}"], [MARKER, MARKER]),
        (["$question"], [MARKER]),
    ],
)
def test_placeholders_that_are_all_of_the_last_exchange_are_the_input(given, expected):
    found = fixed([turn("system", "x"), *map(turn, ("user", "assistant"), given)])
    assert [each["content"] for each in found["messages"][1:]] == expected


@pytest.mark.parametrize(
    "texts",
    [
        ["Sentiment: $AAPL beats earnings", "$AAPL: positive"],
        ['Fix: print("Hi {name}")', 'print(f"Hi {name}")'],
        [MARKER, "<answer>"],
        [MARKER, "{}"],
        ["$AAPL", "$AAPL"],
        ["Win a prize", "[SPAM]"],
        ["[URGENT]"],
    ],
)
def test_what_may_be_a_fixed_example_is_stored_as_written(texts):
    turns = [turn("system", "x"), *map(turn, ("user", "assistant"), texts)]
    assert fixed(turns) == {"messages": turns}


@pytest.mark.parametrize(
    "text",
    [
        *(r"\boxed{}", r"\boxed{answer}", r"\frac{a}{b}", r"\sqrt[3]{x}", r"\boxed{\text{yes}}"),
        *(r"\begin{align}", r"\sum_{i}^{n}", "x^{n}", r"\boxed{{}}"),
    ],
)
def test_latex_holds_no_placeholders_and_hides_none(text):
    assert [each.shown for each in first_placeholders(f"Use {text}.") if each.shown] == []
    assert [each.shown for each in first_placeholders(f"Use {text} for {{q}}.")] == ["{q}"]


@pytest.mark.parametrize(
    "text",
    [
        r"\boxed{ {{ a }} }",
        r"\boxed{{{a}}}",
        "user_{id}",
        r"a\n{q}",
        "$HOME/$USER",
        "$name$",
        "Solve ${problem}$.",
        "$${problem}$$",
        r"\[ {problem} \]",
        "Answer (in English) {}",
        "`{}`",
        "v_{version}",
        "Hi $user, cost in US$.",
        r"C:\Users{user}",
        r"\textbf{{name}}",
    ],
)
def test_a_placeholder_that_only_resembles_latex_is_found(text):
    assert any(each.shown for each in first_placeholders(text))


def test_yaml_may_hold_the_text_of_an_escape_but_no_zero_byte(save):
    (prompt,) = read_prompts([save("p.yaml", r"prompt: 'Drop \u0000 and \\u0000.'")])
    assert prompt.request() == {"prompt": r"Drop \u0000 and \\u0000."}
    with pytest.raises(PrefixStoreError, match=r"zero byte.*single quotes"):
        read_prompts([save("p.yaml", r'prompt: "Drop \\\u0000."')])


def test_a_label_is_not_taken_for_a_header():
    file = str(REAL / "label-as-header.csv")
    with pytest.raises(PrefixStoreError, match=r"may be no header.*--column"):
        read_queries(file)
    assert len(read_queries(file, "1")) == 4


@pytest.mark.parametrize("column", [None, "text", "2"])
def test_a_stray_quote_is_refused_however_the_column_is_given(save, column):
    with pytest.raises(PrefixStoreError, match=r"line 2 .* broken quote"):
        read_queries(str(REAL / "stray-quote.tsv"), column)
    with pytest.raises(PrefixStoreError, match=r"line 2 .* takes in the rows below"):
        read_queries(save("q.csv", 'id,text\n1,"Urgent\n2,No heat\n3,A pipe of 12"\n'), column)
    with pytest.raises(PrefixStoreError, match=r"line 2 .* takes in the rows below"):
        read_queries(save("q.csv", 'id, text\n1, "Hi\n2, No heat\n3, Size 5"\n4, Bye\n'), column)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("q.csv", "Hello,question\nMy tap is broken,complaint\n"),
        ("q.csv", "My tap is broken,complaint\nWhy,question\nThanks,a kind word\n"),
        ("q.csv", "prompt,text\nSort it,My tap is broken\n"),
        ("q.csv", "question,body\n1,My tap is broken\n2,No heat\n"),
        ("q.txt", "1\tMy tap\n2\tNo heat\n3\tThanks\n"),
        ("q.txt", "1,My tap\n2,I paid 1,000 twice\n3,Thanks\n"),
        ("q.txt", "id,text\n1,My tap\n2,1,000\n"),
        ("q.txt", "text, label\nMy tap, repair\nThanks, other\n"),
        ("q.jsonl", '{"prompt": "Sort it", "text": "My tap"}'),
    ],
)
def test_a_column_is_never_guessed(save, name, text):
    with pytest.raises(PrefixStoreError, match="--column"):
        read_queries(save(name, text))


@pytest.mark.parametrize(
    ("name", "text", "column"),
    [
        ("q.csv", 'text,category\n"Hi; all,\nno heat, again",repair\nOk; bye,other\n', None),
        ("q.csv", '1,"Hi; all,\nno heat, again"\n2,Ok; bye\n', "2"),
        ("q.csv", 'May,\nid,text\n1,"Hi; all,\nno heat, again"\n2,Ok; bye\n', "2"),
        ("q.psv", 'n|body\n1|"Hi; all,\nno heat, again"\n2|Ok; bye\n', "body"),
    ],
)
def test_a_table_that_leaves_no_doubt_is_read(save, name, text, column):
    assert read_queries(save(name, text), column) == ["Hi; all,\nno heat, again", "Ok; bye"]


@pytest.mark.parametrize("column", [None, "text"])
@pytest.mark.parametrize(
    ("name", "text", "queries"),
    [
        ("q.csv", 'id,text\n1,"Hi,\nmy total is 1,000"\n', ["Hi,\nmy total is 1,000"]),
        ("q.csv", 'id,text\n1,"No heat\nThanks, Ada"\n', ["No heat\nThanks, Ada"]),
        ("q.csv", 'text,label\n"f(a,b)\ng(c,d)",code\n', ["f(a,b)\ng(c,d)"]),
        ("q.csv", "id,text,label\n1,No heat,a\n2,My tap\n", ["No heat", "My tap"]),
        ("q.csv", "id,text,label\n1,卡丢了,card\n2,怎么退款,refund\n", ["卡丢了", "怎么退款"]),
        ("q.jsonl", '{"text": "Hello", "params": {"t": 1}}', ["Hello"]),
    ],
)
def test_valid_queries_are_read_with_or_without_a_column(save, name, text, queries, column):
    assert read_queries(save(name, text), column) == queries


def test_a_row_that_ends_before_its_text_is_refused(save):
    with pytest.raises(PrefixStoreError, match=r"line 3 .* 1 cell"):
        read_queries(save("q.csv", "id,text,label\n1,No heat,a\n2\n"), "text")


def test_lines_that_each_hold_an_amount_are_no_table(save):
    lines = ["Send $1,000 to Bob", "Why was I charged 2,500?", "Is 10,000 the limit?"]
    assert read_queries(save("q.txt", "\n".join(lines))) == lines
