"""From a request log to a prompt changed under load."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from commands import command
from miniatures import miniature
from servers import SERVE, VLLM_ARGS, Server, cached, conversation

pytestmark = pytest.mark.engine
EXAMPLES = Path(__file__).parent.parent.parent / "examples"


def test_the_day(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PREFIXSTORE_STORE", "store")
    system = "".join((EXAMPLES / "intent.txt").read_text().splitlines(keepends=True)[:8])
    queries = (EXAMPLES / "queries.txt").read_text().splitlines()
    Path("log.jsonl").write_text(
        "\n".join(json.dumps({"messages": conversation(system, q)}) for q in queries)
    )

    (suggested,) = command(
        "suggest", "log.jsonl", "--model", miniature("qwen3.5-small"), "--json"
    ).json()["prompts"]
    manifest, file = Path("suggested/prefixstore.toml"), Path("suggested", suggested["file"])
    manifest.write_text(manifest.read_text().replace("vllm_args = []", f"vllm_args = {VLLM_ARGS}"))
    assert command("apply", manifest, "--check").code == 1
    (applied,) = command("apply", manifest, "--json").json()["prompts"]
    assert command("apply", manifest, "--check").code == 0
    assert abs(applied["tokens"] - suggested["tokens"]) < 8
    name = applied["name"]

    with Server(SERVE, tmp_path / "log") as server:
        assert cached(server.chat(system, queries[0])) == applied["tokens"]

        edited = system.replace("cancelling an order", "cancelling  an order")
        file.write_text(edited)
        assert cached(server.chat(edited, queries[0])) == 0
        assert server.metric("vllm:prefixstore_misses_total", "reason")["no_match"] == 1
        Path("request.json").write_text(json.dumps({"messages": conversation(edited, queries[0])}))
        explained = command("explain", "request.json").out
        assert f"The nearest prompt is {name}" in explained
        assert re.search(r"cancelling\n +registered +·an·order.*\n +request +··an·order", explained)
        assert command("apply", manifest, "--check").code == 1

        (live,) = command("register", file, "--url", server.url, "--json").json()
        assert cached(server.chat(edited, queries[1])) == live["tokens"] == applied["tokens"] + 1
        saved = applied["tokens"] + live["tokens"]
        assert server.metric("vllm:prefixstore_hits_total", "prompt") == {name: 2}
        assert server.metric("vllm:prefixstore_tokens_saved_total", "prompt") == {name: saved}
        assert server.metric("vllm:external_prefix_cache_hits_total", "engine") == {"0": saved}
        assert set(server.metric("vllm:prefixstore_bytes", "tier")) == {"host", "disk"}
        exposed = server.http.get("/metrics").text
        for example in ("grafana-dashboard.json", "alerts.yaml"):
            names = set(re.findall(r"vllm:\w+", (EXAMPLES / example).read_text()))
            assert names
            assert all(f"\n{each}{{" in exposed for each in names if "_follow_" not in each)

        stop, seen = threading.Event(), {system: set(), edited: set()}

        def load(text):
            while not stop.is_set():
                seen[text].add(cached(server.chat(text, queries[2])))  # raises if a request fails
            return seen[text]

        with ThreadPoolExecutor() as pool:
            old, new = (pool.submit(load, text) for text in (system, edited))
            try:
                for text in (system, edited):
                    assert command("remove", name).code == 0
                    file.write_text(text)
                    assert command("apply", manifest).code == 0  # finds the running server
                    assert command("gc").code == 0
                    server.wait_for(lambda text=text: any(seen[text].copy()))
            finally:
                stop.set()
        assert (old.result(), new.result()) == ({0, applied["tokens"]}, {0, live["tokens"]})
        assert queries[0] not in server.log
        assert "cancelling" not in server.log

    offline = command("explain", "request.json", "--json").json()
    assert (offline["prompt"], offline["tokens_saved"]) == (name, live["tokens"])
