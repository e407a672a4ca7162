"""The command line's entry point."""

import gc
import os
import signal
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from prefixstore import __version__
from prefixstore.common.errors import PrefixStoreError, UsageError
from prefixstore_cli import (
    benchmark,
    building,
    bundles,
    contents,
    explaining,
    learning,
    maintenance,
    serving,
    status,
    suggesting,
)
from prefixstore_cli.output import warn

_PASS_TO_VLLM = ("register", "serve", "bench")

app = typer.Typer(
    name="prefixstore",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"max_content_width": 110},
)
app.command()(building.register)
app.command(context_settings={"ignore_unknown_options": True})(serving.serve)
app.command()(serving.attach)
app.command("list")(contents.list_prompts)
for command in (
    *(contents.show, contents.remove, contents.config, building.apply),
    *(status.status, learning.learned, learning.keep),
    *(explaining.explain, suggesting.suggest, benchmark.bench),
    *(maintenance.verify, maintenance.gc, bundles.push, bundles.pull, bundles.versions),
):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"prefixstore {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print it.")
    ] = False,
) -> None:
    """Save the model's state after a fixed prompt, so that vLLM skips that prompt's prefill.

    Exit codes: 0 done, 1 failed or damage found, 2 wrong usage.
    """


def run(words: Sequence[str]) -> int:
    vllm_args = None
    if words and words[0] in _PASS_TO_VLLM and "--" in words:
        words, vllm_args = words[: words.index("--")], words[words.index("--") + 1 :]
    try:
        app(list(words), prog_name="prefixstore", obj=vllm_args)
    except SystemExit as done:
        return int(done.code or 0)
    except (PrefixStoreError, OSError) as error:
        warn(f"Error: {error}")
        return 2 if isinstance(error, UsageError) else 1
    return 0


def main() -> int:
    # Leave through the `finally` blocks that stop a temporary engine and remove its files.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    code = run(sys.argv[1:])
    gc.freeze()  # collecting at exit would add a seventh to a quick command's time
    return code
