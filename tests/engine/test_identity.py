"""A state is never served to an engine that it was not made for."""

import shutil
from types import SimpleNamespace

import obstore
import pytest
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from engines import FAULT, Engine, connector_log, stored, tokens
from miniatures import miniature
from prefixstore.common.buckets import open_bucket
from prefixstore.common.errors import UnsupportedError, UsageError
from prefixstore.common.identity import objects_identity, weights_identities
from prefixstore.store.store import Store
from s3 import seaweed

pytestmark = pytest.mark.engine
PREFIX = tokens(100, "prefix")
REQUEST = PREFIX + tokens(9, "suffix")
MODEL = "qwen3.5-small"
MTP = {"method": "mtp", "num_speculative_tokens": 1}  # widens the convolution's state


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    with Engine(MODEL, store) as engine:
        engine.register("p", PREFIX)
    return store


@pytest.fixture
def retrained(tmp_path):
    folder = shutil.copytree(miniature(MODEL), tmp_path / MODEL)
    weights = load_file(folder / "model.safetensors")
    changed = {name: w.flip(0) if "mlp" in name else w.clone() for name, w in weights.items()}
    save_file(changed, folder / "model.safetensors")
    return folder


def test_a_moved_model_with_other_sizes_and_limits_still_hits(built, tmp_path):
    moved = shutil.copytree(miniature(MODEL), tmp_path / "elsewhere")
    sizes = {"max_model_len": 1500, "kv_cache_memory_bytes": 2**26, "max_num_seqs": 3}
    limits = {"max_num_batched_tokens": 700, "enable_prefix_caching": False}
    with connector_log() as log, Engine(moved, built, **sizes, **limits) as engine:
        engine.assert_exact_hit(REQUEST, 100)
    assert "1 prompt built for this engine, 0 not; chat template unchecked" in "\n".join(log)


def test_an_engine_keeps_the_fingerprint_that_the_first_release_gave_it(built):
    """Otherwise users' states would miss. The id holds for the cpu lane's locked versions."""
    of_that_cpu = {
        "device": "x86_64 AVX512 bf16",
        "conv_state_layout": "SD",
        "weights": "a8528cae3b41382602393d1e13e0298517e948e004548341fec5fd9da6d526b6",
    }
    now = stored(Store(built), "p")[2]
    assert of_that_cpu.keys() < now.fields.keys()
    released = "862401de6faa1f068f636a7c86cab9b57d6af451e94701c0c10eceae1b70fa54"
    assert replace(now, fields=now.fields | of_that_cpu).id == released


def test_weights_keep_the_identity_that_the_first_release_gave_them(tmp_path):
    files = {"model.safetensors": "a", "model.safetensors.index.json": "b", "README.md": "c"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    released = "96b10746329605f028f50610e4b9296b6b600e9b157f8dba8549ae0c0552f495"
    assert weights_identities(str(tmp_path), None, 2**62) == [released]


def assert_misses_naming(field, model, store, **options):
    with connector_log() as log, Engine(model, store, **options) as engine:
        with engine.missing("no_states"):
            assert engine.ask(REQUEST).cached == 0
        (line,) = (each for each in log if "0 prompts built for this engine, 1 not" in each)
        assert f" {field} (" in line


def test_changed_weights_miss(built, retrained):
    assert_misses_naming("weights", retrained, built)


@pytest.mark.parametrize(
    ("field", "options"),
    [
        ("config.rms_norm_eps", {"hf_overrides": {"rms_norm_eps": 1e-3}}),
        ("block_size", {"block_size": 1280}),
        ("cache_layout", {"speculative_config": MTP, "enable_prefix_caching": False}),
    ],
)
def test_a_setting_that_changes_the_bytes_misses(built, field, options):
    assert_misses_naming(field, MODEL, built, **options)


def test_one_store_serves_several_engines(tmp_path):
    engines = [("llama", "bfloat16"), ("llama", "float32"), ("lfm2", "bfloat16")]
    for first_visit in (True, False):
        for model, dtype in engines:
            with Engine(model, tmp_path, dtype=dtype) as engine:
                if first_visit:
                    assert engine.ask(REQUEST).cached == 0
                    engine.register("p", PREFIX)
                else:
                    engine.assert_exact_hit(REQUEST, 100)


@pytest.mark.parametrize(
    ("named", "options"),
    [
        ("--load-format dummy", {"load_format": "dummy"}),
        ("non-causal attention", {"hf_overrides": {"is_causal": False}}),
        ("kv_role kv_consumer", {"wrap": lambda config: config | {"kv_role": "kv_consumer"}}),
    ],
)
def test_an_engine_that_cannot_be_trusted_is_refused_before_its_model_loads(
    tmp_path, monkeypatch, named, options
):
    monkeypatch.setattr("vllm.v1.engine.core.EngineCore.__init__", None)
    with pytest.raises(UnsupportedError, match=named):
        Engine("llama", tmp_path, **options)


@pytest.mark.latest
@pytest.mark.parametrize(
    ("named", "options"),
    [
        ("--pipeline-parallel-size", {"pipeline_parallel_size": 2}),
        ("--weight-transfer-config", {"weight_transfer_config": {"backend": "nccl"}}),
        ("method suffix", {}),
    ],
)
def test_a_real_configuration_is_refused_by_the_name_of_its_setting(named, options):
    from vllm.config import KVTransferConfig
    from vllm.engine.arg_utils import EngineArgs

    from prefixstore.compat.support import check_supported

    model = str(miniature("llama"))
    config = EngineArgs(
        model, enforce_eager=True, max_model_len=512, **options
    ).create_engine_config()
    config.kv_transfer_config = KVTransferConfig(kv_connector="x", kv_role="kv_both")
    if named.startswith("method"):  # whose own package is not installed
        config.speculative_config = SimpleNamespace(method="suffix")
    with pytest.raises(UnsupportedError, match=named):
        check_supported(config)


@pytest.mark.latest
def test_a_cache_type_that_is_not_on_the_list_is_refused(tmp_path, monkeypatch):
    with pytest.raises(UnsupportedError, match="chunked local attention"):
        Engine("llama4", tmp_path)
    monkeypatch.setattr("prefixstore.compat.support._conflicts", lambda config: ())
    with pytest.raises(UnsupportedError, match=r"cache type .*ChunkedLocal"):
        Engine("llama4", tmp_path)


def test_mla_is_refused_on_cpu_where_stock_vllm_cannot_resume_a_prefill(tmp_path):
    with pytest.raises(UnsupportedError, match="MLA on CPU"):
        Engine("deepseek", tmp_path)
    with Engine("deepseek", dtype="float32") as stock:
        request = tokens(40, "mla")
        assert stock.cold(request, 30).distance(stock.cold(request)) > 0.1  # or else allow it


def test_weights_streamed_from_object_storage_are_known_by_their_tags(tmp_path, monkeypatch):
    def upload(family):
        for file in miniature(family).iterdir():
            obstore.put(bucket, file.name, file.read_bytes())

    request, options = tokens(30, "s3"), {"load_format": "runai_streamer"}
    with seaweed(tmp_path) as environment:
        plain = {
            "RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING": "0",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        for name, value in (environment | plain | {"VLLM_ASSETS_CACHE": str(tmp_path)}).items():
            monkeypatch.setenv(name, value)
        url = "s3://test/model"
        bucket = open_bucket(url)
        upload("llama")
        with Engine(url, tmp_path / "store", **options) as engine:
            engine.register("p", request[:20])
            right = engine.assert_exact_hit(request, 20)
            with engine.zeroed("p", "attention"):
                assert engine.ask(request).distance(right) > FAULT
            weights = stored(engine.store, "p")[2].fields["weights"]
        upload("llama")
        assert objects_identity(url, 2**62) == weights
        obstore.put(bucket, "model.safetensors", b"other")
        assert objects_identity(url, 2**62) != weights
        with pytest.raises(UnsupportedError, match="changed while"):
            objects_identity(url, 0)


def test_a_misspelt_option_is_refused(tmp_path):
    def misspell(config):
        return config | {"kv_connector_extra_config": {"store": str(tmp_path), "hostbudget": 1}}

    with pytest.raises(UsageError, match="`hostbudget`"):
        Engine("llama", tmp_path, wrap=misspell)
