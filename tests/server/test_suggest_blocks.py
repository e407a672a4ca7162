"""`suggest` takes its block size from a server, even one whose store is on another machine."""

import json

import pytest

from miniatures import miniature
from prefixstore.client.suggest.blocks import from_metrics
from servers import SERVE, VLLM_ARGS, Server

pytestmark = pytest.mark.engine
# Not the size that vLLM would choose by itself.
BLOCK = 768


def test_the_totals_are_what_the_server_then_saves(cli, tmp_path):
    start = [*range(1000, 1000 + BLOCK + 100)]
    bodies = [{"prompt": [*start, *[100 + n] * 24]} for n in range(4)]
    (log := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, bodies)))
    words = [*SERVE, miniature("qwen3.5-small"), "--store", tmp_path / "theirs", *VLLM_ARGS]
    with Server([*words, "--block-size", BLOCK], tmp_path / "server.log") as server:
        words = ["--url", server.url, "--store", tmp_path / "ours", "--output", tmp_path / "out"]
        report = cli("suggest", log, *words, "--json").json()
        for body in bodies:
            server.post("/v1/completions", **body, max_tokens=1)
        counted = server.metric("vllm:prefixstore_prompt_tokens_total", "source")
        page = server.http.get("/metrics").text

    assert (report["block_size"], report["block_size_source"]) == (BLOCK, "server")
    assert not report["block_size_is_estimate"]
    assert report["saved_by_vllm"] == counted["vllm"] == 3 * BLOCK
    assert report["prompt_tokens"] == sum(counted.values())
    for dropped in ("vllm:prefixstore_setting", "vllm:cache_config_info"):
        assert dropped in page
        assert from_metrics(page.replace(dropped, "other")).size == BLOCK
