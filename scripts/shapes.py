"""Real Qwen3.5 checkpoints, and seeded models of their shapes for where the hub is out of reach.

python scripts/shapes.py 0.8B FOLDER [--vision]
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from miniatures import HOME, TEMPLATE, TOKENIZER, VOCABULARY, _with_vision, draft_head
from prefixstore.common.errors import PrefixStoreError

_FIELDS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "full_attention_interval"),
    *("num_attention_heads", "num_key_value_heads", "head_dim"),
    *("linear_num_key_heads", "linear_num_value_heads"),
    *("linear_key_head_dim", "linear_value_head_dim"),
)
_TOWER_FIELDS = ("depth", "hidden_size", "intermediate_size", "num_heads")
_VOCABULARY, _LENGTH = 248_320, 262_144
# For tests: `tiny` has small blocks, and `small` runs on vLLM's CPU kernels.
SHAPES = {
    "tiny": (128, 128, 2, 2, 2, 1, 64, 1, 1, 64, 32),
    "small": (128, 128, 2, 2, 2, 1, 64, 1, 1, 128, 128),
    "0.8B": (1024, 3584, 24, 4, 8, 2, 256, 16, 16, 128, 128),
    "4B": (2560, 9216, 32, 4, 16, 4, 256, 16, 32, 128, 128),
}
_TOWERS = {"0.8B": (12, 768, 3072, 12), "4B": (24, 1024, 4096, 16)}
# In pixels. vLLM keeps memory free for the largest image or video.
_LARGEST_INPUTS = {"preprocessor_config.json": 2**24, "video_preprocessor_config.json": 3 * 2**23}


@dataclass(frozen=True)
class Model:
    name: str
    """A hub name or a folder."""
    description: str
    is_seeded: bool


def named_model(name: str) -> Model:
    if Path(name).resolve().is_relative_to(HOME.resolve()):
        return Model(name, f"the seeded miniature {Path(name).name}", is_seeded=True)
    return Model(name, name, is_seeded=False)


def real_or_seeded(shape: str, folder: Path, vision: bool = False) -> Model:
    """The real checkpoint if it can be had. If not, seeded weights, which are kept in `folder`."""
    name = f"Qwen/Qwen3.5-{shape}"
    if not (obstacle := _download(name)):
        return named_model(name)
    print(f"The hub did not provide {name} ({obstacle}). Using seeded weights.", file=sys.stderr)
    if not folder.exists():
        draft = folder.with_name(f"{folder.name}.draft")
        shutil.rmtree(draft, ignore_errors=True)
        # In a process of its own, so that none of the GPU's memory stays taken.
        line = [sys.executable, __file__, shape, str(draft), *(["--vision"] if vision else [])]
        done = subprocess.run(line, capture_output=True, text=True)
        if done.returncode:
            cause = (done.stderr.strip() or "its process was killed").splitlines()[-1]
            raise PrefixStoreError(f"Cannot make seeded weights in {folder}: {cause}")
        draft.rename(folder)
    return Model(str(folder), f"seeded weights in the shape of {name}", is_seeded=True)


def _download(name: str) -> str:
    """What kept the model from us, if anything. A fault of this machine's disk is raised."""
    import httpx
    from huggingface_hub import errors, snapshot_download

    try:
        snapshot = Path(snapshot_download(name))
    except (httpx.HTTPError, errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled) as error:
        return type(error).__name__
    # With no network, the hub's client returns whatever part of the model it has.
    return "" if any(snapshot.glob("*.safetensors")) else "only a part is in its cache"


def make_model(shape: str, folder: Path, vision: bool = False) -> Path:
    """The tokenizer has a fifth of the real vocabulary."""
    import torch
    import transformers
    from safetensors.torch import save_file

    folder.mkdir(parents=True, exist_ok=True)
    tokenizer, is_toy = _tokenizer(), shape in ("tiny", "small")
    fields = dict(zip(_FIELDS, SHAPES[shape], strict=True)) | {
        "initializer_range": 0.1 if is_toy else 0.02,
        "vocab_size": len(tokenizer) if is_toy else _VOCABULARY,
        "max_position_embeddings": 32_768 if is_toy else _LENGTH,
        "mamba_ssm_dtype": "float32",
        "mtp_num_hidden_layers": 1,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
        },
    }
    tokenizer.model_max_length = fields["max_position_embeddings"]
    class_name = "Qwen3_5ForConditionalGeneration" if vision else "Qwen3_5ForCausalLM"
    if vision:
        fields = _with_tower(shape, fields, tokenizer, folder)
    model_class = getattr(transformers, class_name)
    config = model_class.config_class(**fields, architectures=[class_name], dtype="bfloat16")
    torch.manual_seed(3)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        weights = model_class(config).state_dict()
    for name, weight in weights.items():
        if name.endswith("A_log"):
            weight.uniform_(-7, -3)
        elif name.endswith("self_attn.o_proj.weight"):
            weight *= 6
        elif name == "lm_head.weight" and not is_toy:
            weight *= 4  # or all tokens are so alike that no fault moves one far
            weight[len(tokenizer) :] = 0  # so that no answer is a token without text
    weights |= draft_head(weights, SHAPES[shape][3] - 1)
    save_file({k: v.bfloat16().cpu() for k, v in weights.items()}, folder / "model.safetensors")
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    del weights
    torch.cuda.empty_cache()
    return folder


def _with_tower(shape: str, text: dict[str, Any], tokenizer: Any, folder: Path) -> dict[str, Any]:
    """The vision miniature's config and processors, grown to the real sizes."""
    tokenizer.chat_template = TEMPLATE
    fields = _with_vision(text, tokenizer, folder)
    fields["text_config"]["vocab_size"] = max(text["vocab_size"], len(tokenizer))
    if shape in _TOWERS:
        fields["vision_config"] |= zip(_TOWER_FIELDS, _TOWERS[shape], strict=True)
        fields["text_config"]["rope_parameters"]["mrope_section"] = [11, 11, 10]
        for file, pixels in _LARGEST_INPUTS.items():
            processor = json.loads((folder / file).read_text())
            processor["size"]["longest_edge"] = pixels
            (folder / file).write_text(json.dumps(processor))
    return fields


def _tokenizer() -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(os.environ.get("LANE_TOKENIZER", TOKENIZER))
    except (OSError, ValueError):
        return _tokenizer_from_manual()


def _tokenizer_from_manual() -> Any:
    """For a machine that has never reached the hub. Unused tokens fill it to the usual size."""
    from tokenizers import ByteLevelBPETokenizer, Tokenizer
    from transformers import PreTrainedTokenizerFast

    root = Path(__file__).resolve().parent.parent
    files = [*sorted(root.glob("docs/*.md")), *sorted(root.glob("examples/*.txt"))]
    trained = ByteLevelBPETokenizer()
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    trained.train([*map(str, files)], VOCABULARY, 1, show_progress=False, special_tokens=special)
    described = json.loads(trained.to_str())
    vocabulary = described["model"]["vocab"]
    vocabulary |= {f"<unused{number}>": number for number in range(len(vocabulary), VOCABULARY)}
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(described)),
        eos_token="<|im_end|>",
        chat_template=TEMPLATE,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Make a seeded Qwen3.5 model.")
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--vision", action="store_true", help="With a vision tower.")
    options = parser.parse_args()
    print(make_model(options.shape, options.folder, options.vision))
