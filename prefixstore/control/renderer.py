"""How the API server tells its engines which tokenizer and chat template it renders with.

It goes through a private folder of `prefixstore serve`, so it works on a read-only store too.
"""

import os
from contextlib import suppress
from pathlib import Path

FOLDER_VARIABLE = "PREFIXSTORE_SERVE_FOLDER"


def tell(renderer: str | None) -> None:
    """None says that it could not be found out."""
    if (path := _path()) is not None:
        with suppress(OSError):
            path.with_suffix(".draft").write_text(renderer or "")
            path.with_suffix(".draft").replace(path)


def is_awaited() -> bool:
    return (path := _path()) is not None and path.parent.is_dir() and not path.exists()


def told() -> str | None:
    with suppress(OSError):
        if (path := _path()) is not None:
            return path.read_text() or None
    return None


def _path() -> Path | None:
    return Path(folder, "renderer") if (folder := os.environ.get(FOLDER_VARIABLE)) else None
