"""Register, serve and hit, through the command line and HTTP."""

import json
import os
import signal
from pathlib import Path

import pytest

import cases
from commands import command
from engines import FAULT, ROUNDING, SHORTEST, Engine, tokens, zeroed
from miniatures import miniature
from prefixstore.protocol.tickets import cold_salt
from prefixstore.store.store import Store
from servers import SERVE, VLLM_ARGS, VLLM_SERVE, Server, cached, conversation, engine_has_begun

pytestmark = pytest.mark.engine
MODEL, B = "qwen3.5", 640
INTENT = Path(__file__).parent.parent.parent / "examples" / "intent.txt"
# registered tokens: the tokens of the state
LENGTHS = {455: 455, 528: 528, 573: 573, 955: 955}
EDGES = {SHORTEST: SHORTEST, B - 1: B - 1, B: B - 1, B + 1: B + 1, 2 * B: 2 * B - 1}
CASES = [(length, 24) for length in LENGTHS]
CASES += [(length, new) for length, state in EDGES.items() for new in (1, B - state % B + 5)]


def request(length, new):
    return tokens(length, length) + tokens(new, "suffix")


@pytest.fixture(scope="module")
def registered(tmp_path_factory):
    folder = tmp_path_factory.mktemp("main")
    (folder / "prompts").mkdir()
    for length in LENGTHS | EDGES:
        body = {"prompt_token_ids": tokens(length, length)}
        (folder / "prompts" / f"{length}.json").write_text(json.dumps(body))
    words = ["register", folder / "prompts", INTENT, "--common", "--store", folder / "store"]
    return Store(folder / "store"), command(*words, "--model", miniature(MODEL), "--", *VLLM_ARGS)


@pytest.fixture(scope="module")
def oracle():
    """Stock vLLM's answers, each from a cold prefill that pauses where the state ends."""
    with Engine(MODEL) as stock:
        return {case: stock.cold(request(*case), (LENGTHS | EDGES)[case[0]]) for case in CASES}


def test_register_loads_the_model_once_and_reports_each_prompt(registered):
    _, result = registered
    assert result.code == 0, result.err
    assert result.err.count("Loading") == 1
    assert "Building states: 10 of 10" in result.err
    rows = {line.split()[0]: line.split()[1:] for line in result.out.splitlines()}
    assert rows["455"] == ["455", "0", "557.5", "KiB", "built,", "common"]
    assert rows["955"][:2] == ["955", "640"]


def test_an_unchanged_prompt_costs_no_model_load(registered):
    store, _ = registered
    again = command(
        "register", "-", "--name", "intent", "--store", store.path, input=INTENT.read_text()
    )
    assert (again.code, again.err) == (0, "")
    assert "unchanged" in again.out


def test_a_prompt_longer_than_the_model_allows_leaves_the_store_unchanged(registered, tmp_path):
    store, _ = registered
    (tmp_path / "fine.txt").write_text("Fine.")
    (tmp_path / "long.txt").write_text("word " * 3000)
    before = store.folder.data.read_bytes()
    assert command("register", tmp_path, "--store", store.path).refused("'long'", "--max-model-len")
    assert store.folder.data.read_bytes() == before


def test_a_mistyped_vllm_argument_is_a_short_error(registered):
    store, _ = registered
    result = command("register", INTENT, "--store", store.path, "--", "--max-modle-len", "9")
    assert result.refused("--max-modle-len", code=2)


class TestServe:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, registered, oracle):
        store, _ = registered
        separate_workers = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "LANE_FORK": ""}
        with Server(
            [*SERVE, "--store", store.path], store.path.parent / "log", separate_workers
        ) as it:
            yield it
            assert it.stop(signal.SIGINT) == []
            assert it.process.returncode == 0

    @pytest.mark.parametrize(("length", "new"), CASES)
    def test_a_first_request_is_cached_exactly_and_bit_identical(self, server, oracle, length, new):
        # The salt keeps one edge case out of what another left in vLLM's own cache.
        answer = server.ask(request(length, new), cache_salt=None if new == 24 else f"{new}")
        assert answer.cached == (LENGTHS | EDGES)[length]
        assert answer.same(oracle[length, new])

    def test_what_vllm_caches_after_a_hit_is_right_for_the_next_request(self, server):
        server.ask(request(455, 400), cache_salt="next")
        follower = request(455, 200)
        answer = server.ask(follower, cache_salt="next")
        assert answer.cached == B
        assert answer.distance(server.ask(follower, cache_salt=cold_salt())) < ROUNDING

    @pytest.mark.parametrize("kind", ["recurrent", "attention"])
    def test_a_zeroed_state_fails_that_comparison(self, server, registered, oracle, kind):
        with zeroed(registered[0], "455", kind):
            answer = server.ask(request(455, 24))
        assert answer.cached == 455
        assert answer.distance(oracle[455, 24]) > FAULT

    def test_classification_as_clients_do_it(self, server, registered):
        listed = command("list", "--json", "--store", registered[0].path).json()
        (length,) = (each["tokens"] for each in listed if each["name"] == "intent")
        system, labels = INTENT.read_text(), ["order_status", "refund_status", "other"]
        choice = server.chat(
            system, "Hello", structured_outputs={"choice": labels}, max_tokens=9, n=2, temperature=1
        )
        assert cached(choice) == length
        assert [each["message"]["content"] in labels for each in choice["choices"]] == [True, True]

        whole = server.chat(system, "Hello", max_tokens=4, logprobs=True)
        body = {"messages": conversation(system, "Hello"), "max_tokens": 4, "temperature": 0}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        lines = server.http.post("/v1/chat/completions", json=body).text.split("\n\n")
        *pieces, usage = (json.loads(line[6:]) for line in lines if line.startswith("data: {"))
        assert cached(usage) == cached(whole) == length
        streamed = "".join(piece["choices"][0]["delta"]["content"] for piece in pieces)
        assert streamed == whole["choices"][0]["message"]["content"]

    def test_verify_answers_passes_right_states_and_catches_a_wrong_one(self, server, registered):
        store, _ = registered
        with zeroed(store, "528", "recurrent"):
            result = command("verify", "--answers", "--json", "--store", store.path)
        found = {each["name"]: each for each in json.loads(result.out)["answers"]}
        assert result.code == 1
        assert [name for name, each in found.items() if not each["ok"]] == ["528"]
        assert found["455"]["cached_tokens"] == 455
        assert found["455"]["max_logprob_difference"] < ROUNDING

    def test_it_builds_nothing_that_register_built(self, server):
        assert " prompts ready, 0 stale; block size 640" in server.log
        assert "prefixstore: built" not in server.log


def test_sigterm_while_the_model_loads_leaves_no_process(registered, tmp_path):
    server = Server([*SERVE, "--store", registered[0].path], tmp_path / "log")
    server.wait_for(lambda: engine_has_begun(server.process))
    assert server.stop(signal.SIGTERM) == []
    assert server.process.returncode == 0


def test_plain_vllm_serve_hits_at_once_and_builds_for_register_with_its_key(
    registered, oracle, tmp_path
):
    store, _ = registered
    config = command("config", "--store", store.path).out
    words = [*VLLM_SERVE, miniature(MODEL), *VLLM_ARGS, "--kv-transfer-config", config]
    words += ["--enable-prompt-tokens-details", "--no-enable-prefix-caching"]
    words += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    with Server(words, tmp_path / "log", api_key="secret") as server:
        answer = server.ask(request(455, 24))
        assert answer.cached == 455
        assert answer.same(oracle[455, 24])

        tools = [{"type": "function", "function": {"name": "label"}}]
        body = {"messages": conversation("Be brief.", "Text: {{input}}"), "tools": tools}
        (file := tmp_path / "live.json").write_text(json.dumps(body | {"reasoning_effort": "low"}))
        live = ["register", file, "--json", "--store", store.path]
        assert command(*live).refused("server is running", "--url")
        assert command(*live, "--url", server.url).refused("API key")
        keyed = os.environ | {"VLLM_API_KEY": "secret"}
        Store(tmp_path / "other").folder.create()
        elsewhere = command(*live, "--url", server.url, "--store", tmp_path / "other", env=keyed)
        assert elsewhere.refused("does not share")
        (built,) = command(*live, "--url", f"{server.url}/v1", env=keyed).json()
        assert not server.metric("vllm:prefixstore_misses_total", "reason")
        response = server.chat("Be brief.", "Text: hi", tools=tools, reasoning_effort="low")
        assert cached(response) == built["tokens"] > 30

        words = ["--json", "--store", store.path, "--url", server.url]
        (built,) = command(
            "register", cases.CASES / "prompts/anthropic.json", *words, env=keyed
        ).json()
        found = command(
            "explain", cases.CASES / "requests/responses.json", *words, env=keyed
        ).json()
        assert (
            cached(server.chat(cases.SHOP, "Hi")) == built["tokens"] == found["tokens_saved"] > 100
        )
