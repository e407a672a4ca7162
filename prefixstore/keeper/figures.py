"""Getting a server's figures, from its /metrics or from its engines' sockets."""

from contextlib import suppress

from prefixstore.control.channel import sockets_on
from prefixstore.diagnose.savings import ask_engines, parse_metrics
from prefixstore.errors import PrefixStoreError
from prefixstore.frontends.client import Client, connect
from prefixstore.frontends.connection import UNIX, open_http
from prefixstore.keeper.roster import Roster
from prefixstore.runtime.telemetry import Amounts
from prefixstore.store.folder import Folder


def engine_figures(folder: Folder, url: str | None, api_key: str | None) -> list[Amounts]:
    """Those of each engine of the server at `url`, or else of each engine on the store."""
    if not url:
        if engines := sockets_on(folder):
            return ask_engines(engines)
        raise PrefixStoreError(
            f"No server is running on the store at {folder.path}. Start one with `prefixstore "
            "serve`, or name one with --store or --url."
        )
    socket = url.removeprefix(UNIX) if url.startswith(UNIX) else None
    page = Client(open_http(url, api_key, remote=True), socket).request("GET", "/metrics")
    with suppress(ValueError):
        if figures := parse_metrics(page.text):
            return figures
    if found := Roster(folder, [connect(url, api_key, folder)]).refresh():
        return ask_engines([engine.address for engine in found])
    raise PrefixStoreError(
        "That server shows no metrics of prefixstore's. If it runs with the connector, give the "
        "URL of its --admin-port, or its store with --store."
    )
