"""Running vLLM as a child that never outlives us."""

import ctypes
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import httpx

from prefixstore.client.frontends.client import Client
from prefixstore.client.frontends.connection import LIMITS, TIMEOUT
from prefixstore.common import arguments
from prefixstore.common.errors import PrefixStoreError, UsageError
from prefixstore.common.options import CONNECTOR
from prefixstore.common.versions import installed_vllm
from prefixstore.server.launch.commandline import expanded, launchable
from prefixstore.server.launch.guardians import guarded_group, private_folder
from prefixstore.server.launch.vllm_flags import RUST_VARIABLE, rust_setting
from prefixstore.store.folder import Folder

_PYTHON = (sys.executable, "-P", "-m")
_PR_SET_PDEATHSIG = 1
GRACE_SECONDS = 15
_ERROR_LINE = re.compile(r"(?:^|\] +|\) +)([\w.]*(?:Error|Exception))(?:: (.+)|$)")
_CONSEQUENCES = (
    "initialization failed",
    "See root cause",
    "Worker failed with error",
    "EngineCore encountered",
    "EngineDeadError",
)
_ENGINE_LINE = re.compile(r"\((?:EngineCore|Worker)")


def uses_rust(model: str, vllm_args: Sequence[str]) -> bool:
    """Whether `vllm serve` would have its Rust front end. Under auto, vLLM itself is asked."""
    if (setting := rust_setting()) != "auto":
        return setting == "on"
    with private_folder() as folder:
        words = ["serve", *launchable(model, vllm_args, folder)]
        line = [*_PYTHON, "prefixstore.compat.front_end_choice", *words]
        # If this fails, so will the server, which then says why.
        asked = subprocess.run(line, stdin=subprocess.DEVNULL, capture_output=True)
    return asked.stdout.splitlines()[-1:] == [b"rust"]


def _environment(words: Sequence[str], given: Mapping[str, str]) -> dict[str, str]:
    env = dict(given)
    # CPU vLLM keeps one more core back for any connector, which ours has no use for. On a GPU the
    # variable would only change the key of vLLM's compile cache.
    if env.get("VLLM_TARGET_DEVICE", "").lower() == "cpu" or "cpu" in installed_vllm():
        env.setdefault("VLLM_CPU_NUM_OF_RESERVED_CPU", "1")
    # vLLM refuses expandable segments with any connector, since some register physical memory. Ours
    # does not. torch takes the same settings under its newer name, which vLLM does not check.
    transfer = arguments.json_object(arguments.value(expanded(words), "--kv-transfer-config") or "")
    if transfer.get("kv_connector") == CONNECTOR and "PYTORCH_CUDA_ALLOC_CONF" in env:
        env.setdefault("PYTORCH_ALLOC_CONF", env.pop("PYTORCH_CUDA_ALLOC_CONF"))
    return env


@contextmanager
def vllm_process(
    words: Sequence[str], output: IO[bytes] | None = None, env: Mapping[str, str] = os.environ
) -> Iterator["subprocess.Popen[bytes]"]:
    """`vllm WORDS` in a process group of its own, all of which is gone afterwards."""
    prctl = ctypes.CDLL(None).prctl
    child = subprocess.Popen(
        [*_PYTHON, "vllm.entrypoints.cli.main", *words],
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        env=_environment(words, env),
        start_new_session=True,
        preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
    )
    with guarded_group(child.pid):
        try:
            yield child
        finally:
            try:
                child.terminate()
                with suppress(subprocess.TimeoutExpired):
                    child.wait(GRACE_SECONDS)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
                child.wait()


@contextmanager
def private_server(
    command: Sequence[str],
    model: str,
    vllm_args: Sequence[str],
    rust: bool = False,
    store: Folder | None = None,
) -> Iterator[Client]:
    """A vLLM server for this process alone, on a Unix socket in a private folder.

    `store` is the one that its connector is given, if it has one.
    """
    with private_folder() as folder:
        socket, log = f"{folder}/socket", folder / "log"
        kept = arguments.without(expanded(vllm_args), *arguments.LISTENER)
        words = [*command, *launchable(model, kept, folder), "--uds", socket]
        env = {name: text for name, text in os.environ.items() if name != "VLLM_API_KEY"}
        env[RUST_VARIABLE] = str(int(rust))
        transport = httpx.HTTPTransport(uds=socket, limits=LIMITS)
        with (
            log.open("wb") as output,
            vllm_process(words, output, env) as child,
            httpx.Client(transport=transport, base_url="http://vllm", timeout=TIMEOUT) as http,
        ):
            while not _is_up(http):
                if child.poll() is not None:
                    raise _failure(log)
                time.sleep(0.1)
            try:
                client = Client(http, socket, store)
                client.process = child.pid
                yield client
            except PrefixStoreError:
                if not _is_up(http):
                    raise _failure(log) from None
                raise


def _is_up(http: httpx.Client) -> bool:
    with suppress(httpx.TransportError):
        return http.get("/health").is_success
    return False


def _failure(log: Path) -> PrefixStoreError:
    """The cause in vLLM's log, without its tracebacks. The engine's own comes before any other."""
    text = log.read_text(errors="replace")
    if usage := re.search(r"^[\w. ]+: error: (.+)", text, re.MULTILINE):
        return UsageError(
            f"vLLM rejected its arguments: {usage[1][:400]}. See `vllm serve --help`."
        )
    errors = [
        (match[1], match[2] or match[1])
        for line in sorted(text.splitlines(), key=lambda each: bool(_ENGINE_LINE.search(each)))
        if "WARNING" not in line and (match := _ERROR_LINE.search(line))
    ]
    if ours := [message for kind, message in errors if kind.startswith("prefixstore.")]:
        return PrefixStoreError(ours[0])
    causes = [text for kind, text in errors if not any(c in kind + text for c in _CONSEQUENCES)]
    if invalid := re.search(r"Value error, (.+?) \[type=", text, re.DOTALL):
        causes.append(invalid[1])
    with tempfile.NamedTemporaryFile(
        "w", prefix="prefixstore-", suffix=".log", delete=False
    ) as kept:
        kept.write(text)
    cause = (
        causes[-1][:400].rstrip(".") if causes else "it gave no reason, so it may have been killed"
    )
    return PrefixStoreError(f"vLLM stopped: {cause}. Its whole log is in {kept.name}.")
