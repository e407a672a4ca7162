import json
import os
import subprocess
import sys
from dataclasses import dataclass

import pytest

pytest.register_assert_rewrite("copies", "engines", "servers", "stores")

# Before vLLM is imported. One thread everywhere keeps rounding the same in every engine.
os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    OMP_NUM_THREADS="1",
)
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
for variable in ("PREFIXSTORE_STORE", "VLLM_API_KEY"):
    os.environ.pop(variable, None)

# Root ignores file modes unless it gives up these capabilities.
AS_A_USER = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (os.geteuid() == 0)


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """No test may touch the developer's own store."""
    os.environ["XDG_DATA_HOME"] = str(tmp_path_factory.mktemp("data"))


@pytest.fixture
def store(tmp_path):
    from prefixstore.store.store import Store

    return Store(tmp_path / "store")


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


@pytest.fixture
def cli(capsys):
    """Runs a command in this process."""
    from prefixstore_cli.main import run

    def call(*words):
        capsys.readouterr()
        code = run([str(word) for word in words])
        return Result(code, *capsys.readouterr())

    return call


def command(*words, before=(), **options):
    """Runs a command in a process of its own."""
    line = [*before, sys.executable, "-m", "prefixstore_cli", *map(str, words)]
    done = subprocess.run(line, capture_output=True, text=True, **options)
    return Result(done.returncode, done.stdout, done.stderr)
