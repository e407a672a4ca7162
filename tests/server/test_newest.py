"""The main job on the newest vLLM, started as users start it, and the inputs that it refuses."""

import base64
import io
import json
import os
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from cases import SHOP
from commands import command
from engines import FAULT, ROUNDING, tokens, vllm_is_before, zeroed
from miniatures import miniature
from prefixstore.server.launch.process import uses_rust
from prefixstore.store.store import Store
from servers import SERVE, VLLM_ARGS, VLLM_SERVE, Server, cached, conversation

pytestmark = [
    pytest.mark.engine,
    pytest.mark.latest,
    pytest.mark.skipif(vllm_is_before(36), reason="needs vLLM 0.36 or later"),
]
HAS_RUST = any(Path(find_spec("vllm").origin).parent.glob("vllm-rs*"))
MODEL, SYSTEM, REQUEST = "qwen3.5-vision", SHOP[:300], tokens(70, "newest")
ARGS = [*VLLM_ARGS, "--max-num-seqs", "8", "--limit-mm-per-prompt", '{"image": 1, "video": 0}']
AS_IN_COMPOSE_FILES = {
    "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
    "VLLM_USE_RUST_FRONTEND": "auto",
}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("newest")
    (prompts := folder / "prompts").mkdir()
    (prompts / "ids.json").write_text(json.dumps({"prompt_token_ids": REQUEST[:60]}))
    (prompts / "shop.txt").write_text(SYSTEM)
    words = ["register", prompts, "--store", folder / "store", "--model", miniature(MODEL)]
    done = command(*words, "--", *ARGS, env=os.environ | AS_IN_COMPOSE_FILES)
    assert done.code == 0, done.err
    return Store(folder / "store")


def assert_hits_at_once(server, store):
    hit, cold = server.ask(REQUEST, max_tokens=1), server.ask(REQUEST, max_tokens=1, cache_salt="c")
    assert (hit.cached, cold.cached) == (60, 0)
    assert hit.distance(cold) < ROUNDING
    with zeroed(store, "ids", "recurrent"):
        assert server.ask(REQUEST, max_tokens=1).distance(cold) > FAULT


def assert_clients_may_send_no_more_than_on_stock(server):
    usual = server.chat(SYSTEM, "Hi")["usage"]["prompt_tokens"]
    swapped = server.chat(SYSTEM, "Hi", kv_transfer_params={"prompt_token_ids": [5, 6, 7]})
    assert swapped["usage"]["prompt_tokens"] == usual
    shift = {"do_remote_prefill": True, "mrope_position_delta": 50}
    hit = server.ask(REQUEST, max_tokens=1)
    assert server.ask(REQUEST, max_tokens=1, kv_transfer_params=shift).same(hit)

    torch.save(torch.zeros(3, 5), file := io.BytesIO())
    image = {"type": "image_embeds", "image_embeds": base64.b64encode(file.getvalue()).decode()}
    refused = server.http.post("/v1/chat/completions", json={"messages": conversation("", [image])})
    assert refused.is_client_error
    no_object = {"prompt": REQUEST, "max_tokens": 1, "vllm_xargs": {"kv_transfer_params": "text"}}
    server.http.post("/v1/completions", json=no_object)
    assert server.ask(REQUEST, max_tokens=1).cached == 60
    return refused.text


def assert_decisions_hit(server, store, folder):
    question = {"type": "predicate", "instructions": "Is it urgent?"}
    body = {
        "model": str(miniature(MODEL)),
        "input": SYSTEM + "\n{{input}}",
        "questions": [question],
    }
    (file := folder / "decision.json").write_text(json.dumps(body))
    (built,) = command("register", file, "--store", store.path, "--json").json()
    body["input"] = SYSTEM + "\nNo heating."
    usage = server.post("/v1/decisions", **body)["usage"]
    assert usage["input_tokens_details"]["cached_tokens"] == built["tokens"] > 50
    file.write_text(json.dumps(body))
    checked = command("verify", "--answers", "--requests", file, "--store", store.path, "--json")
    assert json.loads(checked.out)["requests"]["hits"] == 1


def test_serve_with_the_environment_of_a_compose_file_and_a_full_queue(store, tmp_path):
    words = [*SERVE, "--store", store.path, "--max-num-queued-reqs", "2"]
    with Server(words, tmp_path / "log", AS_IN_COMPOSE_FILES) as server:
        assert cached(server.chat(SYSTEM, "Hi")) > 50
        assert_hits_at_once(server, store)
        assert "untested" not in server.log
        assert "prefixstore: built" not in server.log
        assert server.metric("vllm:prefixstore_hits_total", "prompt")["shop"]  # so it is Python

        assert_decisions_hit(server, store, tmp_path)

        # A wave of builds is larger than the queue.
        (prompts := tmp_path / "prompts").mkdir()
        for number in range(6):
            body = {"prompt_token_ids": tokens(20, number)}
            (prompts / f"{number}.json").write_text(json.dumps(body))
        built = command("register", prompts, "--store", store.path, "--json").json()
        assert [each["built"] for each in built] == [True] * 6
        assert server.metric("vllm:admission_rejections_total", "reason")
        assert server.ask(tokens(21, 5), max_tokens=1).cached == 20


@pytest.mark.parametrize("front_end", ["python", "rust"])
def test_the_connector_alone_hits_and_opens_no_door_even_as_kv_both(store, tmp_path, front_end):
    if front_end == "rust" and not HAS_RUST:
        pytest.skip("this build of vLLM has no Rust front end")
    config = command("config", "--store", store.path).json() | {"kv_role": "kv_both"}
    words = [*VLLM_SERVE, miniature(MODEL), *ARGS, "--kv-transfer-config", json.dumps(config)]
    env = {"VLLM_USE_RUST_FRONTEND": str(int(front_end == "rust"))}
    with Server([*words, "--enable-prompt-tokens-details"], tmp_path / "log", env) as server:
        assert_hits_at_once(server, store)
        refusal = assert_clients_may_send_no_more_than_on_stock(server)
        assert front_end == "rust" or "--enable-mm-embeds" in refusal
        assert server.log.count("has been turned off again") == 1


@pytest.mark.skipif(not HAS_RUST, reason="this build of vLLM has no Rust front end")
def test_under_auto_a_text_model_keeps_the_rust_front_end_that_vllm_chooses(monkeypatch):
    monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", "auto")
    monkeypatch.setenv("VLLM_PLUGINS", "")  # to official vLLM, the cpu lane's are a stranger's
    assert uses_rust(str(miniature("llama")), VLLM_ARGS)
