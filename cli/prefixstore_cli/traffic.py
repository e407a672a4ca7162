"""Understanding traffic: explain and suggest."""

import shlex
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from prefixstore.control import presence
from prefixstore.display import count, format_size, visible
from prefixstore.prompts.text import label, parse_json, read_text
from prefixstore_cli.flags import ApiKey, AsJson, Model, StoreDir, Url, open_admin, open_store
from prefixstore_cli.output import ShownProgress, say, say_json, say_table, warn

if TYPE_CHECKING:
    from prefixstore.diagnose.explain import Explanation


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
    from prefixstore.diagnose import explain as job
    from prefixstore.launch.models import adapter_digests
    from prefixstore.launch.target import Target, reach, renderer
    from prefixstore.prompts.requests import read_request

    inline = request.lstrip().startswith("{")
    where = "The request" if inline else label(request)
    body = read_request(parse_json(request if inline else read_text(request), where), where)
    opened = open_store(store)
    if not model and (admin := open_admin(opened, url, shared_will_do=True)):
        _say_explanation(admin.explain(body), as_json)
        return
    opened.folder.require()
    settings = Target(url, api_key, model).settings(opened.settings())
    if not (url or model):
        url = next((server.url for server in presence.servers(opened.folder) if server.url), None)
    with ShownProgress() as progress, ExitStack() as stack:
        if url:
            found = job.explain(opened, reach(opened, url, api_key), body, where)
        else:
            client = stack.enter_context(renderer(settings, progress))
            adapters = adapter_digests(settings.vllm_args, str(body.get("model")))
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
    if found.fix:
        say(found.fix)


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
    as_json: AsJson = False,
) -> None:
    """Find the prefixes in a request log that are worth registering, ready for `apply`.

    Example: prefixstore suggest requests.jsonl --model Qwen/Qwen3.5-0.8B
    """
    from prefixstore import arguments
    from prefixstore.control.channel import identities_on
    from prefixstore.launch.commandline import expanded
    from prefixstore.launch.models import require_model
    from prefixstore.launch.target import Target
    from prefixstore.suggest import report, scan
    from prefixstore.suggest.costs import model_costs
    from prefixstore.suggest.ranking import rank
    from prefixstore.suggest.template import Template

    opened = open_store(store)
    with opened.read() as txn:
        remembered, stored = txn.settings(), txn.fingerprints()
    running = identities_on(opened.folder)
    if running and not (model or remembered.model):
        model = running[0].model
    settings = Target(model=model).settings(remembered.without_secrets())
    engines = [each.facts.fingerprint for each in running]
    engines += sorted(stored.values(), key=lambda each: each.id != remembered.fingerprint)
    report.require_empty(Path(output))
    require_model(settings.model, settings.vllm_args)
    costs = model_costs(settings.model, engines)
    vllm_args = expanded(settings.vllm_args)
    template, adapters = Template(settings.model, vllm_args), arguments.adapters(vllm_args)
    scanned = scan.Scanner(template, costs.count_text, adapters, common).scan(log)
    if scanned.ignored_fields:
        warn(f"Ignored these fields: {', '.join(sorted(scanned.ignored_fields))[:400]}")
    if scanned.reordered_tools:
        warn(
            f"The order of the tools varies: {count(scanned.reordered_tools, 'request')} had an "
            "earlier one's tools or their keys in another order. Send them in one order, or use "
            "`prefixstore serve --learn`, which serves each order that recurs."
        )
    for obstacle, number in scanned.left_out.items():
        warn(f"Left out {count(number, 'input')} that could not hit, with {obstacle}.")
    if scanned.skipped:
        warn(f"Skipped {count(scanned.skipped, 'line')}. The first: {scanned.first_problem}")
    chosen = rank(scanned.tree, costs, top, min_requests)
    found = report.write(Path(output), chosen, settings, common)
    manifest = str(Path(output, "prefixstore.toml")) if found else None
    if as_json:
        totals = {"requests": scanned.requests, "skipped": scanned.skipped}
        say_json(totals | {"manifest": manifest, "prompts": found})
    elif manifest is None:
        say(f"No prefix in {count(scanned.requests, 'request')} is worth registering.")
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
        rows = (
            (
                s.file,
                s.requests,
                s.tokens,
                s.stock_tokens,
                s.tokens_saved,
                format_size(s.bytes),
                s.start,
            )
            for s in found
        )
        say_table(header, rows)
        say(f"\nEstimated from {count(scanned.requests, 'request')}. To register them, run:")
        say(
            f"prefixstore apply {shlex.quote(manifest)}"
            + (f" --store {shlex.quote(store)}" if store else "")
        )
