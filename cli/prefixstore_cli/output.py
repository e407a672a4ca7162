"""Printing. Results go to standard output; progress and errors go to standard error."""

import dataclasses
import json
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Any

from prefixstore.common.display import format_size, printable
from prefixstore.common.progress import Progress
from prefixstore.store.summary import PromptInfo

_LINE_SECONDS = 5


def say(text: str = "") -> None:
    print(printable(text))


def warn(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def say_json(value: Any) -> None:
    print(json.dumps(value, indent=2, default=dataclasses.asdict))


def say_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """The first and last columns are text, and those between are numbers."""
    from rich.cells import cell_len

    def shown(cell: object) -> str:
        return f"{cell:,}" if isinstance(cell, int) else printable(str(cell), keep="")

    lines = [list(header), *([shown(cell) for cell in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)]
        middle = [gap + cell for gap, cell in zip(gaps[1:-1], line[1:-1], strict=True)]
        print("  ".join([line[0] + gaps[0], *middle, line[-1]]).rstrip())


def say_prompts(prompts: Iterable[tuple[PromptInfo, str]]) -> None:
    """Each prompt with a word on its status."""
    rows = []
    for info, status in prompts:
        notes = [status, "pinned" if info.pin else "", "common" if info.common else ""]
        notes.append(f"adapter {info.adapter}" if info.adapter else "")
        notes.append(f"{len(info.stops)} states" if len(info.stops) > 1 else "")
        size = format_size(info.bytes)
        rows.append(
            (info.name, info.tokens, info.stock_tokens, size, ", ".join(filter(None, notes)))
        )
    say_table(("prompt", "tokens", "stock vLLM caches", "size", ""), rows)


def say_stops(info: PromptInfo) -> None:
    for stop in sorted(info.stops, key=lambda each: each.tokens):
        line = f"{info.name}: stops at token {stop.tokens:,}, {stop.kind}: …{stop.ending}"
        print(printable(line, keep=""))


def prompt_json(info: PromptInfo) -> dict[str, Any]:
    return {key: value for key, value in dataclasses.asdict(info).items() if value != ()}


class ShownProgress(Progress):
    """A bar on a terminal, and an occasional line anywhere else."""

    def __init__(self) -> None:
        self._bar: Any = None
        self._stage = ""
        self._shown = 0.0

    def __enter__(self) -> "ShownProgress":
        return self

    def __exit__(self, *exception: object) -> None:
        self._clear()

    def note(self, message: str) -> None:
        self._clear()
        warn(message)

    def update(self, stage: str, done: int, total: int) -> None:
        if not sys.stderr.isatty():
            if (
                stage != self._stage
                or done == total
                or time.monotonic() > self._shown + _LINE_SECONDS
            ):
                self._stage, self._shown = stage, time.monotonic()
                warn(f"{stage}: {done:,} of {total:,}")
            return
        if self._bar is None:
            from rich import console, progress

            columns = (*progress.Progress.get_default_columns(), progress.MofNCompleteColumn())
            self._bar = progress.Progress(
                *columns, console=console.Console(stderr=True), transient=True
            )
            self._bar.add_task(stage)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], description=stage, completed=done, total=total)

    def _clear(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None
