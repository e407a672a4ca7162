"""The manual's `console` examples, run against a real server.

Figures and ids may differ from those shown. UPDATE_MANUAL=1 writes the real output into the pages.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from cases import chat
from miniatures import miniature
from servers import SERVE, VLLM_ARGS, Server

pytestmark = pytest.mark.engine
ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"(?<=```console\n).*?(?=```)", re.DOTALL)
EXAMPLE = re.compile(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
# The walk comes first, as it shows what a new server has saved.
PAGES = sorted(
    (
        page
        for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
        if BLOCK.search(page.read_text())
    ),
    key=lambda page: (page.name != "getting-started.md", page.name),
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("manual")


@pytest.fixture(scope="module")
def server(folder):
    words = [*SERVE, miniature("qwen3.5"), "--store", folder / "store", *VLLM_ARGS, "--learn"]
    with Server(words, folder / "log") as started:
        yield started


@pytest.fixture
def shell(folder, server, cli, tmp_path):
    """In a folder with the examples and a log, beside a server that holds nothing."""
    held = [each["name"] for each in cli("list", "--json", "--store", folder / "store").json()]
    held += [each["id"] for each in cli("learned", "--json", "--store", folder / "store").json()]
    assert not held or cli("remove", *held, "--store", folder / "store").code == 0
    examples = shutil.copytree(ROOT / "examples", tmp_path / "examples")
    queries = (examples / "queries.txt").read_text().splitlines()
    log = (json.dumps(chat((examples / "intent.txt").read_text(), each)) for each in queries)
    (tmp_path / "requests.jsonl").write_text("\n".join(log))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "PREFIXSTORE_STORE": str(folder / "store")}

    def run(command):
        command = command.replace("http://127.0.0.1:8000", server.url)
        done = subprocess.run(command, shell=True, cwd=tmp_path, env=env, capture_output=True)
        assert done.returncode == 0, (command, done.stderr.decode())
        return done.stdout.decode().replace(f"{folder}/", "").replace(f"{tmp_path}/", "")

    return run


def gist(output):
    return re.sub(r"\b[0-9a-f]{10,}\b|\d[\d,.e-]*", "0", output).split()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_example_prints_what_the_page_shows(page, shell):
    is_update = bool(os.environ.get("UPDATE_MANUAL"))

    def checked(example):
        command, shown = example.groups()
        output = shell(command)
        assert is_update or gist(output) == gist(shown), f"$ {command}\n{output}"
        return f"$ {command}\n{output}"

    text = BLOCK.sub(lambda block: EXAMPLE.sub(checked, block[0]), page.read_text())
    if is_update:
        page.write_text(text)
