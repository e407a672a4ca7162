"""prefixstore.toml: a store's whole contents, as code."""

import os
from dataclasses import dataclass
from pathlib import Path

import msgspec

from prefixstore.common.display import parse_size
from prefixstore.common.errors import PrefixStoreError
from prefixstore.prompts.files import Selection, check_count, expand, read_all
from prefixstore.prompts.formats import parse_toml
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
    model: str | None = None
    vllm_args: list[str | int | float] = []
    device_budget: str | int | None = None
    host_budget: str | int | None = None
    learn: bool = False
    learn_budget: str | int | None = None
    prompt: list[_PromptTable] | None = None


@dataclass(frozen=True)
class Manifest:
    path: str
    model: str
    """Empty in a manifest of text alone."""
    vllm_args: tuple[str, ...]
    device_budget: int | None
    host_budget: int | None
    prompts: list[Prompt]
    paths: list[str]
    """The files and folders that the prompts came from."""
    base: Path
    learn: bool
    learn_budget: int | None
    lists_prompts: bool
    """False if it has no `prompt` key at all, as when it was cut off. It then removes nothing."""
    doubts: dict[str, str]
    """Warnings about the prompts' files, by name."""


def no_prompts_listed(path: str) -> PrefixStoreError:
    return PrefixStoreError(
        f"{path} has no [[prompt]], so it may have been cut off, and nothing is removed. To remove "
        "every prompt, write `prompt = []` in it."
    )


def read_manifest(path: str, confined: bool = False) -> Manifest:
    """Prompt files are found relative to the manifest. If `confined`, only in its folder."""
    if confined and os.path.exists(path) and not os.path.isfile(path):  # noqa: PTH110, PTH113
        raise PrefixStoreError(f"{path} is not an ordinary file. Put the manifest in its place.")
    try:
        document = msgspec.convert(parse_toml(read_text(path)), _Document)
    except (ValueError, RecursionError) as error:
        raise PrefixStoreError(
            f"{path} is not a valid manifest: {str(error)[:300]}. See `prefixstore apply --help`."
        ) from None
    vllm_args = tuple(map(str, document.vllm_args))
    if any("\0" in word for word in (document.model or "", *vllm_args)):
        raise PrefixStoreError(f"{path} has a zero byte in model or vllm_args. Remove it.")
    tables = document.prompt or []
    check_count(len(tables))
    base = Path(path).absolute().parent
    selections = [
        Selection(
            [str(base / table.file)],
            table.name,
            table.raw,
            {"pin": table.pin, "common": table.common, "adapter": table.adapter},
        )
        for table in tables
    ]
    named = [each.paths[0] for each in selections]
    paths = list(dict.fromkeys(f for each in dict.fromkeys(named) for f in (each, *expand(each))))
    for each in paths if confined else ():
        if "\0" in each or not Path(os.path.realpath(each)).is_relative_to(os.path.realpath(base)):
            raise PrefixStoreError(f"{each} is outside the followed manifest's folder. Move it in.")
    prompts, doubts = read_all(selections, pipes=False)
    device, host, learned = (
        None if value is None else parse_size(value, f"A budget in {path}")
        for value in (document.device_budget, document.host_budget, document.learn_budget)
    )
    if document.model is not None and not document.model.strip():
        raise PrefixStoreError(f"{path} names no model. Set model to a hub name or a folder.")
    return Manifest(
        path,
        document.model or "",
        vllm_args,
        device,
        host,
        prompts,
        paths,
        base,
        document.learn,
        learned,
        lists_prompts=document.prompt is not None,
        doubts=doubts,
    )
