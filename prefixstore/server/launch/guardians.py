"""Clearing up after a `kill -9`, which lets none of our own code run.

A guardian is a shell that reads a pipe from us. If the pipe ends before we dismiss it, we died.
"""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from prefixstore.protocol.scratch import scratch_folder

# vLLM gets SIGTERM when we die, but ignores it at some moments of its start-up.
_END_GROUP = """
for second in 1 2 3 4 5; do kill -s 0 -- "-$TARGET" || exit; sleep 1; done
kill -s KILL -- "-$TARGET"
"""
# Again once vLLM has gone, in case it was writing there.
_REMOVE_FOLDER = 'rm -rf -- "$TARGET"; sleep 6; rm -rf -- "$TARGET"'


@contextmanager
def private_folder() -> Iterator[Path]:
    """A temporary folder that goes with us. If its guardian dies too, the next one clears it."""
    parent = Path(tempfile.gettempdir())
    with scratch_folder(parent, "prefixstore-") as path, _guardian(_REMOVE_FOLDER, str(path)):
        yield path


@contextmanager
def guarded_group(leader: int) -> Iterator[None]:
    with _guardian(_END_GROUP, str(leader)):
        yield


@contextmanager
def _guardian(script: str, target: str) -> Iterator[None]:
    guardian = subprocess.Popen(
        ["/bin/sh", "-c", f"read -r dismissed && exit; {script}"],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        env={"PATH": os.defpath, "TARGET": target},
        start_new_session=True,
    )
    try:
        yield
    finally:
        guardian.communicate(b"\n")
