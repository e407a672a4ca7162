"""The block size that `suggest` expects on a GPU."""

import json

import portable
import pytest
from cards import SHAPES

from prefixstore.client.suggest.costs import ModelShape
from prefixstore.compat.block_rule import blocks_for

MTP = json.dumps({"method": "mtp", "num_speculative_tokens": 16})


@pytest.fixture
def model(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["4B"] | {"mtp_num_hidden_layers": 1}))
    return str(tmp_path)


def size_for(model, *words):
    names = ("attention_backend", "gdn_prefill_backend", "dtype")
    lane = [f"--{name}={portable.ENGINE_ARGS[name]}" for name in names]
    return blocks_for([model, "--skip-tokenizer-init", *lane, *words])["size"]


@pytest.mark.parametrize(
    ("words", "size"),
    [
        ((), 576),
        (("--block-size", "256"), 768),
        (("--kv-cache-dtype", "int8_per_token_head"), 1088),
        (("--tensor-parallel-size", "8"), 320),
        (("--speculative-config", MTP), 640),
    ],
)
def test_vllms_rule_follows_the_arguments(model, words, size):
    assert size_for(model, *words) == size


@pytest.mark.parametrize("shape", SHAPES)
def test_the_estimate_from_the_config_agrees_with_vllms_rule(tmp_path, shape):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES[shape]))
    assert ModelShape(str(tmp_path)).rough_block() == size_for(str(tmp_path))
