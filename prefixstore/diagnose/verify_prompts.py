"""Comparing a user's own engine's answers with and without each stored state."""

from dataclasses import dataclass, replace

from prefixstore.control.tickets import Trial, cold_salt
from prefixstore.diagnose.comparing import compare
from prefixstore.errors import PrefixStoreError, RefusedError
from prefixstore.frontends.client import Client, run_trials
from prefixstore.frontends.live_engine import LiveEngine, find_engine
from prefixstore.progress import Progress
from prefixstore.prompts.boundary import with_input
from prefixstore.prompts.prompt import Prompt
from prefixstore.prompts.routes import Body
from prefixstore.store.bindings import Engine, ranked_bindings
from prefixstore.store.records import unpack_tokens
from prefixstore.store.store import Store

QUESTION = "My order has not arrived yet. What can I do?"
ANSWER_TOKENS = 16
_SAMPLING = {
    "max_tokens": ANSWER_TOKENS,
    "temperature": 0,
    "ignore_eos": True,
    "logprobs": 5,
    "return_tokens_as_token_ids": True,
}


@dataclass(frozen=True)
class Agreement:
    """The difference and the verdict are the worst of a prompt's states."""

    name: str
    cached_tokens: int
    tokens_agreeing: int
    tokens_compared: int
    max_logprob_difference: float
    ok: bool


def compare_answers(
    store: Store, client: Client, tolerance: float, progress: Progress
) -> list[Agreement]:
    found = []
    engine = find_engine(store.folder, client) if store.folder.writable() else None
    question = client.render({"prompt": QUESTION, "add_special_tokens": False})
    for prompt in progress.over("Comparing answers", list(store.prompts())):
        whole, *others = _prefixes(store, prompt) or [[]]
        body = prompt.request()
        try:
            if prompt.is_token_ids:
                request = body["prompt_token_ids"] + question
            else:
                request = client.render(with_input(body, QUESTION))
            checks = [(request, len(whole)), *((each + question, len(each)) for each in others)]
            results = [_compare(client, engine, prompt, *each, tolerance) for each in checks]
        except RefusedError as error:
            raise PrefixStoreError(
                f"Cannot compare answers for {prompt.name!r}, which needs room for "
                f"{len(question) + ANSWER_TOKENS} more tokens. {error}"
            ) from None
        worst = max(each.max_logprob_difference for each in results)
        ok = all(each.ok for each in results)
        found.append(replace(results[0], max_logprob_difference=worst, ok=ok))
    return found


def _prefixes(store: Store, prompt: Prompt) -> list[list[int]]:
    with store.read() as txn:
        best = ranked_bindings(txn, prompt, Engine.of_last_build(txn.settings()))[:1]
        states = (txn.state(state) for each in best for state in each.binding.states)
        return [unpack_tokens(state.tokens) for state in states if state]


def _compare(
    client: Client,
    engine: LiveEngine[Client] | None,
    prompt: Prompt,
    tokens: list[int],
    length: int,
    tolerance: float,
) -> Agreement:
    """`length` is that of a state, all of which must be served from the store."""
    body: Body = {"prompt_token_ids": tokens, "model": prompt.adapter or client.model}
    body |= _SAMPLING if client.generates else {}
    if engine is not None:
        ((warm, seen),) = run_trials(engine, body, Trial(may_hit=True))
        cached = seen.saved
    else:
        cached = _cached_tokens(warm := client.send(body))
    cold = client.send(body | {"cache_salt": cold_salt()})
    agreeing, compared, difference = compare(warm, cold)
    ok = cached >= max(length, 1) and difference <= tolerance
    return Agreement(prompt.name, cached, agreeing, compared, difference, ok)


def _cached_tokens(response: Body) -> int:
    if (details := response["usage"].get("prompt_tokens_details")) is None:
        raise PrefixStoreError(
            "The server does not report cached tokens, so a hit cannot be told from a miss. Start "
            "it with --enable-prompt-tokens-details, or run this where the store can be written."
        )
    return int(details["cached_tokens"])
