"""Choosing prefixes by tokens saved, beyond stock vLLM's cache, for each byte stored."""

import heapq
from dataclasses import dataclass
from operator import attrgetter

from prefixstore.prompts.routes import Body
from prefixstore.suggest.costs import Costs
from prefixstore.suggest.flat import CONTENT, TURN, is_in_system_text, settle, unflatten
from prefixstore.suggest.tree import Tree

# A prefix is a candidate only if it is this much longer than the candidate that it extends.
MIN_CHARACTERS = 64
MIN_TOKENS = 16
_CANDIDATES_PER_PLACE = 25


@dataclass
class Candidate:
    flat: str
    requests: int
    body: Body
    adapter: str
    tokens: int
    stock_tokens: int
    size: int
    """With the stop at the end of its text."""
    saved: int = 0


def rank(tree: Tree, costs: Costs, top: int, min_requests: int) -> list[Candidate]:
    """Greedily: a request counts only for the longest chosen prefix that it starts with."""
    found = _shared_starts(tree, min_requests)
    likeliest = heapq.nlargest(top * _CANDIDATES_PER_PLACE, found, key=lambda f: found[f] * len(f))
    left: list[Candidate] = []
    chosen: list[Candidate] = []
    for flat in likeliest:
        body, adapter = unflatten(flat)
        if (tokens := costs.tokens(body)) >= MIN_TOKENS:
            stock = costs.engine.stock_tokens(tokens)
            size = costs.size(tokens) * (2 if flat.endswith(TURN) and flat.count(TURN) > 1 else 1)
            left.append(
                Candidate(flat.removesuffix(TURN), found[flat], body, adapter, tokens, stock, size)
            )
    while left and len(chosen) < top:
        for each in left:
            each.saved = _gain(each, chosen, min_requests)
        left = sorted((c for c in left if c.saved > 0), key=lambda c: c.saved / c.size)
        chosen += [left.pop()] if left else []
    return chosen


def _gain(candidate: Candidate, chosen: list[Candidate], min_requests: int) -> int:
    longer = [c for c in chosen if c.flat.startswith(candidate.flat)]
    outermost = [
        c for c in longer if not any(c is not o and c.flat.startswith(o.flat) for o in longer)
    ]
    requests = candidate.requests - sum(map(attrgetter("requests"), outermost))
    shorter = [c.tokens for c in chosen if candidate.flat.startswith(c.flat)]
    already = max([candidate.stock_tokens, *shorter])
    return requests * (candidate.tokens - already) if requests >= min_requests else 0


def _shared_starts(tree: Tree, min_requests: int) -> dict[str, int]:
    """Each place where enough requests part ways, and how many pass through it."""
    found: dict[str, int] = {}
    stack = [(tree.root, "", 0)]
    while stack:
        node, text, reach = stack.pop()
        text += node.text
        # A leaf is a whole request, repeated, and only its last message can be said to vary.
        flat = settle(text if node.children else text[: text.rfind(CONTENT) + 1])
        # Where some requests end the system text, its stop serves those that go on.
        if TURN in node.children and is_in_system_text(text):
            flat = text + TURN
        if len(flat) >= reach + MIN_CHARACTERS:
            found[flat], reach = node.count, len(flat)
        stack += ((n, text, reach) for n in node.children.values() if n.count >= min_requests)
    return found
