"""Streaming a log into a tree of shared starts."""

from dataclasses import dataclass, field

from prefixstore.errors import PrefixStoreError
from prefixstore.prompts.requests import json_lines, unwrap
from prefixstore.prompts.text import label
from prefixstore.suggest.flat import flatten
from prefixstore.suggest.tree import Tree

# A file whose first lines hold no request at all is not a log.
_PATIENCE_LINES = 10_000


@dataclass
class Scanned:
    tree: Tree = field(default_factory=Tree)
    requests: int = 0
    skipped: int = 0
    first_problem: str = ""


def scan(path: str) -> Scanned:
    scanned = Scanned()
    for where, record in json_lines(path):
        try:
            if isinstance(record, PrefixStoreError):
                raise record
            for each in record if isinstance(record, list) else [record]:
                scanned.tree.add(flatten(unwrap(each, where), where))
                scanned.requests += 1
        except PrefixStoreError as error:
            scanned.skipped += 1
            scanned.first_problem = scanned.first_problem or str(error)
            if not scanned.requests and scanned.skipped >= _PATIENCE_LINES:
                break
    if not scanned.requests:
        raise PrefixStoreError(
            f"{label(path)} holds no requests. Give JSON Lines, with one request body on each "
            f"line. {scanned.first_problem}"
        )
    return scanned
