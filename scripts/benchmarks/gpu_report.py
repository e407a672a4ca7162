"""The GPU benchmark's Markdown report. It is written at each addition, so a kill loses nothing."""

import os
import platform
import statistics
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from gpu_timing import spread

import prefixstore

TARGET = 0.95
_TITLE = "# prefixstore's GPU benchmark"
_ENDING = f"""## Ratio to the suffix alone

Requests a second at 455 + 24 tokens, divided by those for the 24 tokens alone. Each row comes from
one run of one job. The target is {TARGET}, on a GPU.
"""
_NO_RATIO = "No job has measured it yet. `readme`, `registered` and `learned` do."
_COLUMNS = [
    "| Run | Card | Model | Front end | Cached tokens | Ratio | Target |",
    "|---|---|---|---|---|---|---|",
]
_PACKAGES = ("vllm", "torch", "triton", "flashinfer-python", "transformers")
NO_CARD = "no GPU"


class Report:
    """It goes on from any report that is already at `path`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        text = path.read_text(errors="replace") if path.exists() else _TITLE
        body, _, ending = text.partition(_ENDING.splitlines()[0])
        self._body = body.strip()
        table = [line for line in ending.splitlines() if line.startswith("|")]
        self._ratios = table[len(_COLUMNS) :]
        self._write()

    def add(self, paragraph: str) -> None:
        print(paragraph, end="\n\n", flush=True)
        self._body += f"\n\n{paragraph}"
        self._write()

    def add_ratio(
        self, run: str, card: str, model: str, front_end: str, cached: float, ratios: list[float]
    ) -> None:
        verdict = "met" if statistics.median(ratios) >= TARGET else "missed"
        cells = [run, card, model, front_end, f"{cached:.0f}", spread(ratios, ".3f")]
        cells.append("does not apply" if card == NO_CARD else verdict)
        self._ratios.append(f"| {' | '.join(cells)} |")
        self._write()

    def ending(self) -> str:
        return "\n".join([_ENDING, *([*_COLUMNS, *self._ratios] if self._ratios else [_NO_RATIO])])

    def _write(self) -> None:
        draft = self.path.with_suffix(".draft")
        draft.write_text(f"{self._body}\n\n{self.ending()}\n")
        draft.replace(self.path)


def card() -> str:
    """Each kind of GPU that the machine has."""
    line = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
    with suppress(OSError, subprocess.SubprocessError):
        rows = subprocess.run(line, capture_output=True, text=True, check=True, timeout=60).stdout
        kinds = (row.rpartition(", ") for row in sorted(set(rows.strip().splitlines())))
        return "; ".join(f"{name}, driver {driver}" for name, _, driver in kinds) or NO_CARD
    return NO_CARD


def software() -> str:
    versions = [f"prefixstore {prefixstore.__version__}", f"Python {platform.python_version()}"]
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{name} {metadata.version(name)}")
    return ", ".join(versions)


def cores() -> int:
    return len(os.sched_getaffinity(0))
