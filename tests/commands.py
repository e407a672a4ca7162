"""Running the command line, and judging what it printed."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass

# Root ignores file modes unless it gives up these capabilities.
AS_A_USER = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (os.geteuid() == 0)


@dataclass
class Result:
    code: int
    out: str
    err: str

    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)

    def refused(self, *phrases, code=1):
        """A short error with no traceback that holds every phrase."""
        assert self.code == code, self.out + self.err
        assert "Traceback" not in self.err
        assert len(self.err) < 1500
        for phrase in phrases:
            assert phrase in self.err
        return True


def command(*words, before=(), **options):
    """Runs a command in a process of its own."""
    line = [*before, sys.executable, "-m", "prefixstore_cli", *map(str, words)]
    done = subprocess.run(line, capture_output=True, text=True, **options)
    return Result(done.returncode, done.stdout, done.stderr)


def without_vllm(*words, **options):
    """As on a machine that has only this package."""
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['vllm', 'torch', 'fastapi']))\n"
        "from prefixstore_cli.main import main; sys.exit(main())"
    )
    line = [sys.executable, "-c", script, *map(str, words)]
    done = subprocess.run(line, capture_output=True, text=True, **options)
    return Result(done.returncode, done.stdout, done.stderr)
