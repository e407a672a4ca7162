"""A real model from the hub: serve builds what is missing, and the text does not change."""

import json
import signal
from pathlib import Path

import pytest

from commands import command
from engines import Engine, sampling
from miniatures import TOKENIZER as SMOLLM
from prefixstore.prompts.files import read_prompts
from prefixstore.prompts.prompt import Prompt
from servers import SERVE, VLLM_ARGS, Server, cached, conversation

pytestmark = pytest.mark.engine
EXAMPLES = Path(__file__).parent.parent.parent / "examples"


def test_smollm2_gives_the_same_greedy_text_with_and_without_the_store(store, tmp_path):
    system = (EXAMPLES / "intent.txt").read_text()
    queries = (EXAMPLES / "queries.txt").read_text().splitlines()[:3]
    with Engine(SMOLLM, dtype="float32") as stock:
        params = sampling(max_tokens=12, ignore_eos=False)
        outputs = stock.llm.chat([conversation(system, q) for q in queries], params, use_tqdm=False)
    with store.write() as txn:
        txn.put_prompt(read_prompts([str(EXAMPLES / "intent.txt")])[0])
        txn.put_prompt(Prompt("too long", json.dumps({"prompt_token_ids": [7] * 3000})))

    words = [*SERVE, SMOLLM, "--store", store.path, *VLLM_ARGS, "--dtype", "float32"]
    with Server(words, tmp_path / "log", api_key="secret") as server:
        length = command("list", "--json", "--store", store.path).json()[0]["tokens"]
        assert length > 400
        for query, output in zip(queries, outputs, strict=True):
            response = server.chat(system, query, max_tokens=12)
            assert cached(response) == length
            assert response["choices"][0]["message"]["content"] == output.outputs[0].text != ""
        assert "Cannot build 'too long'" in server.log
        assert server.stop(signal.SIGTERM) == []
        assert server.process.returncode == 0
    (state,) = command("show", "intent", "--json", "--store", store.path).json()["states"]
    assert state["engine"]["weights"].startswith("commit ")
