"""`serve`: vLLM's OpenAI server, with the connector set up."""

import os
import signal
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from types import FrameType

from prefixstore import arguments
from prefixstore.control import renderer
from prefixstore.control.presence import Presence
from prefixstore.errors import UsageError
from prefixstore.frontends.connection import UNIX
from prefixstore.launch.commandline import launchable
from prefixstore.launch.guardians import private_folder
from prefixstore.launch.process import GRACE_SECONDS, vllm_process
from prefixstore.launch.target import connector_arguments
from prefixstore.launch.vllm_flags import BUILD_BEFORE_SERVING, RUST_VARIABLE, worker_arguments
from prefixstore.options import ADMIN_VARIABLE, ConnectorOptions
from prefixstore.store.folder import Folder

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGALRM)


def serve(model: str, vllm_args: Sequence[str], options: ConnectorOptions, config: str) -> int:
    """Run until stopped, and return the exit code. A second signal stops it at once.

    `vllm_args` hold the flags of any `config` file.
    """
    if os.environ.get(RUST_VARIABLE, "0") != "0":
        raise UsageError(
            f"`serve` cannot run with {RUST_VARIABLE}, as vLLM's Rust front end loads no "
            "middleware. Unset it."
        )
    words = [
        *connector_arguments(options, vllm_args),
        *BUILD_BEFORE_SERVING,
        *worker_arguments(vllm_args),
    ]
    keys = arguments.values(vllm_args, "--api-key") or [os.environ.get("VLLM_API_KEY", "")]
    if (admin_key := os.environ.get(ADMIN_VARIABLE, "").strip()) and admin_key in keys:
        raise UsageError(f"{ADMIN_VARIABLE} is also an API key, which clients hold. Change it.")
    stops = 0

    with private_folder() as folder, ExitStack() as stack:
        words = ["serve", *launchable(model, words, folder)]
        certificate = arguments.located(arguments.value(vllm_args, "--ssl-certfile") or "", Path())
        address = {"url": local_url(vllm_args), "certificate": certificate, "config": config}
        stack.enter_context(closing(Presence(Folder(options.store), **address)))
        headless = "--headless" in arguments.flags(vllm_args)
        told = {} if headless else {renderer.FOLDER_VARIABLE: str(folder)}
        child = stack.enter_context(vllm_process(words, env=os.environ | told))

        def stop(number: int, frame: FrameType | None) -> None:
            nonlocal stops
            stops += 1
            os.kill(child.pid, signal.SIGTERM if stops == 1 else signal.SIGKILL)
            # Signalled at the wrong moment of its start-up, vLLM hangs. The alarm is a second stop.
            signal.alarm(_seconds_to_stop(vllm_args))

        previous = {number: signal.signal(number, stop) for number in _STOP_SIGNALS}
        # Without reaping it, so that its id is still ours when its group is cleared up.
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        signal.alarm(0)
        for number, handler in previous.items():
            signal.signal(number, handler)
    if stops or (child.returncode == 0 and _only_prints(vllm_args)):
        return 0
    # vLLM exits with 0 when its engine dies, and with 2 on wrong usage.
    return 2 if child.returncode == 2 else 1


def _only_prints(vllm_args: Sequence[str]) -> bool:
    return not {"--help", "-h"}.isdisjoint(arguments.flags(vllm_args))


def _seconds_to_stop(vllm_args: Sequence[str]) -> int:
    drain = arguments.value(vllm_args, "--shutdown-timeout") or ""
    return GRACE_SECONDS + (int(drain) if drain.isdecimal() else 0)


def local_url(vllm_args: Sequence[str]) -> str:
    """Where commands on this machine reach the server."""
    if "--headless" in arguments.flags(vllm_args):
        return ""
    if socket := arguments.value(vllm_args, "--uds"):
        return f"{UNIX}{Path(socket).absolute()}"
    scheme = "https" if arguments.value(vllm_args, "--ssl-certfile") else "http"
    host = arguments.value(vllm_args, "--host") or "0.0.0.0"
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    port = arguments.value(vllm_args, "--port") or "8000"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
