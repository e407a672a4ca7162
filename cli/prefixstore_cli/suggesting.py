"""What a log of requests would gain: suggest."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from msgspec.structs import replace
from typer import Argument, Option

from prefixstore.common import arguments
from prefixstore.common.display import count, format_size
from prefixstore.common.errors import PrefixStoreError
from prefixstore.protocol.channel import engines_on
from prefixstore.store.records import Fingerprint, Settings
from prefixstore.store.store import Store
from prefixstore_cli.flags import ApiKey, AsJson, Model, StoreDir, open_store
from prefixstore_cli.output import ShownProgress, say, say_json, say_table

if TYPE_CHECKING:
    from prefixstore.client.suggest.report import Suggestion
    from prefixstore.server.launch.target import Target


def suggest(
    log: Annotated[
        str,
        Argument(
            metavar="LOG", help="Requests as JSON Lines or a JSON array, also in a .gz, or -."
        ),
    ],
    store: StoreDir = None,
    model: Model = None,
    output: Annotated[
        str, Option(metavar="DIR", help="A new folder for the prompt files and the manifest.")
    ] = "suggested",
    top: Annotated[int, Option(min=1, max=1000, metavar="N", help="At most this many.")] = 20,
    min_requests: Annotated[
        int, Option(min=2, metavar="N", help="Skip prefixes that fewer requests share.")
    ] = 3,
    common: Annotated[
        bool, Option("--common", help="Count requests with a cache_salt: all tenants will share.")
    ] = False,
    url: Annotated[
        str | None,
        Option("--url", metavar="URL", help="The server that renders them. Default: the store's."),
    ] = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Find the prefixes in a request log that are worth registering, ready for `apply`.

    The running server renders the requests, or else vLLM does, with no weights loaded.

    Example: prefixstore suggest requests.jsonl --model Qwen/Qwen3.5-0.8B
    """
    from prefixstore.client.suggest import report
    from prefixstore.client.suggest.ranking import Ranking
    from prefixstore.client.suggest.sampling import take_sample
    from prefixstore.prompts.logs import Log
    from prefixstore.server.launch.commandline import expanded
    from prefixstore.server.launch.target import Target, renderer

    opened, target, requests = open_store(store), Target(url, api_key, model), Log(log)
    report.require_empty(Path(output))
    settings = _settings_to_suggest_for(opened, target)
    with ShownProgress() as progress, renderer(opened, target, settings, progress) as client:
        engine = _engine_to_suggest_for(opened, settings.model or model or client.model_path)
        adapters = {*client.adapters(), *arguments.adapters(expanded(settings.vllm_args))}
        sample = take_sample(requests, client.render, adapters, common, progress)
        chosen = Ranking(sample, client.render, engine, min_requests, progress).best(top)
    found = report.write(Path(output), chosen, settings, common, ShownProgress())
    manifest = str(Path(output, "prefixstore.toml")) if found else None
    total = count(requests.requests, "request")
    if as_json:
        totals = {"requests": requests.requests, "skipped": requests.skipped}
        say_json(totals | {"manifest": manifest, "prompts": found})
    elif manifest is None:
        say(f"No prefix in {total} is worth registering.")
    else:
        header = (
            "file",
            "requests",
            "tokens",
            "stock vLLM caches",
            "tokens saved",
            "size",
            "starts",
        )
        say_table(header, map(_suggestion_row, found))
        how = f"Estimated from a sample of {total}" if sample.weight > 1 else f"Counted in {total}"
        words = ["prefixstore", "apply", manifest]
        for flag, value in (("--store", store), ("--url", url)):
            words += [flag, value] if value else []
        say(f"\n{how}. To register them, run:\n{shlex.join(words)}")


def _suggestion_row(each: "Suggestion") -> tuple[object, ...]:
    figures = (each.requests, each.tokens, each.stock_tokens, each.tokens_saved)
    return each.file, *figures, format_size(each.bytes), each.start


def _settings_to_suggest_for(store: Store, target: "Target") -> Settings:
    """A running server's model and arguments, which are empty if it has not told them."""
    from prefixstore.server.launch.target import server_to_ask

    remembered = store.settings().without_secrets()
    if server := server_to_ask(store, target):
        return replace(remembered, model=server.model, vllm_args=server.vllm_args)
    if engines_on(store.folder) and not target.model:
        raise PrefixStoreError(
            "A server runs on this store, and only it knows its template. Name it with --url, or "
            "give --model to use the model's own."
        )
    return target.settings(remembered)


def _engine_to_suggest_for(store: Store, model: str) -> Fingerprint:
    from prefixstore.client.suggest.costs import engine_for

    with store.read() as txn:
        last, stored = txn.settings().fingerprint, txn.fingerprints().values()
    running = [each.facts.fingerprint for each in engines_on(store.folder).values()]
    return engine_for(model, [*running, *sorted(stored, key=lambda each: each.id != last)])
