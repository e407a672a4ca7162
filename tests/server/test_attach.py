"""A server that someone else started with the connector alone, and `attach` beside it."""

import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from commands import command
from engines import ROUNDING, tokens
from miniatures import miniature
from prefixstore.store.store import Store
from s3 import free_ports
from servers import CLI, VLLM_ARGS, VLLM_SERVE, Server, add_without_state, attached
from stores import eventually

pytestmark = pytest.mark.engine
FIRST, EDITED, LEARNED = (tokens(70, name) for name in ("first", "edited", "learned"))


def test_attach_waits_builds_follows_learns_and_outlives_a_restart(store, tmp_path):
    def publish(prefix):
        (tmp_path / "p.json").write_text(json.dumps({"prompt_token_ids": prefix}))

    def assert_hits(request):
        hit = server.ask(request)
        assert hit.cached == 60
        assert hit.distance(server.ask(request, cache_salt="cold")) < ROUNDING
        assert [server.ask([*LEARNED, n]).cached for n in range(3)] == [0, 0, 64]

    publish(FIRST[:60])
    (manifest := tmp_path / "prefixstore.toml").write_text('[[prompt]]\nfile = "p.json"\n')
    keys = ["--learn", "--follow", manifest, "--follow-interval", "0.5", "--store", store.path]
    (port,) = free_ports(1)
    words = [*VLLM_SERVE, miniature("qwen3.5-small"), *VLLM_ARGS, "--enable-prompt-tokens-details"]
    words += ["--kv-transfer-config", command("config", *keys).out]
    words += ["--host", "127.0.0.1", "--port", port]

    with attached(f"http://127.0.0.1:{port}", store, tmp_path / "attach.log") as admin:
        eventually(lambda: admin.readiness() == 503)
        with Server(words, tmp_path / "log", {"VLLM_SERVER_DEV_MODE": "1"}, port=port) as server:
            server.wait_for(admin.is_ready)
            assert_hits(FIRST)
            assert admin.metric("vllm:prefixstore_hits_total", "prompt") == {"p": 1, "(learned)": 1}
            assert admin.metric("vllm:prefixstore_follow_up", "none") == {None: 1}
            an_idle_server_shows_that_a_prompt_was_built(server, store)
            a_forced_reset_succeeds_beside_builds(server, store, tmp_path)
            register_says_that_it_waits_for_a_paused_engine(server, store, tmp_path)
            another_store_is_not_pruned(server, manifest, Store(tmp_path / "other"))
        eventually(lambda: admin.readiness() == 503)

        publish(EDITED[:60])
        with Server(words, tmp_path / "log", port=port) as server:
            server.wait_for(admin.is_ready)
            assert_hits(EDITED)
            assert server.ask(FIRST).cached == 0


def an_idle_server_shows_that_a_prompt_was_built(server, store):
    add_without_state(store, "idle", tokens(30, "idle"))
    server.wait_for(lambda: server.metric("vllm:prefixstore_prompts", "status")["ready"] == 2)
    server.wait_for(lambda: not server.metric("vllm:prefixstore_prompts", "status")["stale"])


def a_forced_reset_succeeds_beside_builds(server, store, folder):
    def reset_until_done():
        statuses = set()
        while not done.wait(0.05):
            reply = server.http.post("/reset_prefix_cache?reset_running_requests=true")
            statuses.add(reply.status_code)
        return statuses

    (prompts := folder / "prompts").mkdir()
    for name in range(24):
        (prompts / f"{name}.json").write_text(json.dumps({"prompt_token_ids": tokens(40, name)}))
    done = threading.Event()
    with ThreadPoolExecutor() as pool:
        resets = pool.submit(reset_until_done)
        registered = command("register", prompts, "--store", store.path)  # attach gave the URL
        done.set()
    assert (registered.code, resets.result()) == (0, {200}), registered.err
    assert server.ask([*tokens(40, 23), 9]).cached == 40


def register_says_that_it_waits_for_a_paused_engine(server, store, folder):
    (folder / "late.json").write_text(json.dumps({"prompt_token_ids": tokens(40, "late")}))
    server.post("/pause?mode=keep&clear_cache=false")
    words = [*CLI, "register", folder / "late.json", "--store", store.path]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process:
        said = process.stderr.readline()
        server.post("/resume")
        process.communicate()
    assert ("It is paused" in said, "/resume" in said, process.returncode) == (True, True, 0), said
    assert server.ask([*tokens(40, "late"), 9]).cached == 40


def another_store_is_not_pruned(server, manifest, other):
    add_without_state(other, "mine", FIRST)
    words = ["--url", server.url, "--no-build", "--prune", "--store", other.path]
    assert command("apply", manifest, *words).refused("does not share")
    assert other.names() == ["mine"]
