"""The GPU benchmark's child processes, none of which outlives it, even after a `kill -9`."""

import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from prefixstore.common.errors import PrefixStoreError
from prefixstore.server.launch.guardians import guarded_group

# Only against a hang. A first start may spend many minutes compiling kernels.
PATIENCE_SECONDS = 1200
_STOP_SECONDS = 30
_CAUSE = re.compile(r"(Error|Exception|error): ")
_CONSEQUENCE = re.compile(r"WARNING|root cause|initialization failed|EngineDeadError")


def search_path() -> str:
    """PATH as in an activated environment. Without `ninja` on it, vLLM turns off FlashInfer."""
    return os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])


@contextmanager
def child(
    line: Sequence[str], env: Mapping[str, str], log: Path, stdout: IO[bytes] | None = None
) -> Iterator["subprocess.Popen[bytes]"]:
    """`env` is added to our own. Output is added to `log`, but for any that goes to `stdout`."""
    inherited = {name: text for name, text in os.environ.items() if name != "VLLM_API_KEY"}
    with log.open("ab") as output:
        process = subprocess.Popen(
            line,
            stdin=subprocess.DEVNULL,
            stdout=stdout or output,
            stderr=output,
            env={**inherited, **env, "PATH": search_path()},
            start_new_session=True,
        )
    with guarded_group(process.pid):
        try:
            yield process
        finally:
            try:
                process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_STOP_SECONDS)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()


def output_of(line: Sequence[str], env: Mapping[str, str], log: Path) -> str:
    with tempfile.TemporaryFile() as stdout:
        with child(line, env, log, stdout) as process, suppress(subprocess.TimeoutExpired):
            process.wait(PATIENCE_SECONDS)
        if process.returncode:
            raise PrefixStoreError(f"A command failed or hung. {last_error(log)}")
        stdout.seek(0)
        return stdout.read().decode(errors="replace").strip()


def last_error(log: Path) -> str:
    """The log's last line that names a cause, or else its last line."""
    lines = log.read_text(errors="replace").strip().splitlines()
    causes = [each for each in lines if _CAUSE.search(each) and not _CONSEQUENCE.search(each)]
    return f"Its log says: {(causes or lines)[-1].strip()[:400]}" if lines else "Its log is empty."
