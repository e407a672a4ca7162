"""The rarer flags, on one server: an untested vLLM with an adapter."""

import json

import psutil
import pytest

from commands import command
from engines import make_adapter, tokens, zeroed
from miniatures import miniature
from prefixstore.store.store import Store
from servers import SERVE, VLLM_ARGS, Server

pytestmark = pytest.mark.engine
REQUEST = tokens(50, "flags")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("flags")


@pytest.fixture(scope="module")
def run(folder):
    return lambda *words: command(*words, "--store", folder / "store", cwd=folder)


@pytest.fixture(scope="module")
def server(folder):
    """Its model and vLLM arguments come from the manifest that it follows."""
    adapter = make_adapter(folder / "tuned", 1)
    vllm_args = [*VLLM_ARGS, "--enable-lora", "--max-lora-rank", "8"]
    vllm_args += ["--lora-modules", f"tuned={adapter}"]
    (folder / "p.json").write_text(json.dumps({"prompt_token_ids": REQUEST[:40]}))
    (folder / "prefixstore.toml").write_text(
        f'model = "{miniature("qwen3.5-small")}"\nvllm_args = {vllm_args}\nlearn = true\n'
        '[[prompt]]\nfile = "p.json"\n'
    )
    words = [*SERVE, "--store", folder / "store", "--follow", folder / "prefixstore.toml"]
    words += ["--trust-settings", "--no-learn", "--untested-vllm", "fatal"]
    env = {"LANE_VLLM_VERSION": "0.32.0+vendor.1"}
    with Server(words, folder / "log", env) as started:
        yield started


def test_an_untested_vllm_that_passes_its_proof_serves_hits(server):
    assert server.ask(REQUEST).cached == 40
    assert server.log.count("Hits agree with cold prefills") == 1


def test_no_learn_beats_the_manifest(server, run):
    assert run("learned").refused("--learn")


def test_adapter_pin_and_force(server, run):
    words = ["register", "p.json", "--name", "for tuned", "--adapter", "tuned", "--pin", "--json"]
    assert server.ask(REQUEST, model="tuned").cached == 0
    (first,) = run(*words).json()
    assert (first["built"], first["pin"], first["adapter"]) == (True, True, "tuned")
    assert server.ask(REQUEST, model="tuned").cached == 40
    assert not run(*words).json()[0]["built"]
    assert run(*words, "--force").json()[0]["built"]


def test_tolerance_decides_what_verify_lets_pass(server, run, folder):
    with zeroed(Store(folder / "store"), "p", "recurrent"):
        assert run("verify", "--answers").code == 1
        assert run("verify", "--answers", "--tolerance", "1000").code == 0


def test_serve_exits_with_an_error_when_its_engine_dies(store, tmp_path):
    words = [*SERVE, miniature("llama"), "--store", store.path, *VLLM_ARGS]
    with Server(words, tmp_path / "log") as server:
        family = psutil.Process(server.process.pid).children(recursive=True)
        next(each for each in family if "EngineCore" in each.cmdline()[0]).kill()
        assert server.process.wait(120) == 1
