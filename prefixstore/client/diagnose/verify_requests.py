"""`verify --answers --requests`: counting the answers to a user's requests that a hit changes."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from prefixstore.client.diagnose.comparing import is_changed
from prefixstore.client.diagnose.rerunning import Rerunner
from prefixstore.client.frontends.client import Client
from prefixstore.client.frontends.live_engine import LiveEngine
from prefixstore.common.errors import RefusedError
from prefixstore.common.progress import Progress
from prefixstore.prompts.logs import Log
from prefixstore.prompts.requests import MAX_INPUTS, each_input, send_with_usable_tool_choice
from prefixstore.prompts.routes import Body, Route, route_of

LEAST_HITS = 10
# Hits may change this share of the answers more than rounding does, where chance explains it.
_MOST_EXCESS = 0.05
# If rounding alone changes more than this share of the answers, a fault would not show.
_MOST_BY_ROUNDING = 0.9
# These change how an answer is delivered, or would make several of it.
_DROPPED = (
    "stream",
    "stream_options",
    "n",
    "best_of",
    "background",
    "store",
    "request_id",
    "top_n",
)


@dataclass(frozen=True)
class Changes:
    """Each count but the first three is of inputs that hit."""

    inputs: int
    refused: int
    misses: dict[str, int]
    hits: int
    changed: int
    """Answers that differ between a hit and a cold run."""
    changed_cold: int
    """Answers that differ between two cold runs, one of which pauses where the hit begins."""
    paused: int
    """How often the engine could be made to pause."""
    ok: bool
    problem: str


def read_inputs(path: str, progress: Progress) -> list[Body]:
    log = Log(path)
    inputs = list(islice((each for body in log for each in each_input(body)), MAX_INPUTS + 1))
    log.warn_of_skipped(progress)
    if len(inputs) > MAX_INPUTS:
        progress.note(f"Sending only the first {MAX_INPUTS:,} inputs.")
    return inputs[:MAX_INPUTS]


def check_requests(
    engine: LiveEngine[Client], inputs: Sequence[Body], progress: Progress
) -> Changes:
    """An input that is repeated counts once."""
    inputs = list({json.dumps(each): each for each in inputs}.values())
    rerunner = Rerunner(engine)
    misses: Counter[str] = Counter()
    refused = hits = changed = changed_cold = paused = 0
    for body in progress.over("Comparing answers", inputs):
        try:
            runs = send_with_usable_tool_choice(rerunner.run, _repeatable(body, engine))
        except RefusedError as error:
            refused += 1
            if refused == 1:
                progress.warn(str(error))
            continue
        if isinstance(runs, str):
            misses[runs] += 1
            continue
        hits += 1
        paused += runs.paused.seen.paused
        changed += is_changed(runs.hit.response, runs.cold.response)
        changed_cold += is_changed(runs.paused.response, runs.cold.response)
    problem = problem_with(hits, changed, changed_cold)
    return Changes(
        len(inputs),
        refused,
        dict(misses),
        hits,
        changed,
        changed_cold,
        paused,
        not problem,
        problem,
    )


def problem_with(hits: int, changed: int, changed_cold: int) -> str:
    """Empty only if the counts show that hits change no more than rounding does."""
    excess = changed - changed_cold
    if not hits:
        return "there is nothing to compare. `prefixstore explain` says why a request misses."
    # Two standard deviations of the difference between two counts of equally likely events.
    if excess > 2 * math.sqrt(changed + changed_cold):
        return "hits change more answers than rounding does."
    if excess > _MOST_EXCESS * hits:
        return "hits changed more answers, but too few to tell from chance. Give more requests."
    if hits < LEAST_HITS:
        return f"too few hits to tell. Give at least {LEAST_HITS} requests that hit."
    if changed_cold > _MOST_BY_ROUNDING * hits:
        return "rounding changes nearly every answer, which would hide a fault. Lower max_tokens."
    return ""


def _repeatable(body: Body, engine: LiveEngine[Client]) -> Body:
    client = engine.frontend
    body = {name: value for name, value in body.items() if name not in _DROPPED}
    if body.get("model") not in client.adapters():
        body["model"] = client.model
    if not client.generates:
        return body | ({"encoding_format": "float"} if "encoding_format" in body else {})
    # Messages has no seed. On CPU, vLLM's engine dies if a request with a seed is paused.
    route = route_of(body)
    if route is Route.MESSAGES or engine.facts.fingerprint.is_on_cpu:
        body["temperature"] = 0
    if route is Route.MESSAGES:
        return body
    # A null length is the route's own default.
    length = {Route.CHAT: "max_completion_tokens", Route.COMPLETION: "max_tokens"}
    return {"seed": 0, length.get(route, "max_output_tokens"): None} | body
