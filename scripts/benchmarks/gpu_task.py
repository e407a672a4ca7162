"""The classification task that the GPU benchmark's chat requests come from."""

import csv
import json
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gpu_servers import Body

from prefixstore.common.errors import UsageError

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
ONE_TOKEN: Body = {"max_tokens": 1, "temperature": 0}


@dataclass(frozen=True)
class Query:
    text: str
    label: str


@dataclass(frozen=True)
class Task:
    name: str
    system: str
    labels: Sequence[str]
    queries: Sequence[Query]

    def sample(self, count: int) -> list[Query]:
        """The same ones in every job."""
        return random.Random(0).sample(self.queries, min(count, len(self.queries)))

    def label_in(self, answer: str) -> str | None:
        """The first one that the answer names. Of two that start there, the longer."""
        said = _words(answer)
        named = [label for label in self.labels if _words(label) in said]
        return min(named, key=lambda each: (said.index(_words(each)), -len(each)), default=None)


def _words(text: str) -> str:
    """In lower case, with a space on both sides of each word, and no punctuation."""
    return f" {' '.join(re.findall(r'[a-z0-9]+', text.lower()))} "


def chat(system: str, query: str) -> Body:
    turns = [("system", system), ("user", query)] if system else [("user", query)]
    messages = [{"role": role, "content": text} for role, text in turns]
    return ONE_TOKEN | {"messages": messages, "chat_template_kwargs": {"enable_thinking": False}}


def example_task() -> Task:
    """Its queries follow the prompt's labels: one for each but `complaint` and `other`."""
    system = (EXAMPLES / "intent.txt").read_text().strip()
    listed = re.findall(r"^([a-z_]+): ", system, re.MULTILINE)
    labels = [each for each in listed if each not in ("complaint", "other")]
    texts = (EXAMPLES / "queries.txt").read_text().splitlines()
    queries = tuple(Query(text, label) for text, label in zip(texts, labels, strict=True))
    return Task("examples/intent.txt", system, listed, queries)


def banking77(folder: Path) -> Task:
    try:
        labels = json.loads((folder / "categories.json").read_bytes())
        intents = ", ".join(labels)
        with (folder / "test.csv").open(newline="", encoding="utf-8-sig") as file:
            queries = tuple(Query(row["text"], row["category"]) for row in csv.DictReader(file))
        if not queries or not all(each.text and each.label for each in queries):
            raise ValueError("test.csv is empty, or has an empty field")
    except (OSError, ValueError, KeyError, TypeError, csv.Error) as error:
        raise UsageError(
            f"Cannot read Banking77 from {folder} ({type(error).__name__}: {error}). The folder "
            "needs categories.json, and test.csv with the columns text and category."
        ) from None
    system = f"Classify the customer's message. Answer with one of these intents: {intents}"
    return Task("Banking77", system, labels, queries)
