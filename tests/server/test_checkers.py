"""Prompts of guard models, judges and image classifiers, and the commands that check them."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from cases import CASES, SHOP, chat
from engines import tokens, zeroed
from miniatures import miniature
from prefixstore.prompts.requests import as_sent
from prefixstore.store.store import Store
from servers import SERVE, VLLM_ARGS, VLLM_SERVE, Server, cached

pytestmark = pytest.mark.engine
CHECKERS, KEY = CASES / "checkers", "example-key"
REAL = CASES / "real-files"
CLASSIFY = Path(__file__).parents[2] / "examples" / "classify.py"
QUERIES = [f"{word} it?" for word in sorted({*SHOP.lower().split()}) if word.isalpha()]


def lines(file):
    return [json.loads(line) for line in (CHECKERS / file).read_text().splitlines()]


def send(server, *bodies):
    """The cached tokens of each."""
    requests = (as_sent(body, generates=True) for body in bodies)
    return [cached(server.post(route, **sent)) for route, sent in requests]


@pytest.fixture(scope="class")
def store(tmp_path_factory):
    return Store(tmp_path_factory.mktemp("checkers") / "store")


@pytest.fixture
def run(cli, store, server, tmp_path, monkeypatch):
    """A command on the server, which starts each test with nothing registered or learned."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PREFIXSTORE_STORE", str(store.path))
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    learned = cli("learned", "--json")
    if names := [*store.names(), *(each["id"] for each in json.loads(learned.out or "[]"))]:
        assert cli("remove", *names).code == 0
    return cli


def suggested(run, log, *words):
    """The report's rows, once their prompts are applied."""
    report = run("suggest", log, "--json", *words).json()
    assert not report["manifest"] or run("apply", report["manifest"], *words).code == 0
    return report["prompts"]


def real(file):
    text = (REAL / file).read_text()
    return [*map(json.loads, text.splitlines() if file.endswith(".jsonl") else [text])]


def saved_by(server, route, body):
    name = "vllm:prefixstore_tokens_saved_total"
    before = server.metric(name, "engine").total()
    server.post(route, **body)
    return server.metric(name, "engine").total() - before


class TestAnImageClassifierUnderVllmServe:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, store):
        words = ["config", "--args", "--json", "--learn", "--store", store.path]
        config = subprocess.check_output([*SERVE[:-1], *words])
        words = [*VLLM_SERVE, miniature("qwen3.5-vision"), *VLLM_ARGS, *json.loads(config)]
        words += ["--limit-mm-per-prompt", '{"image": 1, "video": 0}']
        env = {"PREFIXSTORE_ADMIN_KEY": "admin"}
        with Server(words, store.path.parent / "log", env, KEY) as started:
            yield started

    @pytest.fixture
    def remote(self, server, monkeypatch, tmp_path):
        """The words for a command on another machine."""
        monkeypatch.setenv("PREFIXSTORE_ADMIN_KEY", "admin")
        return "--url", server.url, "--store", tmp_path / "none"

    def test_a_healthy_start_warns_of_nothing(self, server):
        assert not [e for e in server.log.splitlines() if "WARNING" in e and "prefixstore:" in e]

    @pytest.mark.parametrize(
        ("file", "text"), [("photo-after-system.jsonl", 119), ("photo-in-user-turn.jsonl", 115)]
    )
    def test_the_text_before_an_image_is_learned(self, run, server, file, text):
        assert send(server, *lines(file))[2:] == [text] * 4

    def test_the_text_before_an_image_is_suggested(self, run, server):
        (row,) = suggested(run, CHECKERS / "photo-in-user-turn.jsonl", "--url", server.url)
        (message,) = json.loads(Path("suggested", row["file"]).read_text())["messages"]
        assert message["content"][-1]["text"].endswith("in this list.\n{{input}}")
        assert send(server, *lines("photo-in-user-turn.jsonl")) == [row["tokens"]] * 6 == [113] * 6

    def test_yaml_is_read_as_messages(self, run, server):
        (built,) = run(
            "register", CHECKERS / "chat-prompt.yaml", "--url", server.url, "--json"
        ).json()
        assert send(server, *lines("chat-prompt-request.json")) == [built["tokens"]]
        assert (built["tokens"] > 110, built["warnings"]) == (True, [])
        text = (CHECKERS / "chat-prompt.yaml").read_text()
        Path("typo.yaml").write_text(text.replace("role: system", "role: System"))
        assert "role 'System'" in run("register", "typo.yaml", "--url", server.url).err

    @pytest.mark.parametrize(
        ("file", "route", "length"),
        [("scoring.jsonl", "/generative_scoring", 134), ("decisions.jsonl", "/v1/systemone", 134)],
    )
    def test_a_body_with_items_or_questions_is_registered_explained_and_verified(
        self, run, server, store, remote, file, route, length
    ):
        url, (first, second, *_) = ("--url", server.url), real(file)
        Path("one.json").write_text(json.dumps(first))
        (built,) = run("register", "one.json", *url, "--json").json()
        assert (built["tokens"], built["warnings"]) == (length, [])
        assert saved_by(server, route, second) == 2 * length
        found = run("explain", json.dumps(second), *url, "--json").json()
        assert (found["hit"], found["tokens_saved"]) == (True, 2 * length)
        words = ["verify", "--answers", "--requests", REAL / file, "--json"]
        for place in (url, remote):
            counts = json.loads(run(*words, *place).out)["requests"]
            assert (counts["hits"], counts["refused"], counts["changed"]) == (8, 0, 0)
        with zeroed(store, "one", "recurrent"):
            assert json.loads(run(*words, *url).out)["requests"]["changed"] > 0

    @pytest.mark.parametrize(
        ("file", "route", "saved"),
        [
            ("scoring.jsonl", "/generative_scoring", (134, 268)),
            ("decisions.jsonl", "/v1/systemone", (134, 268)),
            ("message-batch.jsonl", "/v1/messages", (132, 132)),
        ],
    )
    def test_a_log_of_any_route_gets_a_suggestion_that_hits(self, run, server, file, route, saved):
        (row,) = suggested(run, REAL / file, "--url", server.url)
        body = real(file)[0]
        body = body.get("params", body) | {"model": str(miniature("qwen3.5-vision"))}
        assert (row["tokens"], saved_by(server, route, body)) == saved

    def test_register_says_that_a_bare_prompt_serves_no_chat(self, run, server):
        said = run("register", REAL / "prompt-only.yaml", "--url", server.url).out
        assert "prompt-only: for /v1/completions" in said
        assert 'For a chat, give it as a turn in "messages"' in said
        text = (REAL / "prompt-only.yaml").read_text()
        turn = "messages:\n- role: user\n  content:"
        Path("chat.yaml").write_text(text.replace("\n", "\n  ").replace("prompt:", turn))
        assert "user turn" in run("register", "chat.yaml", "--url", server.url).out
        assert send(server, *real("prompt-only-request.json")) == [130]

    def test_latex_gets_no_stop_and_no_warning(self, run, server):
        (built,) = run("register", REAL / "boxed.txt", "--url", server.url, "--json").json()
        assert (len(built["stops"]), built["warnings"]) == (2, [])
        assert send(server, chat((REAL / "boxed.txt").read_text())) == [built["tokens"]]

    def test_a_schema_gets_no_stops_for_placeholders(self, run, server):
        (row,) = suggested(run, CHECKERS / "schema-in-text.jsonl", "--url", server.url)
        file = Path("suggested", row["file"])
        (built,) = run("register", file, "--url", server.url, "--json").json()
        assert (len(built["stops"]), built["warnings"]) == (2, [])
        assert send(server, *lines("schema-in-text.jsonl")) == [row["tokens"]] * 4

    def test_status_says_that_prompt_logprobs_cannot_hit(self, run, server, remote):
        send(server, *lines("choice-scores.jsonl") * 3)
        for words in ((), ("--minutes", 1, *remote)):
            told = " ".join(run("status", *words).out.split())
            assert "prompt log-probabilities cannot hit" in told

    @pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
    def test_commands_take_the_url_of_their_own_stores_server(self, run, server, host):
        url = "--url", server.url.replace("127.0.0.1", host), "--json"
        send(server, *(chat(SHOP, query) for query in QUERIES[:3]))
        (learned,) = run("learned", *url).json()
        assert (learned["hits"], learned["seconds_since_hit"] is None) == (1, False)
        assert (
            learned["end"]
            in server.post(
                "/detokenize",
                tokens=run("show", learned["id"], *url).json()["source"]["prompt_token_ids"][-20:],
            )["prompt"]
        )
        (kept,) = run("keep", learned["id"], *url).json()
        assert [each["tokens"] for each in run("list", *url).json()] == [kept["tokens"]]

    def test_explain_gives_an_unrelated_prompt_no_word(self, run, server):
        assert run("register", CHECKERS / "rules.txt", "--url", server.url).code == 0
        *earlier, last = lines("unrelated-hit.jsonl")
        send(server, *earlier)
        (line,) = run("explain", json.dumps(last), "--url", server.url).out.splitlines()
        assert line.startswith("Hit: (learned)")

    def test_keep_all_keeps_one_prompt_for_a_text_and_no_users_words(
        self, run, server, store, remote
    ):
        letter = "I am Ada Lovelace, and here is my whole story. " * 6
        for salt in "abc":
            send(server, *(chat(SHOP, letter + query, cache_salt=salt) for query in QUERIES[:3]))
        send(server, *({"prompt": letter + query} for query in QUERIES[:3]))
        ids = [each["id"] for each in run("learned", "--json").json()]
        assert len(ids) == 4
        for words in (("--url", server.url), remote):
            kept = run("keep", "--all", "--common", "--json", *words)
            (prompt,) = kept.json()
            assert all(each in kept.err for each in ids)
        assert store.names() == [prompt["name"]]
        assert run("show", prompt["name"], "--json").json()["text"].endswith("<|im_start|>user\n")
        assert send(server, chat(SHOP, "Hello", cache_salt="d")) == [prompt["tokens"]]

    def test_verify_checks_every_learned_prefix_and_is_no_build(self, run, server, store, remote):
        local = "--url", server.url
        assert run("verify", "--answers", *local).refused("nothing to compare")
        assert run("verify", "--answers", *remote).refused("nothing to compare")
        starts = {"short": tokens(64, "a"), "salted": tokens(80, "b"), "long": tokens(720, "c")}
        bodies = []
        for name, start in starts.items():
            salt = {"cache_salt": "t"} if name == "salted" else {}
            bodies += [{"prompt": [*start, n, 7], "max_tokens": 2} | salt for n in range(4)]
            assert send(server, *bodies[-4:])[-1] == len(start)
        Path("log.jsonl").write_text("\n".join(map(json.dumps, bodies)))
        Path("few.jsonl").write_text("\n".join(map(json.dumps, bodies[:4])))
        learned = {each["id"]: each["tokens"] for each in run("learned", "--json").json()}
        before = run("status", "--json").json()
        for words in (local, remote):
            rows = run("verify", "--answers", "--json", *words).json()["answers"]
            assert {each["name"]: each["cached_tokens"] for each in rows} == learned
        found = run("verify", "--answers", "--requests", "log.jsonl", "--json", *remote).json()
        assert (found["ok"], found["requests"]["hits"]) == (True, 12)
        few = run("verify", "--answers", "--requests", "few.jsonl", *remote)
        assert (few.code, "4 of 4 inputs hit" in few.out, "too few" in few.out) == (1, True, True)
        after = run("status", "--json").json()
        assert after == before

    def test_verify_catches_a_wrong_learned_state(self, run, server, store):
        base, url = tokens(40, "base"), ("--url", server.url)
        Path("base.json").write_text(json.dumps({"prompt_token_ids": base}))
        assert run("register", "base.json", *url).code == 0
        with zeroed(store, "base", "attention"):
            asked = send(server, *({"prompt": [*base, *tokens(40, 1), n, 7]} for n in range(3)))
            assert asked == [40, 40, 80]
            result = run("verify", "--answers", "--json", *url)
        rows = {each["cached_tokens"]: each["ok"] for each in json.loads(result.out)["answers"]}
        assert (result.code, rows) == (1, {40: False, 80: False})

    def test_the_example_client_takes_an_api_key(self, run, server, monkeypatch):
        words = [sys.executable, CLASSIFY, server.url]
        assert "20 requests had" in subprocess.check_output(words, text=True)
        monkeypatch.delenv("VLLM_API_KEY")
        refused = subprocess.run(words, capture_output=True, text=True).stderr
        assert ("VLLM_API_KEY" in refused, "Traceback" in refused) == (True, False)


class TestTemplatesOfCheckers:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, store):
        """One server has three templates: a request's tools, or its system text, choose."""
        effort = (CASES / "agents" / "effort-first.jinja").read_text()
        guard, last = ((CHECKERS / f"{n}.jinja").read_text() for n in ("guard", "rules-last"))
        (template := store.path.parent / "all.jinja").write_text(
            f"{{% if tools %}}{effort}{{% elif messages[0].role == 'system' %}}{last}"
            f"{{% else %}}{guard}{{% endif %}}"
        )
        words = [*SERVE, miniature("qwen3.5-small"), "--store", store.path, *VLLM_ARGS]
        words += ["--chat-template", template, "--chat-template-content-format", "string"]
        words += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
        with Server(words, store.path.parent / "log", api_key=KEY) as started:
            yield started

    def test_turns_after_the_input_stay_in_the_render(self, run, server):
        (built,) = run("register", CHECKERS / "guard-reply.json", "--json").json()
        assert send(server, *lines("guard-reply-request.json")) == [built["tokens"]] == [103]

    def test_another_librarys_placeholders_mark_a_question_and_its_reply(self, run, server):
        (built,) = run("register", REAL / "reply-placeholders.json", "--json").json()
        assert send(server, *real("reply-request.json")) == [built["tokens"]] == [103]
        assert "ends with the assistant's reply" in built["serves"]["turn"]

    def test_apply_says_nothing_of_an_unchanged_prompt(self, run):
        file = CHECKERS / "guard-reply.json"
        Path("prefixstore.toml").write_text(f'[[prompt]]\nfile = "{file}"\n')
        assert "stops at token 103" in run("apply").out
        assert run("apply").out == "The store matches the manifest.\n"

    @pytest.mark.parametrize("reply", [[], [{"role": "assistant", "content": "Ask Ada."}]])
    def test_text_that_only_the_template_has_is_suggested(self, run, server, reply):
        bodies = [{"messages": e["messages"] + reply} for e in lines("guard-questions.jsonl")]
        Path("log.jsonl").write_text("\n".join(map(json.dumps, bodies)))
        (row,) = suggested(run, "log.jsonl")
        messages = json.loads(Path("suggested", row["file"]).read_text())["messages"]
        assert [each["content"] for each in messages] == ["{{input}}"] * (1 + len(reply))
        assert send(server, *bodies) == [row["tokens"]] * 4 == [103] * 4

    def test_text_after_the_input_is_warned_of_and_not_suggested(self, run):
        warning = "writes this text after the input"
        assert warning in run("register", CHECKERS / "rules.txt").err
        result = run("suggest", CHECKERS / "rules-last.jsonl")
        assert (warning in result.err, result.out[:9]) == (True, "No prefix")

    def test_suggest_uses_the_running_servers_arguments(self, run, server):
        log = CASES / "agents" / "tool-order.jsonl"
        assert suggested(run, log) == []  # this template writes the tools first, and they vary
        bodies = [*map(json.loads, log.read_text().splitlines())]
        bodies = [each | {"tools": bodies[0]["tools"]} for each in bodies]
        Path("log.jsonl").write_text("\n".join(map(json.dumps, bodies)))
        (row,) = suggested(run, "log.jsonl")
        assert "all.jinja" in Path("suggested/prefixstore.toml").read_text()
        assert send(server, *bodies) == [row["tokens"]] * 5
