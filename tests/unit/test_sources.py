"""Following a bundle or a manifest, and the admin routes' limits."""

import asyncio
import json
import shlex
import threading

import httpx
import obstore
import pytest
from fastapi import FastAPI

from prefixstore.building import service
from prefixstore.bundles.pull import pull
from prefixstore.bundles.push import push
from prefixstore.errors import PrefixStoreError
from prefixstore.keeper import admin
from prefixstore.keeper.admin_routes import add_admin_routes
from prefixstore.keeper.following import Follower
from prefixstore.store.records import Settings
from prefixstore.store.store import Store
from scripted import Scripted, bound, prompt, register
from stores import Notes


@pytest.fixture
def publish(tmp_path):
    builder = Store(tmp_path / "builder")

    def run(*prompts, build=False):
        engine = service.Running(Scripted(builder))
        extra = set(builder.names()) - {each.name for each in prompts}
        service.register(
            builder, prompts, Settings("evil"), engine if build else None, remove=[*extra]
        )
        push(builder, run.url, prune=True)

    run.url, run.store = str(tmp_path / "bundle"), builder
    return run


def follow(store, source, **options):
    frontend = Scripted(store, **options)
    return Follower(store, str(source), frontend, Notes()).poll, frontend


def tokens(store):
    return {each.name: each.request()["prompt_token_ids"] for each in store.prompts()}


def test_states_that_fit_are_taken_and_the_rest_are_built(store, publish):
    publish(prompt("a", 1, 2), build=True)
    publish(prompt("a", 1, 2), prompt("b", 3, 4))
    poll, frontend = follow(store, publish.url)
    poll()
    assert frontend.waves == [[[3, 4]]]
    assert bound(store)["a"] == bound(publish.store)["a"]
    assert store.settings().model == ""


def test_a_quiet_poll_is_one_request(store, publish, monkeypatch):
    publish(*(prompt(f"p{n}", n, 2) for n in range(9)))
    poll, _ = follow(store, publish.url)
    poll()
    calls = []
    for name in ("list", "get", "head"):
        real = getattr(obstore, name)
        monkeypatch.setattr(
            obstore, name, lambda *a, real=real, **k: calls.append(1) or real(*a, **k)
        )
    poll()
    assert len(calls) == 1


def test_removals_touch_only_what_came_from_the_source_even_after_a_restart(store, publish):
    register(store, [prompt("own", 1, 1), prompt("same", 2, 2)])
    publish(prompt("pulled", 5, 5))
    pull(store, publish.url + "/")
    publish(
        prompt("same", 2, 2), prompt("given", 3, 3), prompt("edited", 4, 4), prompt("pulled", 5, 5)
    )
    follow(store, publish.url)[0]()
    register(store, [prompt("edited", 9, 9)])
    publish()
    follow(store, publish.url)[0]()
    assert store.names() == ["edited", "own", "same"]


def test_a_prompt_switches_over_only_when_its_state_is_ready(store, publish):
    publish(prompt("a", 1, 2), prompt("b", 1, 3))
    failing = [[7, 7]]
    poll, _ = follow(store, publish.url, during=lambda tokens: "No." * (tokens in failing))
    poll()
    publish(prompt("a", 7, 7), prompt("b", 8, 8))
    with pytest.raises(PrefixStoreError, match="Cannot build 'a'"):
        poll()
    assert (tokens(store), list(bound(store))) == ({"a": [1, 2], "b": [8, 8]}, ["a", "b"])
    failing.clear()
    poll()
    assert tokens(store)["a"] == [7, 7]


def test_a_half_written_bundle_changes_nothing_until_it_is_whole(store, publish, tmp_path):
    publish(prompt("a", 1, 2))
    poll, _ = follow(store, publish.url)
    poll()
    old = set(tmp_path.glob("bundle/objects/*"))
    publish(prompt("b", 3, 4), build=True)
    for late in set(tmp_path.glob("bundle/objects/*")) - old:
        data = late.read_bytes()
        late.write_bytes(data[:-1])
        with pytest.raises(PrefixStoreError, match="damaged"):
            poll()
        assert list(bound(store)) == ["a"]
        late.write_bytes(data)
    poll()
    assert list(bound(store)) == ["b"]


def test_a_configmap_is_followed_through_its_links(store, tmp_path, monkeypatch):
    monkeypatch.setattr("prefixstore.bundles.sources.SETTLE_SECONDS", 0)
    (mount := tmp_path / "mount").mkdir()

    def swap(version, ids, file="a.json"):
        (mount / version).mkdir()
        (mount / version / "m.toml").write_text(f'[[prompt]]\nfile = "{file}"')
        (mount / version / "a.json").write_text(json.dumps({"prompt_token_ids": ids}))
        (mount / "..new").symlink_to(version)
        (mount / "..new").replace(mount / "..data")

    for name in ("m.toml", "a.json"):
        (mount / name).symlink_to(f"..data/{name}")
    poll, _ = follow(store, mount / "m.toml")
    for number in (1, 2):
        swap(f"..{number}", [number, 5])
        poll()
        assert tokens(store) == {"a": [number, 5]}
    (tmp_path / "secret.txt").write_text("x")
    swap("..3", [3, 5], "../secret.txt")
    with pytest.raises(PrefixStoreError, match="outside"):
        poll()
    assert tokens(store) == {"a": [2, 5]}


def test_the_admin_queue_and_a_streamed_body_have_limits(store, monkeypatch):
    monkeypatch.setenv("PREFIXSTORE_ADMIN_KEY", "k")
    monkeypatch.setattr(admin, "MAX_BODY_BYTES", 1000)
    app, refused, go = FastAPI(), FastAPI(), threading.Event()
    add_admin_routes(app, store.path, Scripted(store, lambda _: go.wait() and None), [None])
    add_admin_routes(refused, store.path, None, ["k"])
    assert not refused.openapi()["paths"]

    async def endless():
        while True:
            yield b" " * 100

    async def scenario():
        transport, key = httpx.ASGITransport(app), {"Authorization": "Bearer k"}
        http = httpx.AsyncClient(
            transport=transport, base_url=f"http://a{admin.PREFIX}", headers=key
        )
        assert (await http.post("/prompts", content=endless())).status_code == 413
        body = {"prompts": [{"name": "p", "request": {"prompt_token_ids": [1, 2]}}]}
        sent = [asyncio.create_task(http.post("/prompts", json=body)) for _ in range(12)]
        await asyncio.wait(sent, return_when=asyncio.FIRST_COMPLETED)
        go.set()
        return sorted(each.status_code for each in await asyncio.gather(*sent))

    assert asyncio.run(scenario()) == [200] * admin.MAX_QUEUE + [429] * (12 - admin.MAX_QUEUE)


def test_config_adds_prefixstore_first_beside_another_connector(cli, store):
    other = {"kv_connector": "NixlConnector", "kv_role": "kv_both"}
    words = cli("config", "--args", "--store", store.path).out.strip()
    assert words.split() == shlex.split(words)
    for _ in range(2):
        words = shlex.split(cli("config", "--args", "--beside", json.dumps(other)).out)
        other = json.loads(words[1])
        names = [each["kv_connector"] for each in other["kv_connector_extra_config"]["connectors"]]
        assert names == ["PrefixStoreConnector", "NixlConnector"]
    assert cli("config", "--beside", "NixlConnector").refused("JSON", code=2)
