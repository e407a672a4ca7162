"""Prompt files, folders of them and standard input."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from prefixstore.errors import PrefixStoreError, UsageError
from prefixstore.prompts.prompt import Prompt, make_prompt
from prefixstore.prompts.text import STDIN, label, parse_json, read_text

MAX_PROMPTS = 100_000
FOLDER_SUFFIXES = (".txt", ".md", ".json", ".prompt")


def read_prompts(
    paths: Sequence[str], *, name: str | None = None, raw: bool = False, **flags: Any
) -> list[Prompt]:
    files = [file for path in paths for file in _expand(path)]
    check_count(len(files))
    if name is not None and len(files) != 1:
        raise UsageError(f"One name cannot serve {len(files)} files. Leave it out, or give one.")
    if name is None and STDIN in files:
        raise UsageError("A prompt from standard input needs a name. Add --name NAME.")
    prompts = [
        make_prompt(
            Path(file).stem if name is None else name, _body(file, raw), label(file), **flags
        )
        for file in files
    ]
    check_distinct(zip(prompts, files, strict=True))
    return prompts


def check_count(number: int) -> None:
    if number > MAX_PROMPTS:
        raise PrefixStoreError(
            f"{number:,} prompts are over the limit of {MAX_PROMPTS:,}. Use several stores."
        )


def check_distinct(prompts: Iterable[tuple[Prompt, str]]) -> None:
    origins: dict[str, str] = {}
    for prompt, origin in prompts:
        if prompt.name in origins:
            raise PrefixStoreError(
                f"{origins[prompt.name]} and {origin} would both be called {prompt.name!r}. "
                "Rename one of them."
            )
        origins[prompt.name] = origin


def _expand(path: str) -> list[str]:
    if path == STDIN or not os.path.isdir(path):  # noqa: PTH112  (never raises)
        return [path]
    try:
        files = [
            str(file)
            for file in sorted(Path(path).iterdir())
            if file.suffix.lower() in FOLDER_SUFFIXES
            and not file.name.startswith((".", "~$"))
            and not file.is_dir()
        ]
    except OSError as error:
        raise PrefixStoreError(f"Cannot list {path}: {error.strerror}. Check its mode.") from None
    if not files:
        raise PrefixStoreError(
            f"The folder {path} holds no prompts. Their names end in {', '.join(FOLDER_SUFFIXES)}."
        )
    return files


def _body(file: str, raw: bool) -> Any:
    text = read_text(file)
    if Path(file).suffix.lower() == ".json" or (file == STDIN and not raw and _is_request(text)):
        return parse_json(text, label(file))
    return {"prompt": text} if raw else {"messages": [{"role": "system", "content": text}]}


def _is_request(text: str) -> bool:
    """Standard input has no suffix to go by."""
    keys = ('"messages"', '"prompt"', '"prompt_token_ids"', '"role"')
    return text.lstrip().startswith(("{", "[")) and any(key in text for key in keys)
