import os
from pathlib import Path

import pytest

pytest.register_assert_rewrite(
    "alerts", "commands", "copies", "engines", "model_engine", "servers", "stores"
)

# Before vLLM is imported. One thread everywhere keeps rounding the same in every engine.
os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    OMP_NUM_THREADS="1",
)
SHIM = str(Path(__file__).parent.parent / "scripts" / "lanes" / "shim")
paths = filter(None, [os.environ.get("PYTHONPATH"), SHIM])
os.environ.update(LANE_FORK="1", PYTHONPATH=os.pathsep.join(paths))
# The tests start hundreds of processes, which start faster with cached bytecode and huge pages.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ["GLIBC_TUNABLES"] = "glibc.malloc.hugetlb=1:glibc.malloc.top_pad=67108864"
if not Path("/dev/nvidiactl").exists():
    # Even an eager CPU engine would compile for 20 seconds.
    os.environ.setdefault("TORCH_COMPILE_DISABLE", "1")
    os.environ["LANE_RARE_GC"] = "1"
    import rare_gc  # noqa: F401
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
if os.environ.get("LANE_CUDA"):
    import portable  # noqa: F401
for variable in ("PREFIXSTORE_STORE", "PREFIXSTORE_ADMIN_KEY", "VLLM_API_KEY"):
    os.environ.pop(variable, None)


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """No test may touch the developer's own store."""
    os.environ["XDG_DATA_HOME"] = str(tmp_path_factory.mktemp("data"))


@pytest.fixture(autouse=True)
def scripted_engines_end():
    yield
    from scripted import RUNNING

    while RUNNING:
        RUNNING[-1].close()


@pytest.fixture
def store(tmp_path):
    from prefixstore.store.store import Store

    return Store(tmp_path / "store")


@pytest.fixture
def cli(capsys):
    """Runs a command in this process."""
    from commands import Result
    from prefixstore_cli.main import run

    def call(*words):
        capsys.readouterr()
        code = run([str(word) for word in words])
        return Result(code, *capsys.readouterr())

    return call


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")
