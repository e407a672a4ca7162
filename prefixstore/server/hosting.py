"""Hosting the keeper outside vLLM: in the process of `serve`, or of `attach`."""

import logging
import threading
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing, contextmanager, suppress
from importlib.util import find_spec

from prefixstore.client.frontends.client import Client
from prefixstore.common.display import count
from prefixstore.common.errors import PrefixStoreError
from prefixstore.common.log import log
from prefixstore.common.threads import in_thread
from prefixstore.protocol.presence import Presence, Server
from prefixstore.server.admin.protocol import AdminPort
from prefixstore.server.keeper.keeper import TICK_SECONDS, Keeper
from prefixstore.server.keeper.roster import Roster
from prefixstore.store.folder import Folder


@contextmanager
def beside_server(
    roster: Roster, admin_port: AdminPort | None, keeps: bool, model: str = ""
) -> Iterator[Future[None]]:
    """The future fails if a proof does, and that is to stop the server.

    Unless this process `keeps`, the middleware does, and only the admin port is served here.
    """
    stopped = threading.Event()
    with ExitStack() as stack:
        stack.enter_context(_logging_here())
        if admin_port is not None:
            _require_server_packages()
            from prefixstore.server.admin.port import serving

            stack.enter_context(serving(admin_port, roster))
        stack.callback(stopped.set)
        if keeps:
            yield in_thread(Keeper(roster, stopped, model).run)
        else:
            yield in_thread(lambda: _keep_fresh(roster, stopped))


def attach(folder: Folder, client: Client, admin_port: AdminPort | None) -> None:
    """Run until interrupted. Commands are told of the URL while its server is on this store."""
    roster = Roster(folder, [client])
    with beside_server(roster, admin_port, keeps=True) as keeping:
        while not keeping.done():
            log.info(
                "prefixstore: waiting for an engine of %s on %s.", client.shown_url, folder.path
            )
            while not (roster.engines or keeping.done()):
                wait([keeping], TICK_SECONDS)
            with closing(Presence(folder, Server(client.shown_url.rstrip("/")))):
                log.info("prefixstore: attached to %s.", count(len(roster.engines), "engine"))
                while roster.engines and not keeping.done():
                    wait([keeping], TICK_SECONDS)
        keeping.result()


def _keep_fresh(roster: Roster, stopped: threading.Event) -> None:
    while not stopped.wait(TICK_SECONDS):
        with suppress(PrefixStoreError):  # the server is not up yet
            roster.refresh()


def _require_server_packages() -> None:
    if not all(map(find_spec, ("fastapi", "uvicorn"))):
        raise PrefixStoreError(
            "--admin-port needs packages that come with vLLM. Without it, run: pip install fastapi "
            "uvicorn"
        )


@contextmanager
def _logging_here() -> Iterator[None]:
    """Inside vLLM's processes, it is vLLM that sets up the log."""
    handler = logging.StreamHandler()
    handler.setFormatter(
        logging.Formatter("%(levelname)s %(asctime)s %(message)s", "%m-%d %H:%M:%S")
    )
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.propagate = True
