"""Options that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from prefixstore.common.display import parse_size
from prefixstore.common.errors import UsageError
from prefixstore.common.options import STORE_VARIABLE, ConnectorOptions, store_path
from prefixstore.store.records import Settings
from prefixstore.store.store import Store
from prefixstore_cli.output import ShownProgress

if TYPE_CHECKING:
    from prefixstore.server.admin.admin_client import Admin

StoreDir = Annotated[
    str | None,
    Option(
        "--store",
        metavar="DIR",
        help=f"The store's folder. Default: ${STORE_VARIABLE}, or ~/.local/share/prefixstore.",
    ),
]
AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Model = Annotated[
    str | None,
    Option("--model", metavar="MODEL", help="Hub name or folder. Default: the remembered one."),
]
Url = Annotated[
    str | None,
    Option(
        "--url",
        metavar="URL",
        help="Use this running server: on this store, or with $PREFIXSTORE_ADMIN_KEY.",
    ),
]
ApiKey = Annotated[
    str | None,
    Option("--api-key", metavar="KEY", envvar="VLLM_API_KEY", help="The server's API key."),
]
OwnEngine = Annotated[
    bool, Option("--own-engine", help="Load the model even though a server is running.")
]
Raw = Annotated[
    bool, Option("--raw", help="Text is the start of a completion prompt, not a system message.")
]
DeviceBudget = Annotated[
    str | None,
    Option("--device-budget", metavar="SIZE", help="GPU memory for states on each worker: 2GiB."),
]
HostBudget = Annotated[
    str | None,
    Option("--host-budget", metavar="SIZE", help="Host memory for states on each worker: 8GiB."),
]
NoBuild = Annotated[
    bool, Option("--no-build", help="Store the text alone, for servers to build. Needs no vLLM.")
]
Follow = Annotated[
    str | None,
    Option(
        "--follow",
        metavar="SOURCE",
        help="Keep up with a URL that `push` publishes to, or a manifest.",
    ),
]
FollowInterval = Annotated[
    float | None,
    Option("--follow-interval", metavar="SECONDS", help="How often to look at it. Default: 10."),
]
Learn = Annotated[
    bool | None,
    Option(
        "--learn/--no-learn",
        help="Find and serve the prefixes that requests share.",
        show_default=False,
    ),
]
LearnBudget = Annotated[
    str | None,
    Option("--learn-budget", metavar="SIZE", help="Memory for learned states on each worker."),
]
UntestedVllm = Annotated[
    str,
    Option(
        "--untested-vllm",
        metavar="POLICY",
        help="On a vLLM version that we have not tested: prove (check that hits are "
        "right first), allow (do not check) or fatal (check, and stop if that fails).",
    ),
]
TrustSettings = Annotated[
    bool,
    Option(
        "--trust-settings",
        help="Also take the source's model, vLLM arguments and budgets. They can run code.",
    ),
]


def open_store(folder: str | None) -> Store:
    return Store(store_path(folder), ShownProgress())


def open_admin(store: Store, url: str | None, api_key: str | None) -> "Admin | None":
    """The server's admin routes, unless the command is to use the store here."""
    if not url:
        return None
    from prefixstore.server.launch.target import Target, admin_for

    return admin_for(store, Target(url, api_key))


def with_source(
    options: ConnectorOptions, follow: str | None, interval: float | None
) -> ConnectorOptions:
    if not follow:
        if interval is not None:
            raise UsageError("--follow-interval needs a source. Add --follow SOURCE.")
        return options
    from prefixstore.store.bundles.remote import url_parts

    source = follow if url_parts(follow) else str(Path(follow).expanduser().absolute())
    more: dict[str, object] = {"follow": source} | (
        {} if interval is None else {"follow_interval": interval}
    )
    return options.changed(more)


def with_learning(
    options: ConnectorOptions, settings: Settings, learn: bool | None, budget: str | None
) -> ConnectorOptions:
    if not (bool(settings.learn) if learn is None else learn):
        if budget is not None:
            raise UsageError("--learn-budget is for learning, which is off. Add --learn.")
        return options
    remembered = settings.learn_budget if isinstance(settings.learn_budget, int) else None
    size = remembered if budget is None else parse_size(budget, "--learn-budget")
    return options.changed({"learn": True, "learn_budget": size})


def connector_options(
    store: Store, settings: Settings, device: str | None, host: str | None
) -> ConnectorOptions:
    return ConnectorOptions(
        store.path,
        settings.device_budget if device is None else parse_size(device, "--device-budget"),
        settings.host_budget if host is None else parse_size(host, "--host-budget"),
    )
