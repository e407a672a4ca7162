"""How far apart two answers to one input are. `verify` and the proof both ask here."""

import math
from typing import Any, NamedTuple

from prefixstore.client.frontends.frontend import Scores
from prefixstore.prompts.routes import Body
from prefixstore.prompts.starts import common_length

# A score or a direction that moves by less than this has not changed.
SCORE_STEP = 0.02
COSINE_STEP = 0.001
_LEAST_PROBABILITY = 1e-4
_VARYING = ("id", "call_id", "signature", "logprobs", "created", "created_at")


class Comparison(NamedTuple):
    agreeing: int
    """Of the tokens compared. A pooled answer counts as one."""
    compared: int
    distance: float


def compare(a: Body, b: Body) -> Comparison:
    """Two pooled responses, or two completions with their log-probabilities."""
    if "data" in a:
        return Comparison(int(not is_changed(a, b)), 1, _pooled_distance(a, b))
    ours, theirs = (each["choices"][0]["logprobs"] for each in (a, b))
    agreeing = common_length(ours["tokens"], theirs["tokens"])
    # After the first different token the two answers have different contexts.
    steps = list(zip(ours["top_logprobs"], theirs["top_logprobs"], strict=False))[: agreeing + 1]
    return Comparison(agreeing, len(theirs["tokens"]), max(distance(x, y) for x, y in steps))


def is_embedding(response: Body) -> bool:
    return "data" in response and "probs" not in response["data"][0]


def distance(a: Scores, b: Scores) -> float:
    """A token missing from one top list is at most as likely as that list's last."""
    floor_a, floor_b = min(a.values()), min(b.values())
    gaps = [
        abs(a.get(each, min(floor_a, b.get(each, 0))) - b.get(each, min(floor_b, a.get(each, 0))))
        for each in a | b
    ]
    return math.inf if any(map(math.isnan, gaps)) else max(gaps)


def is_changed(a: Body, b: Body) -> bool:
    """Whether a client would see two different answers."""
    if "answers" in a:
        return _is_decided_otherwise(a["answers"], b["answers"])
    if "data" not in a:
        return bool(_said(a) != _said(b))
    (ours,), (theirs,) = a["data"], b["data"]
    if "score" in ours:
        return bool(abs(ours["score"] - theirs["score"]) > SCORE_STEP * max(1, abs(ours["score"])))
    if "probs" in ours and len(ours["probs"]) > 1:
        return bool(
            ours["probs"].index(max(ours["probs"])) != theirs["probs"].index(max(theirs["probs"]))
        )
    if "probs" in ours:
        return bool(abs(ours["probs"][0] - theirs["probs"][0]) > SCORE_STEP)
    return _pooled_distance(a, b) ** 2 / 2 > COSINE_STEP


def _is_decided_otherwise(a: Any, b: Any) -> bool:
    """A decision's answers hold choices, and probabilities or scores."""
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() != b.keys() or any(_is_decided_otherwise(a[key], b[key]) for key in a)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) != len(b) or any(map(_is_decided_otherwise, a, b))
    if isinstance(a, float) and isinstance(b, float):
        return not abs(a - b) <= SCORE_STEP * max(1, abs(a))
    return bool(a != b)


def _pooled_distance(a: Body, b: Body) -> float:
    """The largest difference of log-probabilities, or the distance between two unit vectors."""
    (ours,), (theirs,) = a["data"], b["data"]
    if "probs" in ours:
        logs = (
            [math.log(max(p, _LEAST_PROBABILITY)) for p in _classes(x["probs"])]
            for x in (ours, theirs)
        )
        return float(max(abs(x - y) for x, y in zip(*logs, strict=True)))
    vectors = (each.get("embedding") or each["data"] for each in (ours, theirs))
    return math.dist(*map(_unit, vectors))


def _unit(vector: list[float]) -> list[float]:
    size = math.hypot(*vector) or 1
    return [each / size for each in vector]


def _classes(probabilities: list[float]) -> list[float]:
    return probabilities if len(probabilities) > 1 else [*probabilities, 1 - probabilities[0]]


def _said(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(_said, value)]
    if not isinstance(value, dict):
        return value
    if "usage" in value:
        return _said(value.get("choices") or value.get("output") or value.get("content"))
    return {name: _said(each) for name, each in value.items() if name not in _VARYING}
