"""`serve`: vLLM's OpenAI server, with the connector set up."""

import os
import signal
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from pathlib import Path
from subprocess import Popen
from types import FrameType

from prefixstore.client.frontends.client import connect
from prefixstore.client.frontends.connection import UNIX
from prefixstore.common import arguments
from prefixstore.common.errors import UsageError
from prefixstore.common.options import ADMIN_VARIABLE, ConnectorOptions
from prefixstore.common.progress import Progress
from prefixstore.protocol.presence import Presence, Server
from prefixstore.server.admin.protocol import AdminPort
from prefixstore.server.hosting import beside_server
from prefixstore.server.keeper.roster import Roster
from prefixstore.server.launch.commandline import launchable
from prefixstore.server.launch.guardians import private_folder
from prefixstore.server.launch.process import GRACE_SECONDS, uses_rust, vllm_process
from prefixstore.server.launch.target import connector_arguments
from prefixstore.server.launch.vllm_flags import BUILD_BEFORE_SERVING, worker_arguments
from prefixstore.store.folder import Folder

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGALRM)


def serve(
    model: str,
    vllm_args: Sequence[str],
    options: ConnectorOptions,
    config: str,
    admin_port: int | None,
    progress: Progress,
) -> int:
    """Run until stopped, and return the exit code. A second signal stops it at once.

    `vllm_args` hold the flags of any `config` file.
    """
    _check(vllm_args, options, admin_port, progress)
    store, urls = Folder(options.store), local_urls(vllm_args)
    certificate = arguments.located(arguments.value(vllm_args, "--ssl-certfile") or "", Path())
    words = [*connector_arguments(options, vllm_args), *worker_arguments(vllm_args)]
    rust = uses_rust(model, words)
    if not rust:
        words += BUILD_BEFORE_SERVING
    elif urls and admin_port is None:
        progress.note(
            "vLLM's Rust front end does not serve prefixstore's metrics, readiness or admin "
            "routes. Add --admin-port PORT for those."
        )

    with private_folder() as folder, ExitStack() as stack:
        words = ["serve", *launchable(model, words, folder)]
        name = arguments.located(model, Path.cwd())
        lasting = arguments.without(vllm_args, *arguments.LISTENER, "--model")
        lasting_args = arguments.without_secrets(arguments.anchored(lasting, Path.cwd()))
        server = Server(
            urls[0] if urls else "", certificate, config, name, tuple(map(str, lasting_args))
        )
        stack.enter_context(closing(Presence(store, server)))
        keeping: Future[None] = Future()
        if urls and (rust or admin_port is not None):
            key = _api_keys(vllm_args)[0]
            roster = Roster(store, [connect(each, key, store, certificate) for each in urls])
            where = None if admin_port is None else _admin_port(vllm_args, admin_port)
            keeping = stack.enter_context(beside_server(roster, where, rust, name))
        child = stack.enter_context(vllm_process(words))
        was_stopped = _wait(child, keeping, _seconds_to_stop(vllm_args))
        if keeping.done():
            keeping.result()
    if was_stopped or (child.returncode == 0 and _only_prints(vllm_args)):
        return 0
    # vLLM exits with 0 when its engine dies, and with 2 on wrong usage.
    return 2 if child.returncode == 2 else 1


def _wait(child: "Popen[bytes]", keeping: Future[None], seconds_to_stop: int) -> bool:
    """Until vLLM has ended. Returns whether it was told to."""
    stops = 0

    def stop(number: int, frame: FrameType | None) -> None:
        nonlocal stops
        stops += 1
        os.kill(child.pid, signal.SIGTERM if stops == 1 else signal.SIGKILL)
        # Signalled at the wrong moment of its start-up, vLLM hangs. The alarm is a second stop.
        signal.alarm(seconds_to_stop)

    def stop_if_failed(done: Future[None]) -> None:
        if done.exception() is not None:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    previous = {number: signal.signal(number, stop) for number in _STOP_SIGNALS}
    keeping.add_done_callback(stop_if_failed)
    # Without reaping it, so that its id is still ours when its group is cleared up.
    os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
    signal.alarm(0)
    for number, handler in previous.items():
        signal.signal(number, handler)
    return stops > 0


def _check(
    vllm_args: Sequence[str], options: ConnectorOptions, admin_port: int | None, progress: Progress
) -> None:
    flags = arguments.flags(vllm_args)
    admin_key = os.environ.get(ADMIN_VARIABLE, "").strip()
    if admin_key and admin_key in _api_keys(vllm_args):
        raise UsageError(f"{ADMIN_VARIABLE} is also an API key, which clients hold. Change it.")
    if "--grpc" in flags and (options.follow or admin_port is not None):
        raise UsageError(
            "--follow and --admin-port need vLLM's HTTP routes, which --grpc replaces. "
            "Leave out one or the other."
        )
    if "--headless" in flags:
        if admin_port is not None:
            raise UsageError(
                "--admin-port cannot go with --headless, as this node has no API server. Give it "
                "to `prefixstore attach --url URL` here, with the URL of the node that has one."
            )
        if not _has_only_workers(vllm_args):
            progress.note(
                "A headless node builds and follows only while `prefixstore attach --url "
                "URL` runs beside it, with the URL of the node that has the API server."
            )
    elif admin_port in _ports(vllm_args):
        raise UsageError(f"vLLM itself listens on port {admin_port}. Give another --admin-port.")


def _has_only_workers(vllm_args: Sequence[str]) -> bool:
    """Whether this is a later node of one engine, whose scheduler runs on the first."""
    is_one_engine = arguments.value(vllm_args, "--data-parallel-size") in (None, "1")
    return is_one_engine and arguments.value(vllm_args, "--node-rank") not in (None, "0")


def _api_keys(vllm_args: Sequence[str]) -> list[str]:
    return arguments.values(vllm_args, "--api-key") or [os.environ.get("VLLM_API_KEY", "")]


def _admin_port(vllm_args: Sequence[str], port: int) -> AdminPort:
    """It is as widely reachable as vLLM's own port, and has the same certificate."""
    usual = "127.0.0.1" if arguments.value(vllm_args, "--uds") else "0.0.0.0"
    return AdminPort(
        arguments.value(vllm_args, "--host") or usual,
        port,
        _api_keys(vllm_args),
        arguments.value(vllm_args, "--ssl-certfile"),
        arguments.value(vllm_args, "--ssl-keyfile"),
    )


def _only_prints(vllm_args: Sequence[str]) -> bool:
    return not {"--help", "-h"}.isdisjoint(arguments.flags(vllm_args))


def _seconds_to_stop(vllm_args: Sequence[str]) -> int:
    drain = arguments.value(vllm_args, "--shutdown-timeout") or ""
    return GRACE_SECONDS + (int(drain) if drain.isdecimal() else 0)


def local_urls(vllm_args: Sequence[str]) -> list[str]:
    """Where processes on this machine reach the server."""
    if "--headless" in arguments.flags(vllm_args):
        return []
    if socket := arguments.value(vllm_args, "--uds"):
        return [f"{UNIX}{Path(socket).absolute()}"]
    scheme = "https" if arguments.value(vllm_args, "--ssl-certfile") else "http"
    host = arguments.value(vllm_args, "--host") or "0.0.0.0"
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    host = f"[{host}]" if ":" in host else host
    return [f"{scheme}://{host}:{port}" for port in _ports(vllm_args)]


def _ports(vllm_args: Sequence[str]) -> range:
    """Empty if they are not numbers, which vLLM will refuse."""
    first, number = arguments.value(vllm_args, "--port") or "8000", "1"
    if "--data-parallel-multi-port-external-lb" in arguments.flags(vllm_args):
        number = arguments.value(vllm_args, "--data-parallel-size-local") or number
    if not (first.isdecimal() and number.isdecimal()):
        return range(0)
    return range(int(first), int(first) + int(number))
