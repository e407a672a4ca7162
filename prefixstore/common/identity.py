"""Identifying weights by their content, never by their name or place."""

import functools
import os
import re
import time
from contextlib import suppress
from pathlib import Path

from blake3 import blake3

from prefixstore.common.errors import UnsupportedError
from prefixstore.common.log import log
from prefixstore.common.model_files import modelscope_folder, uses_modelscope

_OTHER_FORMATS = (".bin", ".pt", ".pth", ".gguf", ".npz")
_WEIGHT_SUFFIXES = (".safetensors", *_OTHER_FORMATS, ".py", ".index.json")
_WEIGHT_CONFIGS = ("quant_config.json", "quantize_config.json", "quantization_config.json")
_READ_BYTES = 2**24

Signature = list[tuple[str, int, int, int]]


def weight_files(path: Path) -> list[Path]:
    """The files that decide what a model or adapter computes, besides a model's config.json."""
    if path.is_file():
        return [path]
    endings = (*_WEIGHT_SUFFIXES, *_WEIGHT_CONFIGS, "adapter_config.json")
    return sorted(file for file in path.iterdir() if file.name.endswith(endings) and file.is_file())


def signature(files: list[Path]) -> Signature:
    """Changes whenever a file does: unlike the modification time, ctime cannot be set back."""
    return [(f.name, (s := f.stat()).st_ino, s.st_size, s.st_ctime_ns) for f in files]


def changed_since(path: Path, files: list[Path], moment_ns: int) -> bool:
    links = [each for each in (path, *path.parents, *files) if each.is_symlink()]
    changes = [each.lstat().st_ctime_ns for each in links] + [f.stat().st_ctime_ns for f in files]
    return any(change > moment_ns for change in changes)


def content_digest(files: list[Path]) -> str:
    whole = blake3()
    for file in files:
        whole.update(os.fsencode(file.name) + b"\0" + _file_digest(file))
    return whole.hexdigest()


def weights_identities(
    model: str,
    revision: str | None,
    loaded_after_ns: int,
    cache: str | None = None,
    unread: tuple[str, ...] = (),
    pickled: bool = False,
) -> list[str]:
    """The weights' identity, and then any that older stores have for the same weights.

    A hub's snapshot may or may not hold files that the engine does not read: those that end in
    `unread`, and other formats beside safetensors, unless it reads `pickled` ones.
    """
    path = Path(model).absolute()
    if not path.exists() and uses_modelscope():
        # The engine downloads these files as it loads, so they may well be newer than its start.
        path, loaded_after_ns = modelscope_folder(model, revision), time.time_ns()
    elif not path.exists():
        if (commit := hub_commit(model, revision)) is None:
            raise UnsupportedError(
                f"Cannot tell which weights {model!r} stands for. Give --model a local folder or a "
                "Hugging Face repository."
            )
        path = _snapshot(model, commit, cache)
        if not (path.is_dir() and weight_files(path)):
            return [f"commit {commit}"]
    if not (files := weight_files(path)):
        raise UnsupportedError(f"Found no weight files in {model}. Give --model their folder.")
    if path.parent.name == "snapshots" and re.fullmatch("[0-9a-f]{40}", path.name):

        def read(snapshot: Path) -> dict[Path, Path]:
            found = weight_files(snapshot)
            safe = not pickled and any(each.suffix == ".safetensors" for each in found)
            spare = (*unread, *_OTHER_FORMATS * safe)
            return {f.relative_to(snapshot): f.resolve() for f in found if f.suffix not in spare}

        alike = sorted(
            s.name for s in path.parent.iterdir() if s.is_dir() and read(s) == read(path)
        )
        digests = (content_digest([path / name for name in read(path)]), content_digest(files))
        return [*dict.fromkeys(digests), *(f"commit {each}" for each in alike)]
    digest = content_digest(files)
    if changed_since(path, files, loaded_after_ns):
        raise _changed(model)
    return [digest]


def objects_identity(url: str, loaded_after_ns: int) -> str:
    """Of weights that are streamed from object storage, whose tags change with their content."""
    import obstore
    from obstore.exceptions import BaseError

    from prefixstore.common.buckets import open_bucket

    try:
        listed = obstore.list_with_delimiter(open_bucket(url.rstrip("/")))["objects"]
    except (BaseError, OSError, ValueError) as error:
        raise UnsupportedError(
            f"Cannot list the weights at {url}: {str(error).splitlines()[0][:300]}. Give the "
            "credentials in the provider's usual environment variables."
        ) from None
    found = [each for each in listed if each["path"].endswith(_WEIGHT_SUFFIXES + _WEIGHT_CONFIGS)]
    if not found or not all(each["e_tag"] for each in found):
        raise UnsupportedError(f"Found no tagged weight files at {url}. Give --model their folder.")
    if any(each["last_modified"].timestamp() * 1e9 > loaded_after_ns for each in found):
        raise _changed(url)
    tags = sorted((each["path"], each["size"], each["e_tag"]) for each in found)
    return "objects " + blake3(ascii(tags).encode()).hexdigest()


def _changed(model: str) -> UnsupportedError:
    return UnsupportedError(
        f"The files in {model} changed while vLLM was loading them. Start it again."
    )


def _snapshot(model: str, commit: str, cache: str | None) -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(cache or HF_HUB_CACHE, f"models--{model.replace('/', '--')}", "snapshots", commit)


def hub_commit(model: str, revision: str | None) -> str | None:
    """The commit that was downloaded for this name. Asks no server."""
    from huggingface_hub import try_to_load_from_cache

    if resolved := getattr(revision, "resolved", None):
        return str(resolved)
    with suppress(ValueError):
        if isinstance(
            cached := try_to_load_from_cache(model, "config.json", revision=revision), str
        ):
            return Path(cached).parent.name
    return None


def _file_digest(file: Path) -> bytes:
    (mark,) = signature([file])
    return _remembered_digest(file.resolve(), mark)


@functools.lru_cache(maxsize=4096)
def _remembered_digest(file: Path, mark: tuple[str, int, int, int]) -> bytes:
    """For as long as the file is untouched: in this process, and on disk for the next start."""
    cache = Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"))  # noqa: PTH111
    seen = ascii((str(file), [mark]))
    note = cache / "prefixstore" / "digests" / blake3(seen.encode()).hexdigest()
    with suppress(OSError):
        remembered = note.read_bytes()
        if remembered[32:] == blake3(remembered[:32]).digest():
            return remembered[:32]
    hasher = blake3(max_threads=blake3.AUTO)
    with file.open("rb") as stream:
        while block := stream.read(_READ_BYTES):
            hasher.update(block)
    digest = hasher.digest()
    try:
        note.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        note.write_bytes(digest + blake3(digest).digest())
    except OSError:
        _warn_once_of_unwritable(note.parent)
    return digest


@functools.cache
def _warn_once_of_unwritable(folder: Path) -> None:
    log.warning(
        "prefixstore: cannot write to %s, so every start reads the weights once more to identify "
        "them. Set XDG_CACHE_HOME to a folder that is writable and lasts.",
        folder,
    )
