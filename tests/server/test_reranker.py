"""A reranker, served over TLS under a private authority."""

import json
import os

import pytest

from cases import CASES, SHOP
from commands import command
from engines import zeroed
from miniatures import miniature
from prefixstore.store.store import Store
from servers import SERVE, VLLM_ARGS, Server, certificates

pytestmark = pytest.mark.engine
TEMPLATE = (
    "Judge whether the document meets the query, and answer only yes or no.\n"
    "Instruct: {{ instruction | default('Find it.') }}\n"
    "Query: {{ messages[0].content }}\nDocument: {{ messages[1].content }}\nAnswer:"
)
RULES = "Find the part that fits the bicycle best, and that we have in stock today. " * 2
NAMES = ("Ada", "Bob", "Cy", "Di", "Eve")


def test_register_explain_and_verify(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PREFIXSTORE_STORE", "store")
    (tmp_path / "score.jinja").write_text(TEMPLATE)
    (tmp_path / "judge.json").write_text(json.dumps({"instruction": SHOP, "query": "{{input}}"}))
    model = [miniature("qwen3.5-reranker"), *VLLM_ARGS, "--runner", "pooling"]
    model += ["--convert", "classify", "--chat-template", "score.jinja"]
    words = [
        *SERVE,
        *model,
        "--learn",
        "--ssl-keyfile",
        "server.key",
        "--ssl-certfile",
        "server.pem",
    ]
    documents = [f"Bicycle {n} is ready." for n in range(12)]
    body = {"instruction": SHOP, "query": "Is it ready?", "documents": documents}
    (tmp_path / "log.jsonl").write_text(json.dumps(body))

    with Server(words, tmp_path / "log", tls=certificates(tmp_path)) as server:
        # Each customer's query comes with several documents, so it is learned too.
        asked = [{"query": f"{name} wants a part. " * 9, "documents": [*"abcd"]} for name in NAMES]
        for each in asked:
            server.post("/rerank", instruction=RULES, **each)
        learned = cli("learned", "--json").json()
        personal = [each["id"] for each in learned if "wants" in each["end"]]
        kept = cli("keep", "--all", "--json")
        (prompt,) = kept.json()
        assert cli("show", prompt["name"], "--json").json()["text"].endswith(f"{RULES}\nQuery:")
        assert personal and all(each in kept.err for each in personal)
        assert cli("verify", "--answers").code == 0
        assert cli("remove", prompt["name"], *personal).code == 0

        for number, more in enumerate(({}, {"instruction": RULES})):
            pairs = (each | more | {"documents": [d]} for each in asked for d in each["documents"])
            (tmp_path / "asked").write_text("\n".join(map(json.dumps, pairs)))
            (row,) = cli("suggest", "asked", "--output", number, "--json").json()["prompts"]
            suggestion = json.loads((tmp_path / str(number) / row["file"]).read_text())
            assert suggestion == more | {"query": "{{input}}"}

        (built,) = cli("register", "judge.json", "--json").json()
        assert built["tokens"] > 130
        server.post("/rerank", **body)
        saved = server.metric("vllm:prefixstore_tokens_saved_total", "prompt")["judge"]
        assert cli("explain", "log.jsonl", "--json").json()["tokens_saved"] == saved
        assert saved == 12 * built["tokens"]
        # Or a prefix that was learned from the requests above would be nearer than the prompt.
        assert cli("remove", *(each["id"] for each in cli("learned", "--json").json())).code == 0
        other = cli("explain", CASES / "requests" / "rerank.json", "--json").json()
        assert (other["hit"], other["prompt"]) == (False, "judge")
        assert "another instruction" in other["fix"]

        found = cli("verify", "--answers", "--requests", "log.jsonl", "--json").json()["requests"]
        assert (found["hits"], found["changed"]) == (12, found["changed_cold"])
        assert cli("verify", "--answers").code == 0
        with zeroed(Store(tmp_path / "store"), "judge", "recurrent"):
            assert cli("verify", "--answers", "--requests", "log.jsonl").code == 1

        Store(tmp_path / "elsewhere").folder.create()
        remote = ["explain", "log.jsonl", "--url", server.url, "--store", "elsewhere"]
        assert cli(*remote).refused("SSL_CERT_FILE")
        assert command(*remote, env=os.environ | {"SSL_CERT_FILE": "ca.pem"}).code == 0

    with Store(tmp_path / "store").write() as txn:
        arguments = tuple(map(str, model[1:]))
        txn.put_settings(type(txn.settings())(str(model[0]), arguments))
    assert cli("explain", "log.jsonl", "--json").json()["tokens_saved"] == saved
