"""Understanding traffic: explain and suggest."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from msgspec.structs import replace
from typer import Argument, Option

from prefixstore.common import arguments
from prefixstore.common.display import count, format_size, visible
from prefixstore.common.errors import PrefixStoreError
from prefixstore.prompts.text import label, parse_json, read_text
from prefixstore.protocol.channel import engines_on
from prefixstore.store.records import Fingerprint, Settings
from prefixstore.store.store import Store
from prefixstore_cli.flags import ApiKey, AsJson, Model, StoreDir, Url, open_store
from prefixstore_cli.output import ShownProgress, say, say_json, say_table

if TYPE_CHECKING:
    from prefixstore.client.diagnose.explain import Explanation
    from prefixstore.client.suggest.report import Suggestion
    from prefixstore.server.launch.target import Target


def explain(
    request: Annotated[
        str, Argument(metavar="REQUEST", help="A JSON request body: a file, -, or the JSON itself.")
    ],
    store: StoreDir = None,
    model: Model = None,
    url: Url = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Say which prompt a request hits, or why it misses. Loads no weights.

    Example: prefixstore explain request.json
    """
    from prefixstore.client.diagnose import explain as job
    from prefixstore.prompts.requests import read_request
    from prefixstore.server.launch.models import adapter_digests
    from prefixstore.server.launch.target import Target, admin_for, renderer, server_to_ask

    inline = request.lstrip().startswith("{")
    where = "The request" if inline else label(request)
    body = read_request(parse_json(request if inline else read_text(request), where), where)
    opened, target = open_store(store), Target(url, api_key, model)
    target.check()
    if admin := admin_for(opened, target, needs_store=False):
        _say_explanation(admin.explain(body), as_json)
        return
    opened.folder.require()
    settings = target.settings(opened.settings())
    is_live = server_to_ask(opened, target) is not None
    adapters = None if is_live else adapter_digests(settings.vllm_args, str(body.get("model")))
    with ShownProgress() as progress, renderer(opened, target, settings, progress) as client:
        found = job.explain(opened, client, body, where, adapters)
    _say_explanation(found, as_json)


def _say_explanation(found: "Explanation", as_json: bool) -> None:
    if as_json:
        say_json(found)
        return
    total = count(found.request_tokens, "token")
    if found.hit:
        say(f"Hit: {found.prompt} saves {found.tokens_saved:,} of the request's {total}.")
        if found.stock_tokens:
            say(f"That is beyond the {found.stock_tokens:,} that vLLM's own blocks can hold.")
    else:
        nearest = f" The nearest prompt is {found.prompt}." if found.prompt else ""
        others = f" Its other inputs save {found.tokens_saved:,} of its {total}."
        say(f"Miss ({found.reason}).{nearest}{others if found.tokens_saved else ''}")
    if (difference := found.difference) is not None:
        say(f"They agree for {count(difference.token, 'token')}, then differ (· is a space):")
        say(f"  both        …{visible(difference.before)}")
        say(f"  registered  {visible(difference.expected)}…")
        say(f"  request     {visible(difference.got) + '…' if difference.got else '(ends)'}")
    for advice in filter(None, (found.fix, found.note)):
        say(advice)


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
