"""Prompt libraries' files, other routes' bodies and tables: each is read rightly, or named."""

import json

import pytest

from cases import CASES, SHOP, chat, turn
from prefixstore.client.diagnose.comparing import is_changed
from prefixstore.common.errors import PrefixStoreError
from prefixstore.prompts.files import read_prompts
from prefixstore.prompts.logs import Log
from prefixstore.prompts.other_formats import doubt_about
from prefixstore.prompts.placeholders import first_placeholders
from prefixstore.prompts.prompt import MARKER, Prompt, make_prompt
from prefixstore.prompts.queries import read_queries
from prefixstore.prompts.requests import each_input, read_request, wants_prompt_logprobs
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
        ({"query": "Q:", "items": ["a"], "label_token_ids": [1]}, {"prompt": "Q:" + MARKER}),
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
        ({"texts": ["Find: a", "Find: b"], "truncate": "END"}, {"prompt": "Find: " + MARKER}),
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
        ({"prompt": "x", "options": {"seed": 1}}, "not know.*Ollama"),
        ({"text": "x", "sampling_params": {}}, "not know.*SGLang"),
        ({"input": "x", "voice": "a"}, "not know.*speech"),
        ({"system": "x", "prompt": "y"}, 'not know.*"prompt", but no "messages"'),
        ({"instructions": "x", "essay": "It was late."}, 'not know.*"essay", but no "input"'),
        ({"query": "x", "passage": "It was late."}, 'not know.*"passage", but no "documents"'),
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


def test_a_stored_prompt_with_a_field_of_another_route_is_still_whole():
    prompt = Prompt("p", json.dumps({"prompt": "x", "options": {"seed": 1}}))
    prompt.check()
    assert served_by(prompt).routes[0] == "/v1/completions"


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
        ("p.baml", "function Sort(x: string)", "has .baml"),
        ("p.yaml.j2", "Sort.", "has .yaml"),
    ],
)
def test_a_file_that_is_more_than_plain_text_is_warned_of(name, text, sign):
    assert sign in doubt_about(name, text, raw=False)


@pytest.mark.parametrize(
    ("name", "text", "raw"),
    [
        ("p.v2", SHOP, False),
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
        (["<question>", "[ANSWER]"], [MARKER, MARKER]),
        (["Q: ${q}\nThanks", "A: %(a)s"], ["Q: " + MARKER, "A: " + MARKER]),
        (["Is it safe?", "{{ reply }}"], ["Is it safe?", MARKER]),
        (["{{ question }}", "Surely"], [MARKER, "Surely"]),
        (["$q"], [MARKER]),
        (["Win a prize", "[SPAM]"], ["Win a prize", "[SPAM]"]),
        (["Nothing here", "{}"], ["Nothing here", "{}"]),
        (["Solve $x^{2}$", "\\boxed{a}"], ["Solve $x^{2}$", "\\boxed{a}"]),
    ],
)
def test_placeholders_in_the_last_exchange_are_the_input(given, expected):
    found = fixed([turn("system", "x"), *map(turn, ("user", "assistant"), given)])
    assert [each["content"] for each in found["messages"][1:]] == expected


@pytest.mark.parametrize(
    "text",
    [
        *(r"\boxed{}", r"\boxed{answer}", r"\frac{a}{b}", r"\sqrt[3]{x}", r"\boxed{\text{yes}}"),
        *(r"\begin{align}", r"\sum_{i}^{n}", "x^{2} + a_{i}", "$ax + b$", "$$ {n} $$", r"\({a}\)"),
        *(r"\boxed{{}}", r"\frac{{a}}{{b}}", "`{}`", "f() {}", r"find -exec rm {} \;"),
    ],
)
def test_latex_and_code_hold_no_placeholders_and_hide_none(text):
    assert [each.shown for each in first_placeholders(f"Use {text}.") if each.shown] == []
    assert [each.shown for each in first_placeholders(f"Use {text} for {{q}}.")] == ["{q}"]


@pytest.mark.parametrize(
    "text",
    [r"\boxed{ {{ a }} }", r"\boxed{{{a}}}", "user_{id}", r"a\n{q}", "$HOME/$USER", "$name$"],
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


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("q.csv", "Hello,question\nMy tap is broken,complaint\n"),
        ("q.csv", "My tap is broken,complaint\nWhy,question\nThanks,a kind word\n"),
        ("q.csv", "prompt,text\nSort it,My tap is broken\n"),
        ("q.csv", "question,body\n1,My tap is broken\n2,No heat\n"),
        ("q.txt", "1\tMy tap\n2\tNo heat\n3\tThanks\n"),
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
