"""The manual's table of block and state sizes."""

from model_table import MIB, model_configs, row


def test_a_state_is_its_layers_contents_with_no_padding():
    attention = 8 * 576 * 2 * 4 * 256 * 2  # layers, tokens, key and value, heads, width, bytes
    recurrent = 24 * (32 * 128 * 128 * 4 + 3 * 8192 * 2)  # each layer's matrices and convolution
    first, further = (attention + recurrent) / MIB, attention / MIB
    assert row("4B", model_configs()["Qwen3.5-4B"]) == f"| 4B | 576 | {first:.1f} | {further:.1f} |"
