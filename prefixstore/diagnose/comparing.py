"""Running one input with the store and without it, and reading what comes back."""

import functools
import math
import secrets
from typing import Any, NamedTuple

from prefixstore.control.tickets import Seen, Trial, open_mailbox, trial_ticket
from prefixstore.frontends.client import Client, at_once
from prefixstore.prompts.routes import Body
from prefixstore.store.folder import Folder

# A score or a direction that moves by less than this has not changed.
SCORE_STEP = 0.02
COSINE_STEP = 0.001
_LEAST_PROBABILITY = 1e-4
_VARYING = ("id", "call_id", "signature", "logprobs", "created", "created_at")


class Run(NamedTuple):
    response: Body
    seen: Seen


def run(client: Client, folder: Folder, body: Body, *trials: Trial) -> list[Run]:
    """The input once for each trial, all at once."""
    with open_mailbox(folder) as mailbox:
        salts = [mailbox.file(trial_ticket(trial)) for trial in trials]
        responses = at_once(
            [functools.partial(client.send, body | {"cache_salt": s}) for s in salts]
        )
        return [Run(r, mailbox.answer(salt).seen) for r, salt in zip(responses, salts, strict=True)]


def cold_pair(pause: int) -> tuple[Trial, Trial]:
    """A cold prefill in as few chunks as vLLM likes, and one that pauses."""
    pair = secrets.token_hex(8)
    return Trial(pair=pair), Trial(pause=pause, pair=pair)


def is_changed(a: Body, b: Body) -> bool:
    """Whether a client would see two different answers."""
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
    return pooled_distance(a, b) ** 2 / 2 > COSINE_STEP


def pooled_distance(a: Body, b: Body) -> float:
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
