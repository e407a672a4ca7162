"""The main job, following and learning behind vLLM's Rust front end."""

import json
import os
from importlib.util import find_spec
from pathlib import Path

import pytest

from cases import CASES, SHOP, chat
from commands import command
from engines import FAULT, ROUNDING, tokens, zeroed
from miniatures import miniature
from prefixstore.store.store import Store
from servers import SERVE, VLLM_ARGS, AdminPort, Server, cached

HAS_RUST = any(Path(find_spec("vllm").origin).parent.glob("vllm-rs*"))
pytestmark = [
    pytest.mark.engine,
    pytest.mark.latest,
    pytest.mark.skipif(not HAS_RUST, reason="this build of vLLM has no Rust front end"),
]
RUST = {"VLLM_USE_RUST_FRONTEND": "1", "PREFIXSTORE_ADMIN_KEY": "key"}
FIRST, EDITED, REGISTERED = (f"{word}. {SHOP[:200]}" for word in ("First", "Edited", "Registered"))
REQUEST = tokens(70, "rust")
ADMIN = AdminPort()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("rust")


@pytest.fixture(scope="module")
def run(folder):
    return lambda *words: command(*words, "--store", folder / "store", env=os.environ | RUST)


@pytest.fixture(scope="module")
def server(folder, run):
    (prompts := folder / "prompts").mkdir()
    (prompts / "ids.json").write_text(json.dumps({"prompt_token_ids": REQUEST[:60]}))
    (prompts / "registered.txt").write_text(REGISTERED)
    vllm_args = [*VLLM_ARGS, "--language-model-only", "--max-num-seqs", "8"]
    words = ["register", prompts, "--store", folder / "store", "--model"]
    done = command(*words, miniature("qwen3.5-small"), "--", *vllm_args, env=os.environ | RUST)
    assert done.code == 0, done.err

    (folder / "shop.txt").write_text(FIRST)
    (folder / "prefixstore.toml").write_text('[[prompt]]\nfile = "shop.txt"\n')
    words = [*SERVE, "--store", folder / "store", "--learn", *ADMIN.flag]
    words += ["--follow", folder / "prefixstore.toml", "--follow-interval", "0.5"]
    with Server(words, folder / "log", RUST, api_key="secret") as started:
        started.wait_for(ADMIN.is_ready)
        yield started


def test_what_was_registered_hits_at_once_and_agrees_with_a_cold_answer(server, folder):
    assert server.http.get("/v1/models").json()["data"][0]["owned_by"] == "vllm-frontend-rs"
    assert cached(server.chat(REGISTERED, "Hi")) > 50
    assert "built 'registered'" not in server.log
    assert "cannot reach" not in server.log
    hit, cold = server.ask(REQUEST), server.ask(REQUEST, cache_salt="cold")
    assert (hit.cached, cold.cached) == (60, 0)
    assert hit.distance(cold) < ROUNDING
    with zeroed(Store(folder / "store"), "ids", "recurrent"):
        assert server.ask(REQUEST).distance(cold) > FAULT


def test_it_follows_an_edit_and_its_metrics_say_so(server, folder):
    length = cached(server.chat(FIRST, "Hi"))
    assert length > 50
    assert ADMIN.metric("vllm:prefixstore_tokens_saved_total", "prompt")["shop"] == length
    (folder / "shop.txt").write_text(EDITED)

    def hits_the_prompt(system):
        """Its cached tokens would not tell, as this server also learns."""
        before = ADMIN.metric("vllm:prefixstore_tokens_saved_total", "prompt")["shop"]
        server.chat(system, "Hi")
        return ADMIN.metric("vllm:prefixstore_tokens_saved_total", "prompt")["shop"] > before + 50

    server.wait_for(lambda: hits_the_prompt(EDITED))
    assert not hits_the_prompt(FIRST)
    server.wait_for(lambda: ADMIN.metric("vllm:prefixstore_follow_up", "none"))


def test_it_learns_and_keeps(server, run):
    prefix = tokens(48, "learned")
    assert [server.ask([*prefix, n], cache_salt="a").cached for n in range(3)] == [0, 0, 48]
    assert ADMIN.metric("vllm:prefixstore_hits_total", "prompt")["(learned)"] >= 1
    status = run("status", "--url", server.url, "--api-key", "secret", "--json").json()
    assert status["saved_by_prefixstore"] + status["built"] >= 48
    (salted,) = (each["id"] for each in run("learned", "--json").json() if each["salted"])
    assert run("keep", salted, "--common", "--url", ADMIN.url, "--json").json()[0]["tokens"] == 48
    assert server.ask([*prefix, 9], cache_salt="another").cached == 48


def test_live_commands_work_and_a_route_that_it_lacks_is_no_error(server, run, folder):
    key = ["--api-key", "secret", "--json"]
    (built,) = run("register", CASES / "prompts/anthropic.json", *key).json()
    assert cached(server.chat(SHOP, "Hi")) == built["tokens"] > 100
    assert run("explain", json.dumps(chat(SHOP)), *key).json()["tokens_saved"] == built["tokens"]
    # `verify` asks about every prompt, which is slow with Triton interpreted. So it gets fewer.
    run("remove", "ids", "registered")
    checked = {each["name"]: each for each in run("verify", "--answers", *key).json()["answers"]}
    assert run("register", folder / "prompts", *key).code == 0
    assert checked["anthropic"]["cached_tokens"] == built["tokens"]
