"""Choosing the best prefixes of a whole log or batch."""

from dataclasses import dataclass

from prefixstore.engine.learning.branches import Node

MIN_TOKENS = 24
# What a state must add to a shorter one.
MIN_DEEPER = 16


def gain(tokens: int, shorter_state: int, block: int) -> int:
    """What a state saves one request, beyond a shorter one and vLLM's own blocks, if it has any."""
    return tokens - max(shorter_state, tokens - tokens % block if block else 0)


@dataclass
class Candidate:
    node: Node
    tokens: int
    size: int
    requests: int = 0
    saved: int = 0


def choose(
    left: list[Candidate], block: int, top: int, min_requests: int, min_gain: int
) -> list[Candidate]:
    """Greedily, by tokens saved for each byte. A request counts for its longest prefix alone."""
    chosen: dict[Node, Candidate] = {}
    for each in left:
        each.requests = round(each.node.weight)
    while left and len(chosen) < top:
        for each in left:
            shorter_state = next((chosen[n].tokens for n in each.node.lineage() if n in chosen), 0)
            requests = round(each.node.weight)
            enough = requests >= min_requests and each.tokens - shorter_state >= min_gain
            each.saved = requests * gain(each.tokens, shorter_state, block) if enough else 0
        if left := sorted((c for c in left if c.saved > 0), key=lambda c: c.saved / c.size):
            best = left.pop()
            for node in list(best.node.lineage())[1:]:
                node.weight = max(0, node.weight - best.node.weight)
                if node in chosen:
                    break
            chosen[best.node] = best
    return list(chosen.values())
