"""Options that several commands share."""

from typing import Annotated

from typer import Option

from prefixstore.display import parse_size
from prefixstore.options import STORE_VARIABLE, ConnectorOptions, store_path
from prefixstore.store.records import Settings
from prefixstore.store.store import Store
from prefixstore_cli.output import ShownProgress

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
    Option("--url", metavar="URL", help="Use this running server, which must share the store."),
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
TrustSettings = Annotated[
    bool,
    Option(
        "--trust-settings",
        help="Also take the bundle's model, vLLM arguments and budgets. They can run code.",
    ),
]


def open_store(folder: str | None) -> Store:
    return Store(store_path(folder), ShownProgress())


def connector_options(
    store: Store, settings: Settings, device: str | None, host: str | None
) -> ConnectorOptions:
    return ConnectorOptions(
        store.path,
        settings.device_budget if device is None else parse_size(device, "--device-budget"),
        settings.host_budget if host is None else parse_size(host, "--host-budget"),
    )
