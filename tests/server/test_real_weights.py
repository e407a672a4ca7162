"""A real model from the hub: serve proves hits on an unknown vLLM, and builds what is missing."""

import json
import signal
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from commands import command
from engines import Engine, sampling
from miniatures import TOKENIZER as SMOLLM
from prefixstore.common.identity import weights_identities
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
    with Server(words, tmp_path / "log", {"LANE_VLLM_VERSION": "0.99.0"}, "secret") as server:
        assert server.log.count("0.99.0 is untested") == 1
        assert "Hits agree with cold prefills" in server.log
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
    snapshot = snapshot_download(SMOLLM, allow_patterns=["*.safetensors"])  # as offline vLLM has it
    assert state["engine"]["weights"] == weights_identities(snapshot, None, 0)[0]
