"""The package, installed outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from commands import Result
from miniatures import miniature
from servers import VLLM_ARGS, Server, cached

pytestmark = pytest.mark.engine
ROOT = Path(__file__).parent.parent.parent
UV = ROOT / ".lanes" / "uv" / "bin" / "uv"
INTENT = ROOT / "examples" / "intent.txt"


def run(*words, cwd):
    env = os.environ | {"UV_NATIVE_TLS": "1"}
    done = subprocess.run([*map(str, words)], cwd=cwd, env=env, capture_output=True, text=True)
    return Result(done.returncode, done.stdout, done.stderr)


def wheel(folder):
    assert (
        run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=ROOT).code
        == 0
    )
    (built,) = folder.glob("*.whl")
    names = zipfile.ZipFile(built).namelist()
    assert {name.partition("/")[0].partition("-")[0] for name in names} == {
        "prefixstore",
        "prefixstore_cli",
    }
    assert "prefixstore/py.typed" in names
    assert any(name.endswith("licenses/LICENSE") for name in names)
    return built


def git_url(folder):
    """A repository of the working tree, so that uncommitted work is tested too."""
    for name in ("prefixstore", "cli"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init"], ["add", "."], [*author, "commit", "-m", "test"]):
        assert run("git", *words, cwd=folder).code == 0
    return f"git+file://{folder}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_it_installs_without_torch_and_does_the_main_job_beside_vllm(source, tmp_path):
    (tmp_path / "source").mkdir()
    assert run(UV, "venv", "--python", sys.executable, "env", cwd=tmp_path).code == 0
    locked = re.findall(r"^\S+==\S+", (ROOT / "scripts/lanes/cpu.txt").read_text(), re.MULTILINE)
    (tmp_path / "pins").write_text("\n".join(locked))  # the versions that a vLLM environment has
    words = ["pip", "install", "--python", "env", "-c", "pins", source(tmp_path / "source")]
    installed = run(UV, *words, cwd=tmp_path)
    assert installed.code == 0, installed.err
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    assert not {"torch", "triton", "vllm"} & {path.name for path in packages.iterdir()}

    program, store = tmp_path / "env/bin/prefixstore", ["--store", "store"]
    register = [
        program,
        "register",
        INTENT,
        *store,
        "--model",
        miniature("qwen3.5-small"),
        "--json",
    ]
    assert run(program, "list", "--json", *store, cwd=tmp_path).json() == []
    for words in (register, [program, "serve", *store]):
        assert run(*words, cwd=tmp_path).refused("needs vLLM", "pip install")

    # Now beside vLLM. The lane's own .pth files are not read, so the checkout stays out of reach.
    (packages / "lane.pth").write_text(sysconfig.get_path("purelib"))
    origin = run(
        "env/bin/python", "-c", "import prefixstore; print(prefixstore.__file__)", cwd=tmp_path
    )
    assert origin.out.startswith(str(packages))
    if source is git_url:  # the same files
        return
    (built,) = run(*register, "--", *VLLM_ARGS, cwd=tmp_path).json()
    with Server([program, "serve", *store], tmp_path / "log", cwd=tmp_path) as server:
        assert cached(server.chat(INTENT.read_text(), "Hello")) == built["tokens"] > 400
