"""The bench command."""

import dataclasses
import json
import os
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option

from prefixstore.common.errors import PrefixStoreError, UsageError
from prefixstore.prompts.files import read_prompts
from prefixstore.store.store import require_prompt
from prefixstore_cli.flags import AsJson, Model, OwnEngine, Raw, StoreDir, open_store
from prefixstore_cli.output import ShownProgress, say, say_json, say_table, warn

if TYPE_CHECKING:
    from prefixstore.bench.results import BenchReport

DEFAULT_LENGTH = 455
MAX_LENGTH = 1_000_000


def bench(
    context: Context,
    names: Annotated[
        list[str] | None,
        Argument(
            metavar="[PROMPT]...",
            help="Prompt files or registered names. Default: the store's first prompt.",
        ),
    ] = None,
    store: StoreDir = None,
    model: Model = None,
    requests: Annotated[
        str | None,
        Option(
            metavar="FILE", help="Queries: text lines, CSV, JSON or a request log. Default: random."
        ),
    ] = None,
    column: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="The query's field or column, or its number from 1. Needed if there is any doubt.",
        ),
    ] = None,
    raw: Raw = False,
    length: Annotated[
        list[int] | None,
        Option(
            min=1, max=MAX_LENGTH, metavar="N", help="Also a random prefix of N tokens. Repeatable."
        ),
    ] = None,
    sweep: Annotated[bool, Option(help="Also plot prompts of 200 to 1,400 tokens.")] = True,
    skip: Annotated[
        list[str] | None,
        Option(metavar="ARM", help="Leave out primed, padded, learned or suffix. Repeatable."),
    ] = None,
    suffix_tokens: Annotated[
        int, Option(min=1, max=MAX_LENGTH, metavar="N", help="The length of a random query.")
    ] = 24,
    output_tokens: Annotated[int, Option(min=1, metavar="N", help="Tokens to generate.")] = 1,
    burst: Annotated[
        int, Option(min=1, max=100_000, metavar="N", help="Timed requests in each repeat.")
    ] = 64,
    repeats: Annotated[int, Option(min=1, metavar="N", help="Interleaved repeats.")] = 3,
    concurrency: Annotated[int, Option(min=1, metavar="N", help="Requests in flight.")] = 16,
    output: Annotated[
        str, Option(metavar="DIR", help="Where bench.json and bench.png are written.")
    ] = ".",
    own_engine: OwnEngine = False,
    as_json: AsJson = False,
) -> None:
    """Measure prefixstore beside its alternatives. Arguments after `--` go to vLLM.

    The arms are stock prefix caching, a primed --prefix-match-unit 16, the prompt padded to a
    block, the prompt registered, the prompt learned, and the suffix alone. Four servers run at
    once. The store is only read.

    Example: prefixstore bench intent --requests queries.csv
    """
    from prefixstore.bench.cases import ARMS
    from prefixstore.common.versions import installed_vllm
    from prefixstore.prompts.queries import read_queries
    from prefixstore.server.launch.models import require_model
    from prefixstore.server.launch.target import Target, is_in_use

    if wrong := set(skip or ()) - {"primed", "padded", "learned", "suffix"}:
        raise UsageError(
            f"--skip takes primed, padded, learned or suffix, and not {wrong.pop()!r}."
        )
    opened, prompts = open_store(store), []
    with opened.read() as txn:
        settings = Target(model=model, vllm_args=context.obj).settings(txn.settings())
        for name in names or ():
            is_file = txn.prompt(name) is None and (Path(name).suffix or Path(name).exists())
            prompts += read_prompts([name], raw=raw) if is_file else [require_prompt(txn, name)]
        if not names and (requests or not length):
            prompts = txn.prompts(txn.names(limit=1))
    if requests and not prompts:
        raise UsageError("--requests needs a prompt to go before them. Name a prompt file.")
    queries = read_queries(requests, column, ShownProgress()) if requests else []
    if is_in_use(opened) and not own_engine:
        raise PrefixStoreError(
            "A server is running on this store, and four more could run it out of memory. Stop "
            "it, or add --own-engine."
        )
    installed_vllm()
    require_model(settings.model, settings.vllm_args)
    Path(output).mkdir(parents=True, exist_ok=True)
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    from prefixstore.bench.run import Workload, run

    work = Workload(
        prompts,
        queries,
        length or ([] if prompts else [DEFAULT_LENGTH]),
        sweep,
        [arm for arm in ARMS if arm not in (skip or ())],
        suffix_tokens,
        output_tokens,
        burst,
        repeats,
        concurrency,
    )
    with ShownProgress() as progress:
        report = run(settings, work, progress)
    (say_json if as_json else _say_report)(report)
    _save(report, Path(output), sweep)


def _say_report(report: "BenchReport") -> None:
    say(f"{report.model} on vLLM {report.vllm}, {report.device}, block size {report.block_size}")
    header = ("arm", "requests/s", "range", "x stock", "TTFT ms", "p99 ms", "first ms", "cached")
    for case in report.cases:
        say(f"\n{case.name}: {case.prefix_tokens:,} fixed tokens, {case.suffix_tokens:.0f} new")
        rows = (
            (
                each.arm,
                f"{each.requests_per_second:.1f}",
                f"{min(each.repeats):.1f}-{max(each.repeats):.1f}",
                f"{each.times_stock:.2f}",
                *map(round, (each.ttft_median_ms, each.ttft_p99_ms, each.first_request_ms)),
                round(each.cached_tokens),
                f"{each.api_cpu_ms:.1f}",
                f"{each.agreement:.0%}",
            )
            for each in case.arms
        )
        say_table((*header, "API CPU ms", "agreement"), rows)


def _save(report: "BenchReport", folder: Path, sweep: bool) -> None:
    (folder / "bench.json").write_text(json.dumps(dataclasses.asdict(report), indent=2) + "\n")
    warn(f"Wrote {folder / 'bench.json'}.")
    if sweep and find_spec("matplotlib") is None:
        warn("There is no plot, because that needs matplotlib. Run: pip install matplotlib")
    elif sweep:
        from prefixstore.bench.plot import plot

        plot(report, folder / "bench.png")
        warn(f"Wrote {folder / 'bench.png'}.")
