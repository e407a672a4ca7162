"""One engine on two nodes over loopback, each with its own store, as the manual has it."""

import json

import pytest

from commands import command
from engines import FAULT, ROUNDING, tokens, zeroed
from miniatures import miniature
from prefixstore.store.store import Store
from s3 import free_ports
from servers import SERVE, VLLM_ARGS, Server

pytestmark = pytest.mark.engine
# The server could learn at most 96 tokens of it, and so less than is registered.
REQUEST, LATER = tokens(110, "nodes"), tokens(70, "later")


def test_a_state_hits_once_every_node_has_pulled_it_and_learning_needs_no_store(tmp_path):
    first, second, bundle = (tmp_path / name for name in ("first", "second", "bundle"))
    (port,) = free_ports(1)
    words = [*SERVE, miniature("qwen3.5-small"), *VLLM_ARGS, "--learn", "-tp", "2", "--nnodes", "2"]
    words += ["--master-addr", "127.0.0.1", "--master-port", port]
    env = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}
    follower = [*words, "--store", second, "--node-rank", "1", "--headless"]
    other = Server(follower, tmp_path / "second.log", env)
    try:
        with Server([*words, "--store", first], tmp_path / "first.log", env) as server:
            assert [server.ask([*LATER, n]).cached for n in range(3)] == [0, 0, 64]
            (file := tmp_path / "p.json").write_text(json.dumps({"prompt": REQUEST[:100]}))
            assert command("register", file, "--store", first).code == 0
            assert server.ask(REQUEST).cached == 0
            assert "pull it into each node's store" in server.log

            assert command("push", bundle, "--store", first).code == 0
            assert command("pull", bundle, "--store", second).code == 0
            server.wait_for(lambda: server.ask(REQUEST).cached == 100)
            cold = server.ask(REQUEST, cache_salt="cold")
            assert server.ask(REQUEST).distance(cold) < ROUNDING
            with zeroed(Store(first), "p", "recurrent"):
                command("push", bundle, "--store", first)
                command("pull", bundle, "--store", second)
                server.wait_for(lambda: server.ask(REQUEST).cached == 100)
                assert server.ask(REQUEST).distance(cold) > FAULT
    finally:
        other.__exit__()
    assert "attach" not in other.log
