"""A model by its ModelScope name, through that hub's real client and a stand-in for its server."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest

from commands import command
from engines import ROUNDING, tokens
from miniatures import miniature
from prefixstore.common.identity import weights_identities
from servers import SERVE, VLLM_ARGS, Server, add_without_state

pytestmark = pytest.mark.engine
NAME = "tests/miniature"


@contextmanager
def modelscope_hub(folder):
    """Serves the folder as the model `NAME`, and gives the hub's URL."""
    files = {each.name: each.read_bytes() for each in folder.iterdir() if each.is_file()}
    listing = [
        {
            "Path": name,
            "Type": "blob",
            "Size": len(data),
            "Sha256": hashlib.sha256(data).hexdigest(),
        }
        for name, data in files.items()
    ]

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlsplit(self.path)
            route = url.path.removeprefix(f"/api/v1/models/{NAME}")
            if route == "/repo":
                data = files.get(parse_qs(url.query)["FilePath"][0])
            elif route == "/repo/files":
                data = json.dumps({"Code": 200, "Data": {"Files": listing}}).encode()
            else:
                data = None
            self.send_response(404 if data is None else 200)
            self.send_header("Content-Length", str(len(data or b"")))
            self.end_headers()
            self.wfile.write(data or b"")

        def log_message(self, *message):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_a_model_that_vllm_downloads_from_modelscope_serves_hits(store, tmp_path):
    model, request = miniature("qwen3.5-small"), tokens(120, "modelscope")
    add_without_state(store, "p", request[:100])
    with modelscope_hub(model) as hub:
        env = {
            "VLLM_USE_MODELSCOPE": "true",
            "MODELSCOPE_ENDPOINT": hub,
            "MODELSCOPE_CACHE": str(tmp_path / "cache"),
            "MODELSCOPE_HOME": str(tmp_path / "home"),
            # So that a request for any other host ends at the stand-in too.
            **dict.fromkeys(("https_proxy", "HTTPS_PROXY"), hub),
        }
        words = [*SERVE, NAME, "--store", store.path, *VLLM_ARGS]
        with Server(words, tmp_path / "log", env) as server:
            hit, cold = server.ask(request), server.ask(request, cache_salt="cold")
            assert (hit.cached, cold.cached) == (100, 0)
            assert hit.distance(cold) < ROUNDING
            assert "Using custom scheduler class" not in server.log
            assert "the scheduler is a subclass of" in server.log
            assert "no device tier, as a CPU server needs none" in server.log
    # The same weights have the same identity from any hub or folder.
    (state,) = command("show", "p", "--json", "--store", store.path).json()["states"]
    assert state["engine"]["weights"] == weights_identities(str(model), None, 2**63)[0]
