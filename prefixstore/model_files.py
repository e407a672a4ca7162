"""A model's files and tokenizer, without torch or vLLM."""

from pathlib import Path
from typing import Any


def model_file(model: str, name: str) -> str:
    from huggingface_hub import hf_hub_download

    return str(Path(model, name) if Path(model).is_dir() else hf_hub_download(model, name))


def load_tokenizer(model: str) -> Any:
    """It raises a bare `Exception` if the file is not there, as the `tokenizers` package does."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(model_file(model, "tokenizer.json"))
    tokenizer.no_truncation()
    return tokenizer
