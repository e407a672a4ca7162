"""Whatever starts on stock vLLM starts with us, and gets a device tier if it has room."""

import shlex
from collections import Counter

import pytest
from cards import GIB, SHAPES, engine_config, layers_of, meta_model, one_rank, start

from prefixstore.common.display import parse_size
from prefixstore.common.errors import UsageError
from prefixstore.common.options import ConnectorOptions
from prefixstore.compat.parameters import active_parameters
from prefixstore.prompts.prompt import Prompt
from prefixstore.protocol.device_tier import NoDeviceTier
from prefixstore.server.launch.target import connector_arguments
from prefixstore.server.launch.vllm_flags import worker_arguments
from prefixstore.worker import sizing

CARDS = (16, 24, 40, 80)
LENGTHS = {"default": [], "short": ["--max-model-len", "4096"], "fitted": ["--max-model-len", "-1"]}
CACHES = {"extensible": [], "fixed": ["--no-enable-extensible-kv-cache"]}
# The CUDA context, the graphs and the like.
OVERHEAD = int(1.5 * GIB)


@pytest.fixture(autouse=True)
def large_host(monkeypatch):
    monkeypatch.setattr(sizing, "host_memory", lambda workers: 128 * GIB)


def serve_arguments(store, **options):
    return [*connector_arguments(ConnectorOptions(store, **options), []), *worker_arguments([])]


def load(tmp_path, shape, words=()):
    """A model's cache layers, the bytes of its weights, and its config with the block size."""
    config = engine_config(tmp_path / "model", SHAPES[shape], words)
    with one_rank(config, tmp_path):
        weights = sum(each.nbytes for each in meta_model(config).parameters())
        return layers_of(config), weights, config.cache_config


def loaded_config(tmp_path, shape, words, loaded_cache, card=24):
    config = engine_config(tmp_path / "model", SHAPES[shape], words, card)
    for name in ("block_size", "mamba_block_size", "mamba_page_size_padded"):
        setattr(config.cache_config, name, getattr(loaded_cache, name))
    return config


@pytest.mark.parametrize("shape", SHAPES)
def test_what_starts_on_stock_starts_with_us(tmp_path, store, cli, shape):
    # With its default of 1,024 sequences, even stock vLLM cannot start the 27B on one card.
    sequences = ["--max-num-seqs", "128"] if shape == "27B" else []
    layers, weights, loaded = load(tmp_path, shape)
    with store.write() as txn:  # more than any default tier holds
        for number in range(100):
            txn.put_prompt(Prompt(f"prompt {number}", f"text {number} " * 200))
    printed = cli("config", "--args", "--store", store.path).out
    launchers = (serve_arguments(tmp_path / "empty", learn=True), shlex.split(printed))
    outcomes = Counter()
    for card in (each for each in CARDS if each * GIB > weights + OVERHEAD):
        most = card * GIB - weights - OVERHEAD
        for flags in (a + b for a in LENGTHS.values() for b in CACHES.values()):
            stock, *ours = (
                loaded_config(tmp_path, shape, [*flags, *sequences, *words], loaded, card)
                for words in ([], *launchers)
            )
            # Other processes, adapters or a vision tower may leave any part of that free.
            for free in range(most, 0, -most // 20):
                try:
                    expected = start(stock, layers, free)
                except ValueError:
                    break
                for config in ours:
                    found = start(config, layers, free)
                    assert_costs_only_the_tier(found, expected)
                    outcomes[found.why_none] += 1
    assert outcomes[None] > sum(outcomes.values()) / 2
    assert outcomes[NoDeviceTier.MAX_MODEL_LEN] and not outcomes[NoDeviceTier.FAILED]


def assert_costs_only_the_tier(ours, stock):
    assert ours.max_model_len == stock.max_model_len
    assert ours.for_activations == stock.for_activations
    assert ours.tier <= min(stock.cache_bytes / 10 + GIB // 100, 2 * GIB)
    assert stock.cache_bytes - ours.cache_bytes == pytest.approx(ours.tier, abs=GIB // 8)
    assert bool(ours.tier) != bool(ours.why_none)


def test_the_cases_that_a_24_gb_card_meets_with_qwen_4b(tmp_path):
    layers, weights, loaded = load(tmp_path, "4B")

    def started(free, *flags, **options):
        words = [*flags, *serve_arguments(tmp_path / "store", learn=True, **options)]
        return start(loaded_config(tmp_path, "4B", words, loaded), layers, int(free))

    whole_card = 22 * GIB - weights - OVERHEAD
    assert started(whole_card).tier > GIB // 2

    # Stock has only a few blocks more than its 256 sequences need.
    for cache in CACHES.values():
        assert started(5.9 * GIB, *LENGTHS["short"], *cache).tier > 0
    tight = started(5.52 * GIB, *LENGTHS["short"], *CACHES["fixed"])
    assert (tight.tier, tight.why_none) == (0, NoDeviceTier.MAX_NUM_SEQS)

    fitted = started(8 * GIB, *LENGTHS["fitted"])
    assert (fitted.tier, fitted.why_none) == (0, NoDeviceTier.MAX_MODEL_LEN)
    asked_for = started(8 * GIB, *LENGTHS["fitted"], device_budget=GIB)
    assert asked_for.tier == GIB
    assert 0 < asked_for.max_model_len < fitted.max_model_len
    assert started(whole_card, device_budget=0).tier == 0
    with pytest.raises(UsageError, match="Lower --device-budget to") as refusal:
        started(whole_card, device_budget=8 * GIB)
    advised = parse_size(str(refusal.value).split()[-3], "The budget")
    assert started(whole_card, device_budget=advised).tier == advised > 0


def _packed(bits):
    weights = {"num_bits": bits, "type": "int", "strategy": "group", "group_size": 128}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "ignore": ["re:.*in_proj_[ab]"],
        "config_groups": {"all": {"targets": ["Linear"], "weights": weights}},
    }


QUANTISED = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True},
    "compressed-tensors, 4 bits": _packed(4),
    "compressed-tensors, 8 bits": _packed(8),
}


@pytest.mark.parametrize("kind", QUANTISED)
def test_packed_weights_count_as_many_as_plain_ones(tmp_path, kind):
    shape = SHAPES["4B"] | {"quantization_config": QUANTISED[kind]}
    config = engine_config(tmp_path / "model", shape, [])
    with one_rank(config, tmp_path):
        model = meta_model(config)
    assert sum(each.numel() for each in model.model.layers.parameters()) < 1e9
    assert active_parameters(config, model) == pytest.approx(3.57e9, rel=0.01)


def test_a_token_meets_only_the_experts_that_it_is_routed_to(tmp_path):
    moe = {"architectures": ["Qwen3_5MoeForCausalLM"], "model_type": "qwen3_5_moe_text"}
    experts = {"num_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 512}
    config = engine_config(tmp_path / "model", SHAPES["0.8B"] | moe | experts, [])
    with one_rank(config, tmp_path):
        model = meta_model(config)
    weights = dict(model.model.layers.named_parameters())
    routed = sum(each.numel() for name, each in weights.items() if ".routed_experts." in name)
    others = sum(each.numel() for each in weights.values()) - routed
    assert routed > others
    assert active_parameters(config, model) == pytest.approx(others + routed / 16, rel=0.01)
