"""Writes docs/commands.md from the commands' own help: python scripts/reference.py"""

import contextlib
import io
import os
from pathlib import Path
from unittest import mock

import typer.main

from prefixstore_cli.main import app, run


def _help(*words: str) -> str:
    with (
        mock.patch.dict(os.environ, COLUMNS="100"),
        contextlib.redirect_stdout(io.StringIO()) as text,
    ):
        run([*words, "--help"])
    return f"```text\n{text.getvalue()}```\n"


def command_reference() -> str:
    names = typer.main.get_command(app).commands  # type: ignore[attr-defined]
    head = "# Commands\n\nGenerated from `--help` by `scripts/reference.py`.\n\n" + _help()
    return "\n".join([head, *(f"## {name}\n\n{_help(name)}" for name in names)])


if __name__ == "__main__":
    (Path(__file__).parent.parent / "docs" / "commands.md").write_text(command_reference())
