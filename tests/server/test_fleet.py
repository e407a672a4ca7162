"""One build, many servers: replicas, tensor parallel, and a pooling server."""

import subprocess

import pytest

from commands import AS_A_USER, command
from engines import FAULT, ROUNDING, Engine, flip_state, stored, tokens, zeroed
from miniatures import TEMPLATE, miniature
from prefixstore.store.store import Store
from s3 import seaweed
from servers import SERVE, VLLM_ARGS, Server, add_without_state, cached

pytestmark = pytest.mark.engine
MODEL = "qwen3.5-small"
REQUEST, LATER = tokens(124, "fleet"), tokens(70, "later")


def test_one_push_feeds_two_replicas_and_a_later_pull_needs_no_restart(
    store, tmp_path, monkeypatch
):
    url, one, two = "s3://test/fleet", Store(tmp_path / "one"), Store(tmp_path / "two")
    with Engine(MODEL, store.path) as engine, seaweed(tmp_path) as environment:
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        engine.register("p", REQUEST[:100])
        system = {"messages": [{"role": "system", "content": "Be brief."}]}
        engine.api.register(engine.llm, system, name="chat")
        right = engine.cold(REQUEST, 100)
        assert command("push", url, "--store", store.path).code == 0

        # The second replica only reads its store.
        assert command("pull", url, "--store", two.path).code == 0
        subprocess.run(["chmod", "-R", "a-w", two.path], check=True)
        (template := tmp_path / "edited.jinja").write_text("Edited. " + TEMPLATE)
        words = [*SERVE, miniature(MODEL), *VLLM_ARGS, "--store"]
        with (
            Server([*words, one.path, "--pull", url], tmp_path / "one.log") as first,
            Server(
                [*AS_A_USER, *words, two.path, "--chat-template", template], tmp_path / "two.log"
            ) as second,
        ):
            for replica in (first, second):
                answer = replica.ask(REQUEST)
                assert answer.cached == 100
                assert answer.same(right)
                assert "prefixstore: built 'p'" not in replica.log
            assert "read-only" in second.log
            first.wait_for(lambda: "2 prompts ready, 0 stale" in first.log)
            assert "built 'chat' into memory" in second.log
            assert all(cached(each.chat("Be brief.", "Hi")) for each in (first, second))

            engine.register("later", LATER[:60])
            assert command("push", url, "--store", store.path).code == 0
            assert first.ask(LATER).cached == 0
            assert command("pull", url, "--store", one.path).code == 0
            answer = first.ask(LATER)
            assert answer.cached == 60
            assert answer.same(engine.cold(LATER, 60))


def test_tensor_parallel_two_builds_pushes_pulls_and_hits(store, tmp_path):
    add_without_state(store, "p", REQUEST[:100])
    words = [*SERVE, miniature(MODEL), "--store", store.path, *VLLM_ARGS, "-tp", "2", "--learn"]
    with Server(words, tmp_path / "log", {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}) as server:
        cold, hit = server.ask(REQUEST, cache_salt="cold"), server.ask(REQUEST)
        assert (cold.cached, hit.cached) == (0, 100)
        assert hit.distance(cold) < ROUNDING
        first, second = stored(store, "p")[-1]
        assert first != second
        with zeroed(store, "p", "recurrent"):
            assert server.ask(REQUEST).distance(cold) > FAULT

        assert command("push", tmp_path / "bundle", "--store", store.path).code == 0
        store.remove(["p"])
        assert server.ask(REQUEST).cached == 0
        assert command("pull", tmp_path / "bundle", "--store", store.path).code == 0
        again = server.ask(REQUEST)
        assert again.cached == 100
        assert again.same(hit)

        store.remove(["p"])
        assert [server.ask([*REQUEST[:100], n]).cached for n in range(3)][-1] == 96
        learned = server.ask(REQUEST)
        assert (learned.cached, learned.distance(cold) < ROUNDING) == (96, True)


def test_serve_rebuilds_a_damaged_store_and_classify_hits(store, tmp_path):
    add_without_state(store, "p", REQUEST[:100])
    store.folder.data.write_bytes(store.folder.data.read_bytes()[:5000])
    words = [*SERVE, miniature("qwen3.5-classifier"), "--store", store.path, *VLLM_ARGS]
    with Server(
        [*words, "--runner", "pooling", "--convert", "classify", "--learn"],
        tmp_path / "log",
        {"LANE_VLLM_VERSION": "0.32.0+vendor.1"},
    ) as server:
        assert "Hits agree with cold prefills" in server.log
        before = server.metric("vllm:external_prefix_cache_hits_total", "engine")
        assert "Repaired the store" in server.log
        hit, cold = (
            server.post("/classify", input=REQUEST, **salt)["data"][0]["probs"]
            for salt in ({}, {"cache_salt": "cold"})
        )
        assert server.metric("vllm:external_prefix_cache_hits_total", "engine") - before == {
            "0": 100
        }
        assert hit == pytest.approx(cold, rel=ROUNDING)
        for number in range(3):
            server.post("/classify", input=[*LATER, number])
        assert server.metric("vllm:prefixstore_tokens_saved_total", "prompt")["(learned)"] == 64


@pytest.mark.latest
def test_serve_rebuilds_a_state_with_a_flipped_byte_before_it_is_healthy(store, tmp_path):
    with Engine(MODEL, store.path) as engine:
        engine.register("p", REQUEST[:100])
        right = engine.cold(REQUEST, 100)
    flip_state(store, "p")
    words = [*SERVE, miniature(MODEL), "--store", store.path, *VLLM_ARGS, "--max-num-seqs", "8"]
    with Server(words, tmp_path / "log") as server:
        answer = server.ask(REQUEST)
        assert answer.cached == 100
        assert answer.same(right)
        assert server.metric("vllm:prefixstore_hits_total", "prompt") == {"p": 1}
