"""Every data-parallel engine builds, follows and learns. Nodes are on loopback, with own stores."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from engines import ROUNDING, tokens
from miniatures import miniature
from prefixstore.store.store import Store
from prefixstore.worker import sizing
from s3 import free_ports
from servers import SERVE, VLLM_ARGS, Server, add_without_state, attached

pytestmark = pytest.mark.engine
MODEL = "qwen3.5-small"
REQUEST, LATER, EDITED = tokens(124, "fleet"), tokens(70, "later"), tokens(90, "edited")


def publish(folder, prefix):
    (folder / "p.json").write_text(json.dumps({"prompt_token_ids": prefix}))
    (folder / "prefixstore.toml").write_text('[[prompt]]\nfile = "p.json"\n')


def two_nodes(folder, engines_on_each):
    """The words of each node's command."""
    publish(folder, REQUEST[:100])
    (rpc_port,) = free_ports(1)
    words = [*SERVE, miniature(MODEL), *VLLM_ARGS, "-dp", str(2 * engines_on_each)]
    words += ["--data-parallel-size-local", str(engines_on_each)]
    words += ["--data-parallel-address", "127.0.0.1", "--data-parallel-rpc-port", rpc_port]
    words += ["--learn", "--follow", folder / "prefixstore.toml", "--follow-interval", "0.5"]
    second = ["--store", folder / "second", "--data-parallel-start-rank", str(engines_on_each)]
    return [*words, "--store", folder / "first"], [*words, *second]


def assert_hits_and_learns(server):
    hit = server.ask(REQUEST)
    assert hit.cached == 100
    assert hit.distance(server.ask(REQUEST, cache_salt="cold")) < ROUNDING
    assert [server.ask([*LATER, n]).cached for n in range(3)] == [0, 0, 64]


def assert_follows(server, folder):
    publish(folder, EDITED[:85])  # which is no length that the server could learn
    server.wait_for(lambda: server.ask(EDITED).cached == 85)


def test_engines_on_one_node_share_one_build(store, tmp_path):
    add_without_state(store, "p", REQUEST[:100])
    words = [*SERVE, miniature(MODEL), "--store", store.path, *VLLM_ARGS, "-dp", "2"]
    with Server([*words, "--api-server-count", "1", "--learn"], tmp_path / "log") as server:
        for rank in "01":
            server.http.headers["X-data-parallel-rank"] = rank
            assert_hits_and_learns(server)
        assert server.metric("vllm:prefixstore_hits_total", "engine") == {"0": 2, "1": 2}
        assert server.log.count("prefixstore: built") == 1
        budgets = server.metric("vllm:prefixstore_setting", "name")["learn_budget"]
        assert budgets <= sizing.host_memory(1) // 32  # those of both, though the model is dense


def test_the_second_node_under_hybrid_balancing(tmp_path):
    hybrid = ["--data-parallel-hybrid-lb", "--api-server-count", "1"]
    with ExitStack() as stack:
        first, second = (
            stack.push(Server([*words, *hybrid], tmp_path / f"{number}.log"))
            for number, words in enumerate(two_nodes(tmp_path, 2))
        )
        first.wait_until_healthy()
        second.wait_until_healthy()
        for rank_on_node in "01":
            second.http.headers["X-data-parallel-rank"] = rank_on_node
            assert_hits_and_learns(second)
        assert_follows(second, tmp_path)
        assert set(second.metric("vllm:prefixstore_hits_total", "engine")) == {"2", "3"}


def test_a_headless_node_with_attach_beside_it(tmp_path):
    first, second = two_nodes(tmp_path, 1)
    with ExitStack() as stack:
        headless = stack.push(Server([*second, "--headless"], tmp_path / "headless.log"))
        server = stack.enter_context(Server([*first, "--api-server-count", "1"], tmp_path / "log"))
        admin = stack.enter_context(
            attached(server.url, Store(tmp_path / "second"), tmp_path / "attach.log")
        )
        server.wait_for(admin.is_ready)
        server.http.headers["X-data-parallel-rank"] = "1"
        assert_hits_and_learns(server)
        assert_follows(server, tmp_path)
        assert set(admin.metric("vllm:prefixstore_hits_total", "engine")) == {"1"}
        assert "prefixstore attach" in headless.log


def test_pooling_engines_which_no_request_can_be_aimed_at(store, tmp_path):
    add_without_state(store, "p", REQUEST[:100])
    words = [*SERVE, miniature("qwen3.5-classifier"), "--store", store.path, *VLLM_ARGS, "--learn"]
    words += ["--runner", "pooling", "--convert", "classify", "-dp", "2", "--api-server-count", "1"]

    def saved(label):
        return server.metric("vllm:prefixstore_tokens_saved_total", label)

    def classify(inputs):
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda each: server.post("/classify", input=each), inputs))

    def both_have_learned():
        classify([*LATER, next(numbers)] for _ in range(4))
        built = server.metric("vllm:prefixstore_learn_builds_total", "engine")
        return set(built) == {"0", "1"} and "(learned)" in saved("prompt")

    numbers = iter(range(100, 1000))
    with Server(words, tmp_path / "log") as server:
        classify([REQUEST] * 16)
        assert saved("prompt") == {"p": 1600}
        assert set(saved("engine")) == {"0", "1"}
        server.wait_for(both_have_learned)
        assert server.metric("vllm:prefixstore_learn_builds_total", "outcome") == {"built": 2}
