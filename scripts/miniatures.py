"""Seeded miniatures of real model families, small enough for vLLM on two CPU cores.

Their answers mean nothing. Their weights are scaled so that the output depends strongly on every
kind of state the family has, which the tests prove by zeroing each kind.

    python scripts/miniatures.py qwen3.5 ...    # prints each folder
"""

import hashlib
import json
import math
import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
HOME = Path(__file__).resolve().parent.parent / ".models"
VISION_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
VOCABULARY = 49152
_KDA = "model.layers.0.self_attn."

# Like Qwen3.5's: trims each message, puts tools before the system text, needs a user turn.
TEMPLATE = (Path(__file__).parent / "miniature.jinja").read_text()

COMMON: dict[str, Any] = {
    "vocab_size": VOCABULARY + 64,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 16384,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
    "tie_word_embeddings": False,
}
QWEN: dict[str, Any] = {
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "mamba_ssm_dtype": "float32",
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
    },
}
MAMBA2: dict[str, Any] = {
    "mamba_n_heads": 4,
    "mamba_d_head": 64,
    "mamba_d_state": 64,
    "mamba_n_groups": 1,
    "mamba_chunk_size": 64,
}
EXPERTS: dict[str, Any] = {
    "num_experts": 4,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}
MLA: dict[str, Any] = {
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 64,
    "v_head_dim": 64,
}
KIMI: dict[str, Any] = {
    "first_k_dense_replace": 2,
    "mla_use_nope": True,
    "linear_attn_config": {
        "kda_layers": [1],
        "full_attn_layers": [2],
        "num_heads": 1,
        "head_dim": 64,
        "short_conv_kernel_size": 4,
    },
}
SMALL_QWEN = QWEN | {"hidden_size": 128, "intermediate_size": 128}
# Qwen3.8-Flash-Next. Each token attends to one group of four, so its compressed keys matter.
QWEN4: dict[str, Any] = EXPERTS | {
    "layer_types": ["linear_attention", "full_attention"],
    "num_key_value_heads": 1,
    "head_dim": 128,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 32,
    "mamba_ssm_dtype": "float32",
    "rope_parameters": QWEN["rope_parameters"],
    "output_gate_type": "sigmoid",
    "hc_count": 2,
    "hc_lowrank": 32,
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 4,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [1],
    "ple_embed_dim": 64,
    "heads_per_ngram": 1,
    "ngram_vocab_size_base": 1000,
    "split_ngram_parts": 1,
}
DFLASH: dict[str, Any] = {
    "head_dim": 64,
    "num_hidden_layers": 1,
    "num_key_value_heads": 1,
    "block_size": 2,
    "dflash_config": {"mask_token_id": 5, "target_layer_ids": [0]},
}
WINDOW: dict[str, Any] = {
    "layer_types": ["sliding_attention"],
    "use_sliding_window": True,
    "sliding_window": 32,
}

# name: (transformers model class, config)
FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "qwen3.5": ("Qwen3_5ForCausalLM", QWEN),
    "qwen3.5-small": ("Qwen3_5ForCausalLM", SMALL_QWEN),
    "qwen3.5-classifier": ("Qwen3_5ForCausalLM", SMALL_QWEN | {"num_labels": 8}),
    "qwen3.5-reranker": ("Qwen3_5ForCausalLM", SMALL_QWEN | {"num_labels": 1}),
    "qwen3.5-moe": ("Qwen3_5MoeForCausalLM", SMALL_QWEN | EXPERTS),
    "qwen3.5-vision": ("Qwen3_5ForConditionalGeneration", SMALL_QWEN),
    "granite": (
        "GraniteMoeHybridForCausalLM",
        MAMBA2
        | {
            "layer_types": ["mamba", "attention"],
            "num_local_experts": 0,
            "num_experts_per_tok": 0,
            "shared_intermediate_size": 256,
            "position_embedding_type": "nope",
            "attention_multiplier": 0.125,
        },
    ),
    "falcon-h1": ("FalconH1ForCausalLM", MAMBA2 | {"mamba_d_ssm": 256, "head_dim": 64}),
    "lfm2": (
        "Lfm2ForCausalLM",
        {
            "layer_types": ["conv", "full_attention"],
            "conv_dim": 128,
            "block_dim": 128,
            "block_ff_dim": 256,
            "tie_word_embeddings": True,
        },
    ),
    "mamba": (
        "Mamba2ForCausalLM",
        {"num_heads": 4, "head_dim": 64, "state_size": 64, "n_groups": 1, "chunk_size": 64},
    ),
    "gemma3": (
        "Gemma3ForCausalLM",
        {
            "layer_types": ["sliding_attention", "full_attention"],
            "sliding_window": 160,
            "head_dim": 64,
            "query_pre_attn_scalar": 64,
            "tie_word_embeddings": True,
        },
    ),
    "llama4": (  # chunked attention, which prefixstore refuses
        "Llama4ForCausalLM",
        {"head_dim": 64, "intermediate_size_mlp": 256, "num_local_experts": 2},
    ),
    "qwen3-next": ("Qwen3NextForCausalLM", SMALL_QWEN | EXPERTS),
    "qwen4": ("Qwen4ExpForCausalLM", QWEN4),
    "nemotron-h": (
        "NemotronHForCausalLM",
        {
            "layers_block_type": ["mamba", "attention", "mlp"],
            "num_hidden_layers": 3,
            "head_dim": 64,
            "mamba_num_heads": 4,
            "mamba_head_dim": 64,
            "ssm_state_size": 64,
            "n_groups": 1,
            "chunk_size": 64,
        },
    ),
    "deepseek": ("DeepseekV3ForCausalLM", MLA | {"first_k_dense_replace": 2, "q_lora_rank": None}),
    "kimi-linear": ("KimiLinearForCausalLM", MLA | KIMI),
    "llama-eagle": ("LlamaForCausalLM", {"head_dim": 64, "num_hidden_layers": 1}),
    "llama-eagle3": ("LlamaForCausalLM", {"head_dim": 64, "num_hidden_layers": 1}),
    "dflash": ("Qwen3ForCausalLM", DFLASH),
    "dflash-window": ("Qwen3ForCausalLM", DFLASH | WINDOW),
    "dspark": ("Qwen3ForCausalLM", DFLASH | WINDOW | {"markov_rank": 16}),
    "llama-draft": ("LlamaForCausalLM", {"head_dim": 64, "num_hidden_layers": 1}),
    "llama-deep": ("LlamaForCausalLM", {"head_dim": 64, "num_hidden_layers": 8}),
    "llama": ("LlamaForCausalLM", {"head_dim": 64}),
}


def miniature(name: str) -> Path:
    """The model's folder, made on first use and again whenever this file changes."""
    recipe = hashlib.sha256(Path(__file__).read_bytes() + TEMPLATE.encode()).hexdigest()[:8]
    folder = HOME / recipe / name
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=folder.parent))
        try:
            _make(name, draft)
            draft.rename(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return folder


def _make(name: str, folder: Path) -> None:
    import torch
    import transformers
    from safetensors.torch import save_file

    class_name, fields = FAMILIES[name]
    model_class = getattr(transformers, class_name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.chat_template = TEMPLATE
    tokenizer.model_max_length = COMMON["max_position_embeddings"]
    fields = COMMON | fields
    if name == "qwen3.5-vision":
        fields = _with_vision(fields, tokenizer, folder)
    config = model_class.config_class(**fields)
    config.architectures = [class_name]
    config.dtype = torch.bfloat16

    torch.manual_seed(0)
    weights = {key: _seeded(key, value) for key, value in model_class(config).state_dict().items()}
    if config.tie_word_embeddings:
        del weights["lm_head.weight"]
    if "num_labels" in fields:  # for vLLM's --convert classify
        weights["score.weight"] = weights.pop("lm_head.weight")[: config.num_labels].clone()
    elif name.startswith("qwen3.5"):
        weights |= draft_head(weights)
        config.get_text_config().mtp_num_hidden_layers = 1
    elif name == "kimi-linear":  # as its checkpoints name them
        weights = {key.replace("forget_gate.", ""): value for key, value in weights.items()}
        for part, value in zip("qkv", weights.pop(f"{_KDA}conv1d.weight").chunk(3), strict=True):
            weights[f"{_KDA}{part}_conv1d.weight"] = value.clone()
        config.linear_attn_config, config.layer_types = KIMI["linear_attn_config"], None
    elif "dflash_config" in fields:
        weights = _as_dflash(weights, config)
    elif "eagle" in name:
        weights = _as_eagle(weights, config, third=name.endswith("3"))
    save_file({k: v.bfloat16() for k, v in weights.items()}, folder / "model.safetensors")
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _seeded(key: str, value: Any) -> Any:
    import torch

    if key.endswith("A_log"):  # slow decay: the recurrent state remembers the whole prompt
        return torch.empty_like(value).uniform_(-7, -3)
    if key.endswith(("dt_bias", ".D")):
        return torch.zeros_like(value)
    if ".q_norm." in key or ".q_layernorm." in key:  # sharp attention: single tokens matter
        return value + 1
    if value.ndim < 2:
        return value
    gain = 2.0 if re.search(r"\.[qk]_proj|lm_head|embed_tokens", key) else 1.0
    if re.search(r"self_attn\.(o|out)_proj", key):
        gain = 4.0
    fan_in = value.shape[-1] if "experts" in key else value[0].numel()
    return torch.randn_like(value) * gain / math.sqrt(fan_in)


def draft_head(weights: dict[str, Any], layer: int = 3) -> dict[str, Any]:
    """Qwen3.5's multi-token-prediction layer, which transformers does not build."""
    import torch

    head = {
        "mtp.layers.0." + key.split(f".layers.{layer}.")[1]: value.clone()
        for key, value in weights.items()
        if f".layers.{layer}." in key
    }
    hidden = weights["lm_head.weight"].shape[1]
    head["mtp.fc.weight"] = torch.randn(hidden, 2 * hidden) / math.sqrt(2 * hidden)
    for norm in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding"):
        head[f"mtp.{norm}.weight"] = torch.zeros(hidden)
    return head


def _as_eagle(weights: dict[str, Any], config: Any, third: bool) -> dict[str, Any]:
    """A one-layer Llama as an EAGLE head, which reads the target's hidden states too."""
    import torch

    hidden, head = config.hidden_size, {k.removeprefix("model."): v for k, v in weights.items()}
    head["fc.weight"] = torch.randn(hidden, (2 + third) * hidden) / math.sqrt(2 * hidden)
    if not third:
        return {k: v for k, v in head.items() if not re.match(r"norm|lm_head|.*input_layernorm", k)}
    config.architectures, config.draft_vocab_size = ["LlamaForCausalLMEagle3"], config.vocab_size
    head["layers.0.hidden_norm.weight"] = torch.ones(hidden)
    return {k: v.repeat(1, 2) if re.search(r"\.[qkv]_proj", k) else v for k, v in head.items()}


def _as_dflash(weights: dict[str, Any], config: Any) -> dict[str, Any]:
    """A one-layer Qwen3 as a DFlash or DSpark drafter. It borrows the target's vocabulary."""
    import torch

    hidden = config.hidden_size
    head = {key.removeprefix("model."): value for key, value in weights.items()}
    del head["embed_tokens.weight"], head["lm_head.weight"]
    head["fc.weight"] = torch.randn(hidden, hidden) / math.sqrt(hidden)
    head["hidden_norm.weight"] = torch.ones(hidden)
    config.architectures = ["DFlashDraftModel"]
    if rank := getattr(config, "markov_rank", 0):
        config.architectures = ["Qwen3DSparkModel"]
        for name in ("markov_w1", "markov_w2"):
            head[f"markov_head.{name}.weight"] = torch.randn(config.vocab_size, rank) / rank
    return head


def _with_vision(text: dict[str, Any], tokenizer: Any, folder: Path) -> dict[str, Any]:
    """The shape of real checkpoints: a vision tower, and multi-axis RoPE in the text model."""
    tokenizer.add_tokens(VISION_TOKENS, special_tokens=True)
    start, end, image, video = tokenizer.convert_tokens_to_ids(VISION_TOKENS)
    patches = {"patch_size": 16, "temporal_patch_size": 2}
    processor = patches | {
        "merge_size": 2,
        "size": {"shortest_edge": 4096, "longest_edge": 16384},
        "processor_class": "Qwen3VLProcessor",
    }
    for file, kind in (
        ("preprocessor_config.json", {"image_processor_type": "Qwen2VLImageProcessor"}),
        ("video_preprocessor_config.json", {"video_processor_type": "Qwen3VLVideoProcessor"}),
    ):
        (folder / file).write_text(json.dumps(processor | kind))
    rope = text["rope_parameters"] | {"mrope_section": [3, 3, 2], "mrope_interleaved": True}
    tower = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 1}
    return {
        "text_config": text | {"rope_parameters": rope},
        "vision_config": patches | tower | {"out_hidden_size": text["hidden_size"]},
        "vision_start_token_id": start,
        "vision_end_token_id": end,
        "image_token_id": image,
        "video_token_id": video,
        "tie_word_embeddings": False,
    }


if __name__ == "__main__":
    for argument in sys.argv[1:] or FAMILIES:
        print(miniature(argument))
