"""The commands that need no engine, and the errors that come before one is started."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main

import prefixstore
from commands import command
from prefixstore.common import arguments, identity
from prefixstore.common.errors import UnsupportedError
from prefixstore.common.options import ConnectorOptions
from prefixstore.common.versions import is_tested
from prefixstore.server.launch.serve import local_urls
from prefixstore.store.records import Settings, digest
from prefixstore_cli.main import app
from reference import command_reference
from s3 import free_ports
from scripted import Scripted
from stores import engine, put, texts

ROOT = Path(__file__).parent.parent.parent
PROMPT = ROOT / "examples" / "intent.txt"


@pytest.fixture
def filled(store, monkeypatch):
    settings = Settings("model", fingerprint=engine().id, renderer=digest(b""))
    put(store, "[red]one", "x" * 40 + "\x1b[2J", settings=settings, pin=True)
    monkeypatch.setenv("PREFIXSTORE_STORE", str(store.path))
    return store


def test_list_show_and_remove(filled, cli):
    (listed,) = cli("list", "--json").json()
    assert listed == {
        "name": "[red]one",
        "tokens": 44,
        "stock_tokens": 32,
        "bytes": 3192,
        "pin": True,
        "common": False,
        "adapter": None,
    }
    assert cli("list").out.splitlines()[1].split() == [
        "[red]one",
        "44",
        "32",
        "3.1",
        "KiB",
        "pinned",
    ]
    assert "x\\x1b[2J" in cli("show", "[red]one").out
    assert cli("show", "[red]one", "--json").json()["source"]["prompt"].endswith("\x1b[2J")
    assert cli("remove", "[red]one", "two").refused("'two'", "prefixstore list")
    assert cli("remove", "[red]one").code == 0
    assert cli("list", "--json").json() == []


def test_config_prints_the_connector_setting_alone(filled, cli):
    assert cli("config").json() == {
        "kv_connector": "PrefixStoreConnector",
        "kv_connector_module_path": "prefixstore.connector",
        "kv_role": "kv_producer",
        "kv_connector_extra_config": {"store": str(filled.path)},
    }
    extra = cli("config", "--device-budget", "2GiB", "--host-budget", "5MB").json()
    assert ConnectorOptions.parse(extra["kv_connector_extra_config"]) == ConnectorOptions(
        filled.path, 2**31, 5_000_000
    )
    assert cli("config", "--host-budget", "-1").refused("not a size", code=2)


def test_config_args_withholds_the_worker_class_on_an_untested_vllm(filled, cli, monkeypatch):
    assert "--worker-cls" in cli("config", "--args").out
    monkeypatch.setattr("prefixstore.server.launch.vllm_flags.installed_vllm", lambda: "9.0.0")
    assert "--worker-cls" not in cli("config", "--args").out


@pytest.mark.parametrize(("setting", "has_middleware"), [("0", True), ("auto", True), ("1", False)])
def test_config_args_leaves_out_the_middleware_only_for_rust(
    filled, cli, monkeypatch, setting, has_middleware
):
    monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", setting)
    assert ("--middleware" in cli("config", "--args").out) == has_middleware


@pytest.mark.parametrize(
    "words", [["list"], ["show", "[red]one"], ["remove", "[red]one"], ["config"], ["--version"]]
)
def test_quick_commands_import_nothing_heavy(filled, words):
    done = command(*words, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.err.splitlines()}
    assert done.code == 0
    assert "lmdb" in imported
    assert not imported & {
        "torch",
        "vllm",
        "triton",
        "numpy",
        "httpx",
        "huggingface_hub",
        "obstore",
    }


def test_bad_input_is_refused_and_the_store_is_unchanged(filled, cli, tmp_path):
    before = filled.folder.data.read_bytes()
    (tmp_path / "empty.txt").touch()
    assert cli("register", tmp_path / "absent.txt").refused("absent.txt does not exist")
    assert cli("register", PROMPT, tmp_path / "empty.txt").refused("empty.txt is empty")
    assert cli("register", PROMPT, "--model", tmp_path).refused("no config.json")
    assert cli("register", PROMPT, PROMPT, "--name", "x").refused("2 files", code=2)
    assert cli("register", PROMPT, "--url", "localhost").refused("http://", code=2)
    closed = f"http://127.0.0.1:{free_ports(1)[0]}"
    assert cli("register", PROMPT, "--url", closed).refused("No answer")
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    for words in (["register", PROMPT, "--model"], ["serve"]):
        assert command(*words, "nobody/nothing", env=offline).refused(
            "'nobody/nothing'", "Check the name"
        )
    assert filled.folder.data.read_bytes() == before


def test_a_folder_that_is_not_a_store_is_left_alone(tmp_path, cli):
    (tmp_path / "thesis.tex").touch()
    for words in (
        ["list"],
        ["config"],
        ["register", PROMPT],
        ["serve", "m"],
        ["gc"],
        ["pull", "x"],
    ):
        assert cli(*words, "--store", tmp_path).refused("is not a store")
    assert cli("list", "--store", tmp_path / "thesis.tex").refused("not a folder")
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


def test_a_first_register_that_fails_creates_nothing(store, cli):
    assert cli("register", PROMPT, "--store", store.path).refused("--model")
    assert not store.path.exists()


def test_standard_input_needs_a_name(filled):
    assert command("register", "-", input="text").refused("--name", code=2)
    assert command("register", "-", "--name", "x", input="").refused("standard input is empty")


def test_register_does_not_load_a_second_model_beside_a_server(filled, cli):
    Scripted(filled)
    assert cli("register", PROMPT).refused("server is running", "--url", "--own-engine")


def test_serve_goes_on_after_a_failed_pull_only_if_it_has_something_to_serve(filled, cli, tmp_path):
    words = ["serve", tmp_path, "--pull", tmp_path / "no bundle"]
    assert cli(*words).refused("serving what the store holds", "no config.json")
    assert "no config.json" not in cli(*words, "--store", tmp_path / "empty").err


def test_apply_checks_without_changing_anything(filled, cli, tmp_path):
    (tmp_path / "a.txt").write_text("new")
    (manifest := tmp_path / "m.toml").write_text('model = "model"\n[[prompt]]\nfile = "a.txt"')
    planned = cli("apply", manifest, "--dry-run", "--prune", "--json").json()
    assert (planned["add"], planned["remove"], planned["settings"]) == (["a"], ["[red]one"], False)
    assert cli("apply", manifest, "--check").code == 1
    assert list(texts(filled)) == ["[red]one"]


def test_every_command_has_an_example_and_the_reference_is_current(cli):
    for name in typer.main.get_command(app).commands:
        assert "Example: " in cli(name, "--help").out
    assert (ROOT / "docs" / "commands.md").read_text() == command_reference()


def test_the_public_python_names():
    assert sorted(prefixstore.__all__) == [
        "Explanation",
        "Kept",
        "LearnedInfo",
        "PrefixStore",
        "PrefixStoreError",
        "PromptInfo",
        "Registered",
        "Savings",
    ]
    assert all(getattr(prefixstore, name) for name in prefixstore.__all__)


def test_only_releases_in_the_range_count_as_tested():
    assert all(map(is_tested, ["0.30.0", "0.32.0+cpu", "0.36.1", "0.35.0.post1+cu129"]))
    untested = [
        "0.29.0",
        "0.37.0",
        "0.35.1rc1",
        "0.35.1.dev9+gabc",
        "0.32.0+rhaiv.13",
        "0.1.dev2",
        "dev",
    ]
    assert not any(map(is_tested, untested))


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["--grpc", "--follow", "s3://bucket/x"], "--grpc"),
        (["--grpc", "--admin-port", "9"], "--grpc"),
        (["--headless", "--admin-port", "9"], "prefixstore attach"),
        (["--port", "9", "--admin-port", "9"], "another --admin-port"),
        (["--no-learn", "--learn-budget", "1GiB"], "Add --learn"),
        (["--untested-vllm", "maybe"], "untested_vllm"),
        (["--trust-settings"], "--pull"),
    ],
)
def test_serve_refuses_what_cannot_work_by_name(filled, cli, tmp_path, words, named):
    (tmp_path / "config.json").touch()
    assert cli("serve", tmp_path, *words).refused(named, code=2)


def test_config_leaves_the_middleware_out_behind_the_rust_front_end(filled, cli, monkeypatch):
    assert "--middleware" in cli("config", "--args").out
    monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", "1")
    assert "--middleware" not in cli("config", "--args").out


def test_secrets_are_not_remembered_and_paths_are_made_absolute(tmp_path):
    (tmp_path / "lora").mkdir()
    given = [
        "--api_key",
        "a",
        "b",
        "-tp",
        "2",
        "--hf-token=c",
        "--lora-modules",
        "x=lora",
        "--seed",
        "-1",
    ]
    kept = Settings(vllm_args=arguments.anchored(given, tmp_path)).without_secrets()
    assert kept.vllm_args == ("-tp", "2", "--lora-modules", f"x={tmp_path}/lora", "--seed", "-1")
    assert local_urls(["--port=9", "--host", "::"]) == ["http://[::1]:9"]


def test_weights_are_hashed_once_and_again_when_they_change(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (weights := tmp_path / "model.safetensors").write_bytes(b"one")
    first, opened, real_open = identity.content_digest([weights]), [], Path.open
    monkeypatch.setattr(Path, "open", lambda p, *a, **k: opened.append(p) or real_open(p, *a, **k))
    assert identity.content_digest([weights]) == first
    assert weights not in opened

    before = weights.stat()
    while weights.stat().st_ctime_ns == before.st_ctime_ns:
        weights.write_bytes(b"two")
        os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert identity.content_digest([weights]) != first
    with pytest.raises(UnsupportedError, match="changed while vLLM was loading"):
        identity.weights_identities(str(tmp_path), None, before.st_ctime_ns)


def test_the_kubernetes_example_fits_the_schema():
    words = [
        Path(sys.executable).parent / "kubernetes-validate",
        "--strict",
        ROOT / "examples/kubernetes.yaml",
    ]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("passed for") == 3
    assert json.loads((ROOT / "examples/grafana-dashboard.json").read_text())["panels"]
