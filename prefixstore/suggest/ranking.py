"""Turning the places where a log's requests part ways into prompts, the most worthwhile first."""

import heapq
from collections.abc import Iterator
from typing import NamedTuple

from prefixstore.prompts.routes import Body
from prefixstore.runtime.branches import Candidate, Node, Tree, choose
from prefixstore.suggest.costs import Costs
from prefixstore.suggest.flat import CONTENT, TURN, is_in_system_text, settle, unflatten

# A prefix is a candidate only if it is this much longer than the candidate that it extends.
MIN_CHARACTERS = 64
MIN_TOKENS = 16
_CANDIDATES_PER_PLACE = 25


class Chosen(NamedTuple):
    body: Body
    adapter: str
    worth: Candidate
    stock_tokens: int


def rank(tree: Tree, costs: Costs, top: int, min_requests: int) -> list[Chosen]:
    starts = _shared_starts(tree, min_requests)
    likeliest = heapq.nlargest(
        top * _CANDIDATES_PER_PLACE, starts, lambda s: s[0].weight * len(s[1])
    )
    prompts, candidates = {node: unflatten(flat) for node, flat in likeliest}, []
    for node, flat in likeliest:
        if (tokens := costs.tokens(prompts[node][0])) >= MIN_TOKENS:
            has_stop = flat.endswith(TURN) and flat.count(TURN) > 1
            candidates.append(Candidate(node, tokens, costs.size(tokens) * (1 + has_stop)))
    chosen = choose(tree, candidates, costs.engine.block_size, top, min_requests, 1)
    return [Chosen(*prompts[c.node], c, costs.engine.stock_tokens(c.tokens)) for c in chosen]


def _shared_starts(tree: Tree, min_requests: int) -> Iterator[tuple[Node, str]]:
    """Each place where enough requests part ways, and the fixed text that leads there."""
    stack = [(tree.root, b"", 0)]
    while stack:
        node, data, reach = stack.pop()
        text = (data := data + node.edge).decode(errors="ignore")
        # A leaf is a whole request, repeated, and only its last message can be said to vary.
        flat = settle(text if node.children else text[: text.rfind(CONTENT) + 1])
        # Where some requests end the system text, its stop serves those that go on.
        if TURN.encode() in node.children and is_in_system_text(text):
            flat = text + TURN
        if len(flat) >= reach + MIN_CHARACTERS:
            yield node, flat
            reach = len(flat)
        stack += ((n, data, reach) for n in node.children.values() if n.weight >= min_requests)
