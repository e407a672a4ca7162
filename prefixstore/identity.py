"""Identifying weights by their content or hub commit, never by their name or place."""

import os
from contextlib import suppress
from pathlib import Path

from blake3 import blake3

from prefixstore.errors import UnsupportedError

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".npz", ".py", ".index.json")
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
    times = [each.lstat().st_ctime_ns for each in links] + [f.stat().st_ctime_ns for f in files]
    return any(time > moment_ns for time in times)


def content_digest(files: list[Path]) -> str:
    whole = blake3()
    for file in files:
        whole.update(os.fsencode(file.name) + b"\0" + _file_digest(file))
    return whole.hexdigest()


def weights_identity(model: str, revision: str | None, loaded_after_ns: int) -> str:
    path = Path(model).absolute()
    if not path.exists():
        if commit := hub_commit(model, revision):
            return f"commit {commit}"
        raise UnsupportedError(
            f"Cannot tell which weights {model!r} stands for. Give --model a local folder or a "
            "Hugging Face repository."
        )
    files = weight_files(path)
    if not files:
        raise UnsupportedError(f"Found no weight files in {model}. Give --model their folder.")
    digest = content_digest(files)
    if changed_since(path, files, loaded_after_ns):
        raise UnsupportedError(
            f"The files in {model} changed while vLLM was loading them. Start it again."
        )
    return digest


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
    """Remembered for as long as the file is untouched, so that restarts stay quick."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "prefixstore"
    seen = ascii((str(file.resolve()), signature([file])))
    note = cache / "digests" / blake3(seen.encode()).hexdigest()
    with suppress(OSError):
        remembered = note.read_bytes()
        if remembered[32:] == blake3(remembered[:32]).digest():
            return remembered[:32]
    hasher = blake3(max_threads=blake3.AUTO)
    with file.open("rb") as stream:
        while block := stream.read(_READ_BYTES):
            hasher.update(block)
    digest = hasher.digest()
    with suppress(OSError):
        note.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        note.write_bytes(digest + blake3(digest).digest())
    return digest
