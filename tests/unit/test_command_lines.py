"""vLLM's command lines, as operators really write them."""

import json

import pytest

from prefixstore.common import arguments
from prefixstore.common.errors import PrefixStoreError
from prefixstore.server.launch.commandline import expanded, launchable, merged
from prefixstore.server.launch.process import _environment, _failure
from prefixstore.server.launch.serve import local_urls
from prefixstore.server.launch.target import Target, connector_arguments
from prefixstore.store.records import Settings


@pytest.fixture
def config(tmp_path):
    def save(text):
        (tmp_path / "c.yaml").write_text(text)
        return ["--config", str(tmp_path / "c.yaml")]

    return save


def test_a_config_file_counts_as_its_flags_and_other_words_beat_it(config):
    words = config(
        "model: m\nport: 9\nhost: '::'\nenforce_eager: true\nhf-overrides: {a: 1}\nx: []"
    )
    assert local_urls(expanded(words)) == ["http://[::1]:9"]
    assert local_urls(expanded(["--por", "7", *words])) == ["http://[::1]:7"]
    assert Target(vllm_args=words).settings(Settings("remembered")).model == "m"
    assert Target(model="given", vllm_args=words).settings(Settings()).model == "given"
    assert expanded([*words, "--no-enforce-eager"])[-3:] == [
        "--hf-overrides",
        '{"a": 1}',
        "--no-enforce-eager",
    ]


def test_a_files_secrets_and_false_keys_stay_in_a_file(config, tmp_path):
    words = launchable(
        "m", config("model: x\napi-key: s\ntrust-remote-code: false\nseed: 1"), tmp_path
    )
    assert words == ["m", "--seed", "1", "--config", str(tmp_path / "vllm.yaml")]
    assert json.loads((tmp_path / "vllm.yaml").read_text()) == {
        "api-key": "s",
        "trust-remote-code": False,
    }


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("api-key: [hunter2", "line 1"),
        ("- a", "not a mapping"),
        (BOMB, "too large"),
        ("a: &a [*a]", "not a --config"),
        ("kv-offloading-size: lots", "--kv-offloading-size"),
        ("kv-offloading-size: 4\nkv-transfer-config: {kv_connector: X}", "would replace"),
        ("kv_transfer_config: {kv_role: kv_both}", "kv_connector"),
    ],
    ids=lambda value: value[:20],
)
def test_a_config_that_cannot_work_is_refused_by_name(config, tmp_path, text, cause):
    from prefixstore.common.options import ConnectorOptions

    with pytest.raises(PrefixStoreError, match=cause) as caught:
        launchable("m", connector_arguments(ConnectorOptions(tmp_path), config(text)), tmp_path)
    assert "hunter2" not in str(caught.value)


@pytest.fixture(scope="module")
def parser():
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser()
    parser.add_argument("--compilation-config", "-cc", type=json.loads)
    return parser


@pytest.mark.slow
@pytest.mark.parametrize(
    "remembered",
    [
        ['--compilation-config={"a": {"x": [1], "y": 1}, "b": "1"}'],
        ["-cc.a.x+", "1", "--compilation_config.a.y", "1", '-cc.b="1"'],
    ],
)
@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (["-cc", '{"b": 2}'], {"b": 2}),
        (["--compilation-conf", '{"b": 2}'], {"b": 2}),
        (["-cc.a.x=[2]"], {"a": {"x": [2], "y": 1}, "b": "1"}),
        (["--compilation_config.a", "2"], {"a": 2, "b": "1"}),
    ],
)
def test_given_arguments_beat_remembered_ones_in_vllms_own_parser(
    parser, remembered, given, expected
):
    assert parser.parse_args(merged(remembered, given)).compilation_config == expected


def test_paths_are_anchored_in_any_flag_and_words_are_not(tmp_path):
    for name in ("fp8", "vllm", "draft", "log.json"):
        (tmp_path / name).touch()
    words = ["-q", "fp8", "--generation-config", "vllm", "--served-model-name", "draft"]
    assert arguments.anchored(words, tmp_path) == tuple(words)
    given = ["--log-config-file=log.json", "-sc.model", "draft", "--download-dir", "new"]
    given += ["--lora-modules", '{"name": "draft", "path": "draft"}', "--novel", "./draft"]
    found = " ".join(arguments.anchored(given, tmp_path)).replace(str(tmp_path), "BASE")
    assert found == (
        "--log-config-file BASE/log.json -sc.model BASE/draft --download-dir BASE/new "
        '--lora-modules {"name": "draft", "path": "BASE/draft"} --novel BASE/draft'
    )


def test_a_dead_engines_own_error_is_shown(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (tmp_path / "log").write_text(
        "(EngineCore pid=2) ERROR [core.py:1] IndexError: index 9 is out of bounds\n"
        "(APIServer pid=1) ERROR [llm.py:1] vllm.v1.engine.exceptions.EngineDeadError: See above.\n"
        "(APIServer pid=1) asyncio.exceptions.CancelledError: later\n"
    )
    assert "index 9 is out of bounds" in str(_failure(tmp_path / "log"))


NIXL = {"kv_connector": "NixlConnector", "kv_role": "kv_consumer"}


@pytest.mark.parametrize(
    ("words", "other"),
    [
        (["--kv-transfer-config", json.dumps(NIXL | {"engine_id": "x"})], NIXL),
        ([f"--kv_transfer_config.{key}={value}" for key, value in NIXL.items()], NIXL),
        (
            ["--kv-offloading-size", "1.5", "--kv-offloading-backend=native"],
            {
                "kv_connector": "OffloadingConnector",
                "kv_role": "kv_both",
                "kv_connector_extra_config": {"cpu_bytes_to_use": 3 * 2**29},
            },
        ),
        (
            ["--kv-offloading-size=4", "--kv-offloading-backend", "lmcache"],
            {"kv_connector": "LMCacheMPConnector", "kv_role": "kv_both"},
        ),
    ],
)
def test_a_recipes_own_connector_runs_beside_ours(tmp_path, words, other):
    from prefixstore.common.options import ConnectorOptions

    line = connector_arguments(ConnectorOptions(tmp_path), ["--seed", "1", *words])
    assert line[:3] == ["--seed", "1", "--kv-transfer-config"]
    config = json.loads(line[3])
    assert config["kv_connector_module_path"] == "prefixstore.connector"
    ours, theirs = config["kv_connector_extra_config"]["connectors"]
    assert (ours["kv_connector"], theirs) == ("PrefixStoreConnector", other)


@pytest.mark.parametrize(
    ("words", "name"),
    [
        ([], "PYTORCH_ALLOC_CONF"),
        (["--kv-transfer-config", json.dumps(NIXL)], "PYTORCH_CUDA_ALLOC_CONF"),
    ],
)
def test_expandable_segments_pass_vllms_check_only_if_ours_is_alone(tmp_path, words, name):
    from prefixstore.common.options import ConnectorOptions

    line = connector_arguments(ConnectorOptions(tmp_path), words)
    env = _environment(line, {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})
    assert {key: value for key, value in env.items() if "ALLOC" in key} == {
        name: "expandable_segments:True"
    }


@pytest.mark.parametrize(
    ("version", "given", "reserved"),
    [
        ("0.36.0", {}, None),
        ("0.36.0+cu130", {}, None),
        ("0.36.0+cpu", {}, "1"),
        ("0.36.0", {"VLLM_TARGET_DEVICE": "cpu"}, "1"),
        ("0.36.0+cpu", {"VLLM_CPU_NUM_OF_RESERVED_CPU": "3"}, "3"),
    ],
)
def test_the_variable_for_cpus_stays_out_of_a_gpus_compile_key(
    monkeypatch, version, given, reserved
):
    monkeypatch.setattr("prefixstore.server.launch.process.installed_vllm", lambda: version)
    assert _environment([], given).get("VLLM_CPU_NUM_OF_RESERVED_CPU") == reserved


def test_another_connectors_password_stays_off_the_command_line(config, tmp_path):
    from prefixstore.common.options import ConnectorOptions

    words = config("kv-transfer-config: {kv_connector: X, extra: {password: PW}}")
    line = launchable("m", connector_arguments(ConnectorOptions(tmp_path), words), tmp_path)
    assert "PW" not in " ".join(line)
    assert "PW" in (tmp_path / "vllm.yaml").read_text()
