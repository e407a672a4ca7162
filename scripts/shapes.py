"""Seeded models with the shapes of real Qwen3.5 checkpoints, and a tiny one with small blocks.

python scripts/shapes.py 0.8B FOLDER
"""

import os
import sys
from pathlib import Path

from miniatures import TOKENIZER

_FIELDS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "full_attention_interval"),
    *("num_attention_heads", "num_key_value_heads", "head_dim"),
    *("linear_num_key_heads", "linear_num_value_heads"),
    *("linear_key_head_dim", "linear_value_head_dim"),
)
_VOCABULARY = 248_320
SHAPES = {
    "tiny": (128, 128, 2, 2, 2, 1, 64, 1, 1, 64, 32),
    "0.8B": (1024, 3584, 24, 4, 8, 2, 256, 16, 16, 128, 128),
    "4B": (2560, 9216, 32, 4, 16, 4, 256, 16, 32, 128, 128),
}


def make_model(shape: str, folder: Path) -> Path:
    """All but the vision tower. The tokenizer has a fifth of the real vocabulary."""
    import torch
    from safetensors.torch import save_file
    from transformers import AutoTokenizer, Qwen3_5ForCausalLM, Qwen3_5TextConfig

    from miniatures import draft_head

    tokenizer = AutoTokenizer.from_pretrained(os.environ.get("LANE_TOKENIZER", TOKENIZER))
    config = Qwen3_5TextConfig(
        **dict(zip(_FIELDS, SHAPES[shape], strict=True)),
        initializer_range=0.1 if shape == "tiny" else 0.02,
        vocab_size=len(tokenizer) if shape == "tiny" else _VOCABULARY,
        mamba_ssm_dtype="float32",
        mtp_num_hidden_layers=1,
        architectures=["Qwen3_5ForCausalLM"],
        dtype="bfloat16",
        rope_parameters={"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    )
    torch.manual_seed(3)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        weights = Qwen3_5ForCausalLM(config).state_dict()
    for name, weight in weights.items():
        if name.endswith("A_log"):
            weight.uniform_(-7, -3)
        elif name.endswith("self_attn.o_proj.weight"):
            weight *= 6
        elif name == "lm_head.weight" and shape != "tiny":
            weight *= 4  # or all tokens are so alike that no fault moves one far
            weight[len(tokenizer) :] = 0  # so that no answer is a token without text
    weights |= draft_head(weights, SHAPES[shape][3] - 1)
    folder.mkdir(parents=True, exist_ok=True)
    save_file({k: v.bfloat16().cpu() for k, v in weights.items()}, folder / "model.safetensors")
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    del weights
    torch.cuda.empty_cache()
    return folder


if __name__ == "__main__":
    print(make_model(sys.argv[1], Path(sys.argv[2])))
