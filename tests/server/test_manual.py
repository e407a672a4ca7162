"""The manual's `console` examples, run against a real server.

Only ids, times and log-probabilities may differ from those shown. UPDATE_MANUAL=1 writes the real
output into the pages.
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
VARYING = re.compile(r"\b[0-9a-f]{10}\b|\b\d\.\d{4}\b|\b\d+ s ago")
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if BLOCK.search(page.read_text())
]


def new_server(folder):
    words = [*SERVE, miniature("qwen3.5"), "--store", folder / "store", *VLLM_ARGS, "--learn"]
    return Server(words, folder / "log")


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with new_server(folder := tmp_path_factory.mktemp("manual")) as server:
        yield folder, server


@pytest.fixture
def place(page, request, tmp_path_factory):
    """A folder and its server. A page that sends traffic has its own, as a server remembers it."""
    if "$ python examples/" in page.read_text():
        with new_server(folder := tmp_path_factory.mktemp("walk")) as server:
            yield folder, server
    else:
        yield request.getfixturevalue("shared")


@pytest.fixture
def shell(place, cli, tmp_path):
    """In a folder with the examples and a log, beside a server that holds nothing."""
    folder, server = place
    held = [each["name"] for each in cli("list", "--json", "--store", folder / "store").json()]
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
    return VARYING.sub("0", output).split()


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
