"""What a log of requests would gain: suggest."""

import shlex
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from msgspec.structs import replace
from typer import Argument, Option

from prefixstore.common import arguments
from prefixstore.common.display import count, format_size
from prefixstore.common.errors import PrefixStoreError, UsageError
from prefixstore.common.progress import Progress
from prefixstore.protocol.channel import engines_on
from prefixstore.protocol.presence import servers
from prefixstore.store.records import Fingerprint, Settings
from prefixstore.store.store import Store
from prefixstore_cli.flags import ApiKey, AsJson, Model, StoreDir, open_store
from prefixstore_cli.output import ShownProgress, say, say_json, say_table

if TYPE_CHECKING:
    from prefixstore.client.frontends.client import Client
    from prefixstore.client.suggest.blocks import Blocks
    from prefixstore.client.suggest.costs import ModelShape
    from prefixstore.client.suggest.report import Suggestion
    from prefixstore.client.suggest.totals import Totals
    from prefixstore.server.launch.target import Target

_HEADER = ("file", "requests", "tokens", "stock vLLM caches", "tokens saved", "size", "starts")


def suggest(
    log: Annotated[
        str,
        Argument(
            metavar="LOG", help="Requests as JSON Lines or a JSON array, also in a .gz, or -."
        ),
    ],
    vllm_args: Annotated[
        list[str] | None,
        Argument(metavar="[-- VLLM_ARGS]", help="As for `vllm serve`. Default: those remembered."),
    ] = None,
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
    block_size: Annotated[
        int | None,
        Option(
            min=1,
            max=2**20,
            metavar="N",
            help="The tokens in a block of vLLM's cache. Default: the server's, or an estimate.",
        ),
    ] = None,
    url: Annotated[
        str | None,
        Option("--url", metavar="URL", help="The server that renders them. Default: the store's."),
    ] = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Say what a request log would gain, and find the prefixes that are worth registering.

    The running server renders the requests, or else vLLM does, with no weights loaded.

    Example: prefixstore suggest requests.jsonl --model Qwen/Qwen3.5-0.8B
    """
    from prefixstore.client.suggest import report, wording
    from prefixstore.client.suggest.costs import ModelShape
    from prefixstore.client.suggest.ranking import Ranking
    from prefixstore.client.suggest.sampling import take_sample
    from prefixstore.client.suggest.totals import add_up
    from prefixstore.prompts.logs import Log
    from prefixstore.server.launch.commandline import expanded
    from prefixstore.server.launch.target import Target, renderer

    if vllm_args and not vllm_args[0].startswith("-"):
        raise UsageError(f"Give one log, not also {vllm_args[0]}. vLLM's arguments go after `--`.")
    target = Target(url, api_key, model, vllm_args or None)
    opened, requests = open_store(store), Log(log)
    report.require_empty(Path(output))
    settings = _settings_to_suggest_for(opened, target)
    with ShownProgress() as progress, renderer(opened, target, settings, progress) as client:
        served = replace(settings, model=settings.model or model or client.model_path)
        shape = ModelShape(served.model)
        adapters = {*client.adapters(), *arguments.adapters(expanded(settings.vllm_args))}
        sample = take_sample(requests, client.render, adapters, common, progress)
        told = _servers_blocks(opened, target, client, shape)
        blocks = _blocks(block_size, told, served, shape, progress)
        engine = shape.engine(blocks.size, _known_engines(opened))
        engine = replace(engine, block_size=blocks.caching.block)
        chosen = Ranking(sample, client.render, engine, min_requests, progress).best(top)
    totals = add_up(sample, chosen, blocks.caching, engine.recurrent, common)
    found = report.write(Path(output), chosen, settings.without_secrets(), common, ShownProgress())
    manifest = str(Path(output, "prefixstore.toml")) if found else None
    if as_json:
        say_json(
            {"requests": requests.requests, "skipped": requests.skipped}
            | {"manifest": manifest, "prompts": found}
            | _gain_json(blocks, totals)
            | {"is_sampled": sample.weight > 1, "assumptions": [*wording.assumptions(sample)]}
        )
        return
    total = count(requests.requests, "request")
    if manifest is None:
        say(f"No prefix in {total} is worth registering.")
    else:
        say_table(_HEADER, map(_suggestion_row, found))
        how = f"Estimated from a sample of {total}" if sample.weight > 1 else f"Counted in {total}"
        words = ["prefixstore", "apply", manifest]
        for flag, value in (("--store", store), ("--url", url)):
            words += [flag, value] if value else []
        say(f"\n{how}. To register them, run:\n{shlex.join(words)}")
    say(f"\n{wording.conclusion(blocks, totals, sample)}")


def _gain_json(blocks: "Blocks", totals: "Totals") -> dict[str, object]:
    return {
        "block_size": blocks.size,
        "block_size_source": blocks.source,
        "block_size_is_estimate": blocks.is_estimate,
        **asdict(totals),
        "saved_by_prefixstore": totals.saved_by_prefixstore,
        "vllm_share": totals.share(totals.saved_by_vllm),
        "prefixstore_share": totals.share(totals.saved_by_prefixstore),
        "verdict": totals.verdict,
    }


def _suggestion_row(each: "Suggestion") -> tuple[object, ...]:
    figures = (each.requests, each.tokens, each.stock_tokens, each.tokens_saved)
    return each.file, *figures, format_size(each.bytes), each.start


def _settings_to_suggest_for(store: Store, target: "Target") -> Settings:
    """A running server's model and arguments, which are empty if it has not told them."""
    from prefixstore.server.launch.target import server_to_ask

    remembered = store.settings().without_secrets()
    if server := server_to_ask(store, target):
        if target.vllm_args:
            raise UsageError(
                "A running server has its own vLLM arguments. Leave out those after `--`, or try "
                "them with --model and another --store, and no --url."
            )
        return replace(remembered, model=server.model, vllm_args=server.vllm_args)
    if engines_on(store.folder) and not target.model:
        raise PrefixStoreError(
            "A server runs on this store, and only it knows its template. Name it with --url, or "
            "give --model to use the model's own."
        )
    return target.settings(remembered)


def _servers_blocks(
    store: Store, target: "Target", client: "Client", shape: "ModelShape"
) -> "Blocks | None":
    """An engine on this store tells them even if its server has no /metrics."""
    from prefixstore.client.suggest.blocks import Blocks, from_metrics
    from prefixstore.server.launch.target import server_to_ask

    if server_to_ask(store, target) is None:
        return None
    if found := from_metrics(client.request("GET", "/metrics").text):
        return found
    if target.url and not any(each.is_at(target.url) for each in servers(store.folder)):
        return None
    for facts in (each.facts for each in engines_on(store.folder).values()):
        if shape.matches(facts.fingerprint):
            size, caching = facts.fingerprint.block_size, facts.caching
            return Blocks(size, "server", bool(caching.block), caching.unit, caching.withheld)
    return None


def _blocks(
    given: int | None,
    told: "Blocks | None",
    served: Settings,
    shape: "ModelShape",
    progress: Progress,
) -> "Blocks":
    """From the first source that knows: the user, the server, vLLM's rule, or config.json."""
    from prefixstore.client.suggest.blocks import from_arguments, from_vllms_rule
    from prefixstore.server.launch import other_connectors
    from prefixstore.server.launch.commandline import expanded, launchable
    from prefixstore.server.launch.guardians import private_folder

    if told:
        return told._replace(size=given, source="given") if given else told
    words = arguments.without(expanded(served.vllm_args), *other_connectors.FLAGS)
    if given:
        return from_arguments(given, "given", words)
    progress.note("Asking vLLM which block size it would choose. --block-size skips this.")
    with private_folder() as folder:
        found = from_vllms_rule(launchable(served.model, words, folder))
    return found or from_arguments(shape.rough_block(), "config", words)


def _known_engines(store: Store) -> list[Fingerprint]:
    with store.read() as txn:
        last, stored = txn.settings().fingerprint, txn.fingerprints().values()
    running = [each.facts.fingerprint for each in engines_on(store.folder).values()]
    return [*running, *sorted(stored, key=lambda each: each.id != last)]
