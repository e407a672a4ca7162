"""Print one of the manual's workloads as a trace for replay.py.

    python scripts/benchmarks/workloads.py documents
    python scripts/benchmarks/workloads.py banking BANKING77_FOLDER
    python scripts/benchmarks/workloads.py airline AIRLINE.json.gz
    python scripts/benchmarks/workloads.py kimi CONVERSATION.jsonl.gz
    python scripts/benchmarks/workloads.py few_shot|rag|judge|tenants|rerank|pairs|choices
    python scripts/benchmarks/workloads.py photos|scans|products|new_photos

docs/performance.md says where the data comes from.
"""

import csv
import gzip
import json
import random
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import msgspec
from traces import Line
from traffic_shapes import SHAPES, shape

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
RNG = random.Random(0)


def random_tokens(count: int) -> list[int]:
    return RNG.choices(range(100, 49_000), k=count)


@cache
def _tokenizer() -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_pretrained(TOKENIZER)


def _encode(text: str) -> list[int]:
    return list(_tokenizer().encode(text, add_special_tokens=False).ids)


def _opening(role: str) -> list[int]:
    return _encode(f"<|im_start|>{role}\n")


def _message(role: str, text: str) -> list[int]:
    return _opening(role) + _encode(text) + _encode("<|im_end|>\n")


def user_header() -> list[int]:
    """What `TOKENIZER`'s template writes between any turn and a user's words."""
    return _encode("<|im_end|>\n") + _opening("user")


def documents(count: int = 200) -> Iterator[Line]:
    """Made up: six short questions on each document."""
    for number in range(count):
        document = random_tokens(RNG.randint(4800, 7200))
        for _ in range(6):
            yield Line(document + random_tokens(RNG.randint(10, 90)), number, random_tokens(8))


def banking(folder: str) -> Iterator[Line]:
    intents = ", ".join(json.loads(Path(folder, "categories.json").read_text()))
    task = f"Classify the customer's message. Answer with one of these intents: {intents}"
    with Path(folder, "test.csv").open(newline="") as file:
        queries = [row["text"] for row in csv.DictReader(file)]
    RNG.shuffle(queries)
    system, answer = _message("system", task), _opening("assistant")
    for query in queries:
        yield Line(system + _message("user", query) + answer)


def airline(path: str) -> Iterator[Line]:
    """Recorded agent runs, as a JSON list of lists of messages."""
    with gzip.open(path) as file:
        runs = json.load(file)
    answer = _opening("assistant")
    for number, messages in enumerate(runs):
        history: list[int] = []
        for message in messages:
            calls = "".join(json.dumps(c["function"]) for c in message.get("tool_calls") or ())
            tokens = _message(message["role"], (message["content"] or "") + calls)
            if message["role"] == "assistant":
                yield Line(history + answer, number, tokens[len(answer) : -1])
            history = history + tokens


def kimi(path: str) -> Iterator[Line]:
    """Production chat, published as an id for each 512 tokens of a prompt."""
    piece = cache(lambda name: random_tokens(512))
    with gzip.open(path) as file:
        for row in map(json.loads, file):
            prompt = [token for name in row["hash_ids"] for token in piece(name)]
            yield Line(prompt[: row["input_length"]])


WORKLOADS: dict[str, Callable[..., Iterator[Line]]] = {
    each.__name__: each for each in (documents, banking, airline, kimi)
} | {name: partial(shape, name) for name in SHAPES}

if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in WORKLOADS:
        sys.exit(__doc__)
    for line in WORKLOADS[sys.argv[1]](*sys.argv[2:]):
        sys.stdout.buffer.write(msgspec.json.encode(line) + b"\n")
