"""The admin port and the admin routes, beside an engine with no model."""

import asyncio
import json
import threading

import httpx
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families

from prefixstore.server.admin import protocol
from prefixstore.server.admin.handlers import add_admin_routes
from prefixstore.server.admin.port import make_app
from prefixstore.server.keeper.keeper import Keeper
from prefixstore.server.keeper.roster import Roster
from scripted import Scripted, prompt

KEY = {"Authorization": "Bearer k"}
PROMPTS = f"{protocol.PREFIX}/prompts"


@pytest.fixture(autouse=True)
def admin_key(monkeypatch):
    monkeypatch.setenv("PREFIXSTORE_ADMIN_KEY", "k")


def client_of(store, frontend):
    roster = Roster(store.folder, [frontend])
    return TestClient(make_app(roster, []), headers=KEY), roster


def test_readiness_waits_for_the_builds_and_ends_with_the_engine(store):
    with store.write() as txn:
        txn.put_prompt(prompt("p", 1, 2))
    seen = []
    engine = Scripted(store, lambda _: seen.append(http.get("/ready").text), served_name='a "b"')
    http, roster = client_of(store, engine)
    assert http.get("/ready").status_code == 503
    Keeper(roster, threading.Event()).catch_up()
    assert (seen, http.get("/ready").status_code) == (["Building states.\n"], 200)

    assert engine.cached([1, 2]) == 2
    families = text_string_to_metric_families(http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    (hits,) = (s for s in samples if s.name == "vllm:prefixstore_hits_total" and s.value)
    assert (hits.labels, hits.value) == ({"model_name": 'a "b"', "engine": "0", "prompt": "p"}, 1)
    engine.close()
    assert (http.get("/ready").status_code, http.get("/metrics").status_code) == (503, 200)


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("prompts", '{"prompts": [' + "[]," * 9_000_000 + "[]]}", "opening brackets"),
        ("explain", '{"messages": [' + "[]," * 9_000_000 + "[]]}", "commas and brackets"),
        (
            "prompts",
            '{"prompts": [{"name": "p", "request": {"prompt": [' + "0," * 9_000_000 + "0]}}]}",
            "commas and brackets",
        ),
        ("prompts", '{"prompts": [{"name": "p", "request": ' + "[" * 99_999, "not valid"),
        (
            "prompts",
            '{"prompts": [{"name": "p", "adapter": "\\ud800", "request": {}}]}',
            "surrogate",
        ),
        ("remove", '{"names": ["\\udc00"]}', "surrogate"),
        ("explain", '{"prompt": "a", "\\ud800": 1, "chat_template": "b"}', "chat_template"),
    ],
    ids=lambda value: value[:20],
)
def test_a_body_that_is_costly_or_broken_is_refused_by_its_cause(store, route, body, cause):
    http, _ = client_of(store, Scripted(store))
    reply = http.post(f"{protocol.PREFIX}/{route}", content=body)
    assert reply.status_code == 400
    assert cause in reply.json()["error"]["message"]


def test_a_body_with_a_byte_order_mark_is_taken(store):
    http, _ = client_of(store, engine := Scripted(store))
    body = {"prompts": [{"name": "p", "request": {"prompt_token_ids": [1, 2]}}]}
    reply = http.post(PROMPTS, content=json.dumps(body).encode("utf-8-sig"))
    assert "result" in json.loads(reply.text.splitlines()[-1])
    assert engine.cached([1, 2]) == 2


def test_the_queue_and_a_streamed_body_have_limits(store, monkeypatch):
    monkeypatch.setattr(protocol, "MAX_BODY_BYTES", 1000)
    app, refused, go = FastAPI(), FastAPI(), threading.Event()
    roster = Roster(store.folder, [Scripted(store, lambda _: go.wait() and None)])
    add_admin_routes(app, roster, [None])
    add_admin_routes(refused, roster, ["k"])
    assert not refused.openapi()["paths"]

    async def endless():
        while True:
            yield b" " * 100

    async def scenario():
        http = httpx.AsyncClient(
            transport=httpx.ASGITransport(app), base_url="http://a", headers=KEY
        )
        assert (await http.post(PROMPTS, content=endless())).status_code == 413
        body = {"prompts": [{"name": "p", "request": {"prompt_token_ids": [1, 2]}}]}
        sent = [asyncio.create_task(http.post(PROMPTS, json=body)) for _ in range(12)]
        await asyncio.wait(sent, return_when=asyncio.FIRST_COMPLETED)
        go.set()
        return sorted(each.status_code for each in await asyncio.gather(*sent))

    assert asyncio.run(scenario()) == [200] * protocol.MAX_QUEUE + [429] * (12 - protocol.MAX_QUEUE)
