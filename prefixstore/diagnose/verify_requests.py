"""Sending a user's own requests with and without the store, to count the answers that change."""

import math
from collections import Counter
from dataclasses import dataclass
from itertools import islice

from prefixstore.control.tickets import Trial
from prefixstore.diagnose.comparing import is_changed
from prefixstore.errors import PrefixStoreError, RefusedError
from prefixstore.frontends.client import Client, run_trials
from prefixstore.frontends.live_engine import find_engine
from prefixstore.progress import Progress
from prefixstore.prompts.logs import logged_requests
from prefixstore.prompts.requests import each_input, without_tool_parser
from prefixstore.prompts.routes import Body, Route, route_of
from prefixstore.prompts.text import label
from prefixstore.store.folder import Folder

MAX_INPUTS = 1000
_PATIENCE = 10_000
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


def read_inputs(path: str, progress: Progress) -> list[Body]:
    inputs: list[Body] = []
    problems: list[PrefixStoreError] = []
    for each in logged_requests(path):
        if isinstance(each, PrefixStoreError):
            problems.append(each)
        else:
            inputs += islice(each_input(each), MAX_INPUTS + 1)
        if len(inputs) > MAX_INPUTS or len(problems) > _PATIENCE:
            break
    if not inputs:
        cause = problems[0] if problems else "Put one request body on each line."
        raise PrefixStoreError(f"{label(path)} holds no requests. {cause}")
    if problems:
        progress.warn(f"Skipped {len(problems):,} that are not requests. The first: {problems[0]}")
    if len(inputs) > MAX_INPUTS:
        progress.note(f"Sending only the first {MAX_INPUTS:,} inputs.")
    return inputs[:MAX_INPUTS]


def replay(client: Client, folder: Folder, inputs: list[Body], progress: Progress) -> Changes:
    engine = find_engine(folder, client)
    # On CPU, vLLM's engine dies if a request that samples with a seed has its prefill paused.
    can_seed = not engine.facts.fingerprint.is_on_cpu
    misses: Counter[str] = Counter()
    refused = hits = changed = changed_cold = paused = 0
    for given in progress.over("Comparing answers", inputs):
        body = _repeatable(given, client, can_seed)
        try:
            try:
                (warm,) = run_trials(engine, body, Trial(True, given.get("cache_salt")))
            except RefusedError as error:
                if not error.is_for_want_of_a_tool_parser:
                    raise
                body = without_tool_parser(body)
                (warm,) = run_trials(engine, body, Trial(True, given.get("cache_salt")))
            if not warm.seen.saved:
                misses[warm.seen.miss or "opted_out"] += 1
                continue
            cold, split = run_trials(engine, body, Trial(), Trial(pause=warm.seen.saved))
        except RefusedError as error:
            refused += 1
            if refused == 1:
                progress.warn(str(error))
            continue
        hits, paused = hits + 1, paused + split.seen.paused
        changed += is_changed(warm.response, cold.response)
        changed_cold += is_changed(split.response, cold.response)
    # Two standard deviations of the difference between two counts of equally likely events.
    ok = hits > 0 and changed - changed_cold <= 2 * math.sqrt(changed + changed_cold)
    return Changes(len(inputs), refused, dict(misses), hits, changed, changed_cold, paused, ok)


def _repeatable(body: Body, client: Client, can_seed: bool) -> Body:
    body = {name: value for name, value in body.items() if name not in _DROPPED}
    if body.get("model") not in client.adapters():
        body["model"] = client.model
    if not client.generates:
        return body | ({"encoding_format": "float"} if "encoding_format" in body else {})
    # Messages has no seed. A null length is the route's own default.
    route = route_of(body)
    if route is Route.MESSAGES or not can_seed:
        body["temperature"] = 0
    if route is Route.MESSAGES:
        return body
    length = {Route.CHAT: "max_completion_tokens", Route.COMPLETION: "max_tokens"}
    return {"seed": 0, length.get(route, "max_output_tokens"): None} | body
