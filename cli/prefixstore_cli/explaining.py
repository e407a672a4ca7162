"""Why a request hits or misses: explain."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument

from prefixstore.common.display import count, visible
from prefixstore.prompts.text import label, parse_json, read_text
from prefixstore_cli.flags import ApiKey, AsJson, Model, StoreDir, Url, open_store
from prefixstore_cli.output import ShownProgress, say, say_json

if TYPE_CHECKING:
    from prefixstore.client.diagnose.explain import Explanation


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
    if found.hit and found.prompt is None:
        say(f"vLLM already caches this: {found.stock_tokens:,} of the request's {total}.")
    elif found.hit:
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
        kind = "learned" if difference.is_learned else "registered"
        say(f"  {kind:<10}  {visible(difference.expected)}…")
        say(f"  request     {visible(difference.got) + '…' if difference.got else '(ends)'}")
    for advice in filter(None, (found.fix, found.note)):
        say(advice)
