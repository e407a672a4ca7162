"""Every kind of change to the store, under a server that is kept busy."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from msgspec.structs import replace

from commands import command
from engines import FAULT, ROUNDING, stored, tokens, zeroed
from miniatures import miniature
from prefixstore.prompts.prompt import Prompt
from prefixstore.protocol import presence
from prefixstore.protocol.channel import sockets_on
from prefixstore.protocol.tickets import cold_salt
from prefixstore.store.records import pack_tokens, state_id
from prefixstore.store.store import Store
from servers import SERVE, VLLM_ARGS, Server, engine_has_begun, is_alive
from stores import eventually, stopped_writer
from synthetic import MadeUp, commit

pytestmark = pytest.mark.engine
MODEL, LENGTH, ONE_STATE = "qwen3.5-small", 40, 600_000


def request(name):
    return tokens(LENGTH, name) + tokens(4, "suffix")


def run(*words):
    result = command(*words)
    assert result.code == 0, result.err
    return result


def write_prompts(folder, names):
    folder.mkdir()
    for name in names:
        body = {"prompt_token_ids": request(name)[:LENGTH]}
        (folder / f"{name}.json").write_text(json.dumps(body))
    return folder


def lookalikes(store, number):
    """Prompts for the same engine that all have one state's bytes, so that they take no room."""
    _, binding, fingerprint, _, shards = stored(store, "hot0")
    for name in map("pulled{}".format, range(number)):
        prompt = Prompt(name, json.dumps({"prompt_token_ids": request(name)[:LENGTH]}))
        packed = pack_tokens(request(name)[:LENGTH])
        states = (state_id(fingerprint.id, "", packed),)
        own = replace(binding, name=name, source=prompt.source, states=states)
        yield MadeUp(prompt, own, fingerprint, {packed: shards})


def test_no_request_fails_and_no_hot_prompt_misses(store, tmp_path, monkeypatch):
    monkeypatch.setenv("PREFIXSTORE_STORE", str(store.path))
    hot, bulk, url = ["hot0", "hot1"], [f"bulk{n}" for n in range(70)], tmp_path / "bundle"
    words = [*SERVE, miniature(MODEL), *VLLM_ARGS, "--host-budget", 4 * ONE_STATE]
    stop = threading.Event()

    def cold(name):
        return server.ask(request(name), cache_salt=cold_salt())

    def assert_hit(name, right=None):
        answer = server.ask(request(name))
        assert answer.cached == LENGTH, name
        assert answer.distance(right or cold(name)) < ROUNDING, name

    def keep_asking(name):
        right, asked = cold(name), 0
        while not stop.is_set():
            assert_hit(name, right)
            asked += 1
        return asked

    def change_everything():
        run("register", write_prompts(tmp_path / "bulk", bulk), "--common")
        for name in bulk[::-23]:
            assert_hit(name)
        run("push", url)

        # Version 2 adds many prompts, and has wrong bytes for one that is in memory.
        source = Store(tmp_path / "source")
        run("pull", url, "--store", source.path)
        commit(source, lookalikes(store, 2000))
        with zeroed(source, "bulk0", "recurrent"):
            run("push", url, "--store", source.path)
        run("pull", url)
        assert server.ask(request("pulled1999")).cached == LENGTH
        assert server.ask(request("bulk0")).distance(cold("bulk0")) > FAULT

        run("pull", url, "--version", 1, "--prune")
        assert server.ask(request("pulled1999")).cached == 0
        assert_hit("bulk0")
        backup = shutil.copytree(
            store.path, tmp_path / "backup", ignore=shutil.ignore_patterns("run")
        )

        run("remove", *bulk[10:])
        assert server.ask(request("bulk69"), cache_salt="tenant").cached == 0
        collected = run("gc", "--json").json()
        assert collected["bytes_after"] < collected["bytes_before"] / 3
        assert_hit("bulk1")

        with stopped_writer(store), ThreadPoolExecutor(5) as crowd:
            for _ in range(2):
                answers = crowd.map(server.ask, map(request, bulk[2:7]))
                assert [answer.cached for answer in answers] == [0] * 5
        eventually(lambda: server.ask(request("bulk6")).cached)

        store.path.rename(tmp_path / "replaced")
        backup.rename(store.path)
        eventually(lambda: presence.servers(store.folder) and sockets_on(store.folder))
        assert "Loading" not in run("register", write_prompts(tmp_path / "last", ["last"])).err
        for name in ("last", "bulk69"):
            assert_hit(name)

    with Server(words, tmp_path / "log") as server, ThreadPoolExecutor() as pool:
        run("register", write_prompts(tmp_path / "hot", hot))
        clients = [pool.submit(keep_asking, name) for name in hot]
        try:
            change_everything()
        finally:
            stop.set()
        assert min(client.result() for client in clients) > 50
        assert "damaged" not in server.metric("vllm:prefixstore_misses_total", "reason")


@pytest.mark.parametrize("verb", ["serve", "register"])
def test_kill_9_while_vllm_starts_leaves_no_process_and_no_folder(store, tmp_path, verb):
    prompts, model = write_prompts(tmp_path / "prompts", ["p"]), miniature(MODEL)
    words = [model, "--host", "127.0.0.1"] if verb == "serve" else [prompts, "--model", model]
    line = [sys.executable, "-m", "prefixstore_cli", verb, "--store", store.path, *words]
    with tempfile.TemporaryDirectory() as temporary:  # short enough for a socket's name
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        env = os.environ | {"TMPDIR": temporary}
        process = subprocess.Popen([*line, "--", *VLLM_ARGS], env=env, **quiet)
        try:
            eventually(lambda: engine_has_begun(process), seconds=300)
            family = psutil.Process(process.pid).children(recursive=True)
            assert list(Path(temporary).glob("prefixstore-*"))
            for member in family:  # as deaf to SIGTERM as vLLM can be while it starts
                with suppress(psutil.NoSuchProcess):
                    if member.name() != "sh":
                        member.send_signal(signal.SIGSTOP)
        finally:
            process.kill()
            process.wait()
        try:
            eventually(lambda: not any(map(is_alive, family)))
        finally:
            for member in filter(is_alive, family):
                member.kill()
        assert not list(Path(temporary).glob("prefixstore-*"))
