"""prefixstore.toml: a store's whole contents, as code."""

import tomllib
from dataclasses import dataclass
from pathlib import Path

import msgspec

from prefixstore.display import parse_size
from prefixstore.errors import PrefixStoreError
from prefixstore.prompts.files import check_count, check_distinct, read_prompts
from prefixstore.prompts.prompt import Prompt
from prefixstore.prompts.text import read_text

MANIFEST_NAME = "prefixstore.toml"


class _PromptTable(msgspec.Struct, forbid_unknown_fields=True):
    file: str
    name: str | None = None
    raw: bool = False
    pin: bool = False
    common: bool = False
    adapter: str = ""


class _Document(msgspec.Struct, forbid_unknown_fields=True):
    model: str
    vllm_args: list[str | int | float] = []
    device_budget: str | int | None = None
    host_budget: str | int | None = None
    prompt: list[_PromptTable] = []


@dataclass(frozen=True)
class Manifest:
    model: str
    vllm_args: tuple[str, ...]
    device_budget: int | None
    host_budget: int | None
    prompts: list[Prompt]


def read_manifest(path: str) -> Manifest:
    """Prompt files are found relative to the manifest."""
    try:
        document = msgspec.convert(tomllib.loads(read_text(path)), _Document)
    except (ValueError, RecursionError) as error:
        raise PrefixStoreError(
            f"{path} is not a valid manifest: {error}. See `prefixstore apply --help`."
        ) from None
    check_count(len(document.prompt))
    base = Path(path).parent
    found = [
        (prompt, table.file)
        for table in document.prompt
        for prompt in read_prompts(
            [str((base / table.file).absolute())],
            name=table.name,
            raw=table.raw,
            pin=table.pin,
            common=table.common,
            adapter=table.adapter,
        )
    ]
    check_distinct(found)
    device, host = (
        None if value is None else parse_size(value, f"A budget in {path}")
        for value in (document.device_budget, document.host_budget)
    )
    if not document.model.strip():
        raise PrefixStoreError(f"{path} names no model. Set model to a hub name or a folder.")
    return Manifest(
        document.model,
        tuple(map(str, document.vllm_args)),
        device,
        host,
        [prompt for prompt, _ in found],
    )
