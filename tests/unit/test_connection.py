"""Telling a busy server from one whose engine has died. Both answer 503."""

import httpx
import pytest

from prefixstore.client.frontends import connection
from prefixstore.client.frontends.connection import Connection
from prefixstore.common.errors import PrefixStoreError, RefusedError


def server(statuses, health):
    def answer(request):
        status = health if request.url.path == "/health" else statuses.pop(0)
        return httpx.Response(status, json={"status": status})

    return Connection(httpx.Client(base_url="http://test", transport=httpx.MockTransport(answer)))


@pytest.fixture(autouse=True)
def three_quick_retries(monkeypatch):
    monkeypatch.setattr(connection, "_RETRY_DELAYS", (0, 0, 0))


def test_a_full_queue_is_asked_again_and_in_the_end_called_busy():
    assert server([503, 429, 200], health=200).call("POST", "/x") == {"status": 200}
    with pytest.raises(RefusedError, match="too busy"):
        server([503] * 4, health=200).call("POST", "/x")


@pytest.mark.parametrize("status", [500, 503])
def test_a_dead_engine_is_named_at_once(status):
    with pytest.raises(PrefixStoreError, match=r"engine at .* is down"):
        server([status], health=503).call("POST", "/x")


def test_a_route_that_is_not_implemented_says_nothing_of_the_engine():
    with pytest.raises(RefusedError) as refused:
        server([501], health=503).call("POST", "/x")
    assert refused.value.status == 501
