"""Turning the places where a log's requests part ways into prompts, the most worthwhile first."""

import heapq
from collections.abc import Iterator
from typing import NamedTuple

from prefixstore.learning.branches import Node, Tree
from prefixstore.learning.choosing import Candidate, choose
from prefixstore.prompts.routes import Body
from prefixstore.suggest.costs import Costs
from prefixstore.suggest.flat import TURN, is_in_system_text, settle, system_part, unflatten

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
    chosen = choose(candidates, costs.engine.block_size, top, min_requests, 1)
    return [Chosen(*prompts[c.node], c, costs.engine.stock_tokens(c.tokens)) for c in chosen]


def _shared_starts(tree: Tree, min_requests: int) -> Iterator[tuple[Node, str]]:
    """Each place where enough requests part ways, and the fixed text that leads there."""
    stack = [(tree.root, b"", 0, 0)]
    while stack:
        node, data, reach, conversations = stack.pop()
        text = (data := data + node.edge).decode(errors="ignore")
        is_turns_end = TURN.encode() in node.children
        if is_turns_end and is_in_system_text(text):
            # Some requests end the system text here, and its stop serves those that go on.
            flat = text + TURN
        else:
            if is_turns_end and node.ended:
                conversations = max(conversations, _requests_ending_at(node))
            # A conversation that came this way may part ways with itself, by edits and retries.
            is_fixed = _has_ways(node, min_requests * (1 + conversations))
            flat = settle(text if is_fixed else system_part(text))
        if len(flat) >= reach + MIN_CHARACTERS:
            yield node, flat
            reach = len(flat)
        busy = (each for each in node.children.values() if each.weight >= min_requests)
        stack += ((each, data, reach, conversations) for each in busy)


def _requests_ending_at(node: Node) -> int:
    return round(node.weight - sum(each.weight for each in node.children.values()))


def _has_ways(node: Node, enough: int) -> bool:
    """Whether requests go on from here in that many different ways before this message ends."""
    ways, waiting = 1, [node]
    while waiting and ways < enough:
        children = waiting.pop().children.values()
        ways += max(len(children) - 1, 0)
        waiting += (each for each in children if TURN.encode() not in each.edge)
    return ways >= enough
