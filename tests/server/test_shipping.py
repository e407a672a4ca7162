"""Prompts shipped from a machine with no vLLM: through a followed bundle, and the admin routes."""

import json
import os
import shlex
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from cases import CASES, SHOP, chat
from commands import without_vllm
from miniatures import miniature
from prefixstore.server.admin import protocol
from prefixstore.store.store import Store
from s3 import seaweed
from servers import SERVE, VLLM_ARGS, VLLM_SERVE, Server, cached, certificates

pytestmark = pytest.mark.engine
URL, ADMIN_KEY, API_KEY = "s3://test/prompts", "key-of-the-admin", "key-of-the-clients"
FIRST, EDITED, OTHER = (f"{word}. {SHOP[:200]}" for word in ("First", "Edited", "Other"))
AS_ADMIN = {"Authorization": f"Bearer {ADMIN_KEY}"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("shipping")


@pytest.fixture(scope="module")
def s3(folder):
    with seaweed(folder) as service:
        yield service


@pytest.fixture(scope="module")
def laptop(folder, s3):
    def run(*words, **env):
        usual = {"PREFIXSTORE_STORE": "laptop", "SSL_CERT_FILE": "ca.pem"}
        return without_vllm(*words, cwd=folder, env=os.environ | s3 | usual | env)

    return run


@pytest.fixture(scope="module")
def publish(folder, laptop):
    def run(**texts):
        for name, text in texts.items():
            (folder / f"{name}.txt").write_text(text)
        tables = (f'[[prompt]]\nfile = "{name}.txt"\n' for name in texts)
        (folder / "prefixstore.toml").write_text("".join(tables))
        assert laptop("apply", "--no-build", "--prune").code == 0
        return laptop("push", URL, "--prune", "--json").json()["version"]

    return run


@pytest.fixture(scope="module")
def replicas(folder, s3, laptop, publish):
    """One under `serve`, and one under a plain `vllm serve`.

    The second has TLS, a root path, two API servers and an untested version.
    """
    tls = certificates(folder)
    publish(shop=FIRST)
    follow = ["--follow", URL, "--follow-interval", "0.5"]
    model = [miniature("qwen3.5-small"), *VLLM_ARGS]
    plain = shlex.split(laptop("config", "--args", "--store", "two", *follow).out)
    plain += ["--api-server-count", "2", "--root-path", "/llm", "--api-key", API_KEY]
    plain += ["--ssl-keyfile", "server.key", "--ssl-certfile", "server.pem"]
    env = s3 | {"PREFIXSTORE_ADMIN_KEY": ADMIN_KEY, "LANE_FORK": ""}
    env |= {"LANE_VLLM_VERSION": "0.32.0+vendor.1"}
    words = [*SERVE, *model, "--store", "one", *follow]
    with (
        Server(words, folder / "one.log", s3, cwd=folder) as one,
        Server(
            [*VLLM_SERVE, *model, *plain], folder / "two.log", env, API_KEY, folder, tls=tls
        ) as two,
    ):
        yield one, two


def figure(server, name):
    return server.metric(f"vllm:prefixstore_follow_{name}", "none")[None]


def test_replicas_follow_an_edit_a_removal_a_rollback_and_an_outage(replicas, publish, laptop, s3):
    def hits(version):
        for each in replicas:
            each.wait_for(lambda each=each: figure(each, "version") == version)
        texts = (FIRST, EDITED, OTHER)
        (found,) = {tuple(t for t in texts if cached(r.chat(t, "Hi"))) for r in replicas}
        return found

    def load(server):
        while not stop.wait(0.2):
            server.chat(FIRST, "Hi")  # raises if it fails; another query would teach the prefix

    assert all(cached(each.chat(FIRST, "Hi")) > 50 for each in replicas)
    stop = threading.Event()
    with ThreadPoolExecutor() as pool:
        loads = [pool.submit(load, each) for each in replicas]
        try:
            assert hits(publish(shop=EDITED, other=OTHER)) == (EDITED, OTHER)
            assert hits(publish(shop=EDITED)) == (EDITED,)
            with s3.stopped():
                for each in replicas:
                    each.wait_for(lambda each=each: figure(each, "failures_total") > 1)
                    assert not figure(each, "up")
                assert hits(3) == (EDITED,)
            assert laptop("pull", URL, "--version", 1, "--prune").code == 0
            assert laptop("push", URL, "--prune").code == 0
            assert hits(4) == (FIRST,)
        finally:
            stop.set()
        for each in loads:
            each.result()
    for each in replicas:
        assert each.log.count("cannot follow the source") == 1
        assert figure(each, "up") == 1
        assert figure(each, "age_seconds") > 0
    changes = [
        (v["added"], v["changed"], v["removed"]) for v in laptop("versions", URL, "--json").json()
    ]
    assert changes == [
        (["shop"], [], []),
        (["other"], ["shop"], []),
        ([], [], ["other"]),
        ([], ["shop"], []),
    ]


def test_a_machine_with_only_the_key_does_everything(replicas, laptop, folder):
    server = replicas[1]

    def run(*words):
        remote = ["--url", server.url + "/llm", "--store", "none"]
        return laptop(*words, *remote, PREFIXSTORE_ADMIN_KEY=ADMIN_KEY)

    name = "../caf\u00e9 ?#1"
    done = run("register", CASES / "prompts/shop.txt", "--name", name, "--json")
    assert "Building states: 1 of 1" in done.err
    assert cached(server.chat(SHOP, "Hi")) == done.json()[0]["tokens"] > 100
    assert run("explain", json.dumps(chat(SHOP)), "--json").json()["prompt"] == name
    assert "bicycle" in run("show", name).out
    assert run("apply", "--dry-run", "--prune", "--json").json()["remove"] == [name]
    (folder / "long.txt").write_text("word " * 3000)
    assert run("register", "long.txt").refused("--max-model-len")
    assert run("remove", name).code == 0
    assert [each["name"] for each in run("list", "--json").json()] == ["shop"]
    assert cached(server.chat(SHOP, "Hi")) == 0
    assert not (folder / "none").exists()


def test_two_api_servers_prove_an_untested_vllm_once(replicas):
    assert replicas[1].log.count("Hits agree with cold prefills") == 1


def test_text_stored_beside_a_server_is_built_by_it(replicas, laptop):
    assert (
        laptop(
            "register", CASES / "prompts/shop.txt", "--name", "own", "--no-build", "--store", "one"
        ).code
        == 0
    )
    replicas[0].wait_for(lambda: cached(replicas[0].chat(SHOP, "Hi")))


def test_other_keys_and_bad_bodies_change_nothing(replicas, laptop, folder):
    plain, server = replicas
    before, route = (folder / "two/data.mdb").read_bytes(), f"{protocol.PREFIX}/prompts"
    good = {"prompts": [{"name": "x", "request": chat("Text")}]}
    paths = server.http.get("/openapi.json").json()["paths"]
    ours = [(verb, p) for p in paths if p.startswith(protocol.PREFIX) for verb in paths[p]]
    assert len(ours) >= 5
    for header in ("", "Bearer wrong", f"Bearer {API_KEY}", f"Basic {ADMIN_KEY}", ADMIN_KEY):
        for verb, path in ours:
            reply = server.http.request(verb, path, json=good, headers={"Authorization": header})
            assert reply.status_code == 401
    assert server.http.get("/v1/models", headers=AS_ADMIN).status_code == 401
    assert plain.http.post(route, json=good, headers=AS_ADMIN).status_code == 404
    assert laptop("list", "--url", plain.url, PREFIXSTORE_ADMIN_KEY="k").refused("no admin routes")
    assert laptop("list", "--url", server.url, PREFIXSTORE_ADMIN_KEY="k").refused(
        "another admin key"
    )
    assert laptop("list", "--url", server.url).refused("PREFIXSTORE_ADMIN_KEY")

    image = [{"type": "image_url", "image_url": {"url": "data:,"}}]
    for body in (
        good | {"vllm_args": ["--trust-remote-code"]},
        {"prompts": [{"name": "x", "file": "shop.txt"}]},
        {"prompts": [{"name": "x", "request": chat("Text", chat_template="x")}]},
        {"prompts": [{"name": "x", "request": chat(image)}]},
        {"prompts": good["prompts"] * (protocol.MAX_PROMPTS + 1)},
    ):
        assert server.http.post(route, json=body, headers=AS_ADMIN).status_code == 400
    assert server.answers_unread(route, protocol.MAX_BODY_BYTES + 1, ADMIN_KEY) == 413
    assert server.answers_unread(route, 100, "wrong") == 401
    assert (folder / "two/data.mdb").read_bytes() == before
    assert Store(folder / "two").names() == ["shop"]
    assert ADMIN_KEY not in server.log
