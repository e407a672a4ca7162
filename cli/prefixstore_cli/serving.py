"""The commands that run beside an engine: serve and attach."""

import signal
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from msgspec.structs import replace
from typer import Argument, Context, Exit, Option

from prefixstore.common.errors import DamageError, PrefixStoreError, UsageError
from prefixstore.store.records import Settings
from prefixstore.store.repair import repair_and_report
from prefixstore.store.store import Store
from prefixstore_cli.flags import (
    ApiKey,
    DeviceBudget,
    Follow,
    FollowInterval,
    HostBudget,
    Learn,
    LearnBudget,
    StoreDir,
    TrustSettings,
    UntestedVllm,
    connector_options,
    open_store,
    with_learning,
    with_source,
)
from prefixstore_cli.output import ShownProgress, warn

AdminPortFlag = Annotated[
    int | None,
    Option(
        "--admin-port",
        metavar="PORT",
        min=1,
        max=65535,
        help="Serve /ready, prefixstore's /metrics and the admin routes here.",
    ),
]


def serve(
    context: Context,
    words: Annotated[
        list[str] | None,
        Argument(metavar="[MODEL] [VLLM_ARGS]...", help="Added to the remembered ones."),
    ] = None,
    store: StoreDir = None,
    device_budget: DeviceBudget = None,
    host_budget: HostBudget = None,
    pull: Annotated[
        str | None, Option(metavar="URL", help="First pull what `push` published here.")
    ] = None,
    learn: Learn = None,
    learn_budget: LearnBudget = None,
    follow: Follow = None,
    follow_interval: FollowInterval = None,
    untested_vllm: UntestedVllm = "prove",
    trust_settings: TrustSettings = False,
    admin_port: AdminPortFlag = None,
) -> None:
    """Run vLLM's OpenAI server on the store, and build the states that it lacks.

    Example: prefixstore serve Qwen/Qwen3.5-0.8B --learn --port 8000
    """
    from prefixstore.common import arguments
    from prefixstore.common.versions import installed_vllm
    from prefixstore.server.launch import serve as job
    from prefixstore.server.launch.commandline import expanded, merged
    from prefixstore.server.launch.models import require_model
    from prefixstore.server.launch.target import Target

    given = [*(words or ()), *(context.obj or ())]
    model = given.pop(0) if given and not given[0].startswith("-") else None
    config = arguments.located(arguments.value(given, "--config") or "", Path())
    given = expanded(given)
    model = model or arguments.value(given, "--model")
    if trust_settings and not (pull or follow):
        raise UsageError("--trust-settings is about a source. Add --pull URL, or leave it out.")
    installed_vllm()
    opened = open_store(store)
    if pull:
        _pull_if_possible(opened, pull, trust_settings)
    if opened.folder.writable():
        repair_and_report(opened)
    if follow:
        opened.folder.require_writable()
        if trust_settings:
            _take_settings(opened, follow)
    try:
        remembered = opened.settings()
    except DamageError:  # a read-only store cannot be mended, but its model can still be served
        if not model:
            raise
        remembered = Settings()
    settings = Target(model=model).settings(remembered)
    if settings != settings.without_secrets():
        warn(
            "Warning: the remembered vLLM arguments hold a key or token, which `register`, `apply` "
            "and `gc` erase. Give it to `serve` itself, or set VLLM_API_KEY or HF_TOKEN."
        )
    options = connector_options(opened, settings, device_budget, host_budget)
    options = options.changed({"untested_vllm": untested_vllm})
    options = with_learning(options, settings, learn, learn_budget)
    options = with_source(options, follow, follow_interval)
    vllm_args = merged(expanded(settings.vllm_args), given)
    in_file = arguments.value(vllm_args, "--model")
    if in_file and not model and arguments.located(in_file, Path()) != settings.model:
        warn(f"Warning: starting the remembered {settings.model}, though --config names {in_file}.")
    config = config or arguments.value(settings.vllm_args, "--config") or ""
    require_model(settings.model, vllm_args)
    opened.folder.create()
    model = model or settings.model
    raise Exit(job.serve(model, vllm_args, options, config, admin_port, opened.progress))


def attach(
    url: Annotated[str, Option("--url", metavar="URL", help="The vLLM server.")],
    store: StoreDir = None,
    api_key: ApiKey = None,
    admin_port: AdminPortFlag = None,
    host: Annotated[
        str, Option("--host", metavar="ADDRESS", help="Where --admin-port listens.")
    ] = "127.0.0.1",
) -> None:
    """Build prompts' states for a plain `vllm serve` that has only our connector.

    Run it on the engine's machine, with the engine's store. It waits for the server, and outlives
    its restarts. What to follow is the connector's `follow` key.

    Example: prefixstore attach --url http://127.0.0.1:8000 --admin-port 8001
    """
    from prefixstore.client.frontends.client import connect
    from prefixstore.server import hosting
    from prefixstore.server.admin.protocol import AdminPort

    folder = open_store(store).folder
    folder.exists()  # refuses a folder that holds something else
    client = connect(url, api_key, folder)
    where = None if admin_port is None else AdminPort(host, admin_port, [api_key or ""])
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        hosting.attach(folder, client, where)


def _take_settings(store: Store, source: str) -> None:
    from prefixstore.store.bundles.sources import open_source

    try:
        settings = open_source(source).settings(store.settings())
    except PrefixStoreError as error:
        if isinstance(error, UsageError) or not store.settings().model:
            raise
        warn(f"Warning: starting with the remembered settings. {error}")
        return
    with store.write() as txn:
        txn.put_settings(replace(settings, inputs=""))


def _pull_if_possible(store: Store, url: str, trust_settings: bool) -> None:
    """An outage of the bundle's host must not keep down a server that has prompts to serve."""
    from prefixstore.store.bundles.pull import pull

    with ShownProgress() as progress:
        try:
            pulled = pull(store, url, trust_settings=trust_settings, progress=progress)
        except PrefixStoreError as error:
            with store.read() as txn:
                if isinstance(error, UsageError) or not txn.names(limit=1):
                    raise
            progress.note(f"Warning: serving what the store holds, as the pull failed. {error}")
            return
        progress.note(f"Pulled version {pulled.version}.")
        if pulled.replaced:
            progress.note(f"Replaced the text of: {', '.join(pulled.replaced)}")
