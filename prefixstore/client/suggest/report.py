"""Writing suggestions as prompt files and a manifest."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w

from prefixstore.client.suggest.ranking import Chosen
from prefixstore.common.errors import PrefixStoreError
from prefixstore.common.progress import Progress
from prefixstore.prompts.manifest import MANIFEST_NAME
from prefixstore.prompts.passages import passages
from prefixstore.prompts.prompt import MARKER
from prefixstore.prompts.routes import Body
from prefixstore.store.records import Settings, digest

_KEPT_SETTINGS = ("device_budget", "host_budget", "learn", "learn_budget")


@dataclass(frozen=True)
class Suggestion:
    file: str
    requests: int
    tokens: int
    stock_tokens: int
    tokens_saved: int
    bytes: int
    start: str


def require_empty(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise PrefixStoreError(f"{folder} is in the way. Name a new or empty folder with --output.")


def write(
    folder: Path, chosen: list[Chosen], settings: Settings, common: bool, progress: Progress
) -> list[Suggestion]:
    if not chosen:
        return []
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    suggestions, tables = [], []
    for each in chosen:
        text, suffix, raw = _as_file(body := each.prompt.request())
        first, adapter = next((passage.text for passage in passages(body)), ""), each.prompt.adapter
        # Named by content, so that a later run never gives another prompt the same name.
        words = [word[:12] for word in re.findall(r"[a-z0-9]+", first[:200].lower())[:4]]
        name = "-".join([*words, digest((adapter + text).encode())[:6]]) + suffix
        (folder / name).write_bytes(text.encode())
        if any(p.role != "system" and p.text.removesuffix(MARKER) for p in passages(body)):
            progress.warn(f"{name} has more than a system text. Check it for a user's words.")
        flags = {"raw": raw, "common": common, "adapter": adapter}
        tables.append({"file": name} | {key: value for key, value in flags.items() if value})
        start = " ".join(first[:200].split())[:40]
        figures = (each.requests, each.tokens, each.stock_tokens, each.tokens_saved, each.bytes)
        suggestions.append(Suggestion(name, *figures, start))
    head: dict[str, Any] = {"model": settings.model, "vllm_args": settings.vllm_args}
    head |= {k: v for k in _KEPT_SETTINGS if isinstance(v := getattr(settings, k), int)}
    # With no model, the manifest holds text alone, and leaves the store's settings as they are.
    blocks = [
        tomli_w.dumps(head if settings.model else {}),
        *("[[prompt]]\n" + tomli_w.dumps(table) for table in tables),
    ]
    (folder / MANIFEST_NAME).write_bytes("\n".join(blocks).encode())
    return suggestions


def _as_file(body: Body) -> tuple[str, str, bool]:
    """Plain text where that says it all, because people edit it more easily than JSON."""
    first = (body.get("messages") or [{}])[0]
    text = body.get("prompt") or first.get("content") or ""
    plain = body in ({"prompt": text}, {"messages": [{"role": "system", "content": text}]})
    if plain and isinstance(text, str) and text.strip() and not text.startswith("\ufeff"):
        return text, ".txt", "prompt" in body
    return json.dumps(body, indent=2) + "\n", ".json", False
