"""A model's files and tokenizer, without torch or vLLM."""

import os
from pathlib import Path
from typing import Any

from prefixstore.common.errors import UnsupportedError


def uses_modelscope() -> bool:
    """Whether vLLM takes a model's name for one on ModelScope, and not on Hugging Face."""
    return os.environ.get("VLLM_USE_MODELSCOPE", "").strip().lower() in ("1", "true")


def modelscope_folder(model: str, revision: str | None) -> Path:
    """Where ModelScope's client has downloaded the model. Asks no server."""
    try:
        from modelscope.hub.snapshot_download import snapshot_download

        return Path(snapshot_download(model_id=model, revision=revision, local_files_only=True))
    except Exception as error:  # the hub's client raises from several unrelated families
        raise UnsupportedError(
            f"Cannot find {model!r} in ModelScope's cache ({type(error).__name__}). Download it "
            "with `modelscope download`, and give --model its folder."
        ) from None


def model_file(model: str, name: str) -> str:
    if Path(model).is_dir():
        return str(Path(model, name))
    if uses_modelscope():
        from modelscope.hub.file_download import model_file_download

        return str(model_file_download(model, name))
    from huggingface_hub import hf_hub_download

    return str(hf_hub_download(model, name))


def load_tokenizer(model: str) -> Any:
    """It raises a bare `Exception` if the file is not there, as the `tokenizers` package does."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(model_file(model, "tokenizer.json"))
    tokenizer.no_truncation()
    return tokenizer
