"""Comparing a user's own engine's answers with and without each stored state."""

from dataclasses import dataclass
from typing import Any

from prefixstore.build.client import Client, RefusedError
from prefixstore.control.tickets import cold_salt
from prefixstore.errors import PrefixStoreError
from prefixstore.progress import Progress
from prefixstore.prompts.boundary import common_length, with_input
from prefixstore.prompts.prompt import Prompt
from prefixstore.store.store import Store
from prefixstore.store.summary import summarise

QUESTION = "My order has not arrived yet. What can I do?"
ANSWER_TOKENS = 16


@dataclass(frozen=True)
class Agreement:
    name: str
    cached_tokens: int
    tokens_agreeing: int
    tokens_compared: int
    max_logprob_difference: float
    ok: bool


def compare_answers(
    store: Store, client: Client, tolerance: float, progress: Progress
) -> list[Agreement]:
    tokens = {info.name: info.tokens for info in summarise(store)}
    return [
        _compare(client, prompt, tokens.get(prompt.name, 0), tolerance)
        for prompt in progress.over("Comparing answers", list(store.prompts()))
    ]


def _compare(client: Client, prompt: Prompt, tokens: int, tolerance: float) -> Agreement:
    """`tokens` is the length of the prompt's state, all of which must be served from cache."""
    body = prompt.request()
    if "prompt_token_ids" in body:
        request = body["prompt_token_ids"] + client.render({"prompt": QUESTION})
    else:
        request = client.render(with_input(body, QUESTION))
    warm, cached = _answer(client, prompt, request, None)
    cold, _ = _answer(client, prompt, request, cold_salt())
    agreeing = common_length(warm["tokens"], cold["tokens"])
    # After the first different token the two answers have different contexts.
    steps = list(zip(warm["top_logprobs"], cold["top_logprobs"], strict=False))[: agreeing + 1]
    difference = max(_distance(a, b) for a, b in steps)
    ok = cached >= max(tokens, 1) and difference <= tolerance
    return Agreement(prompt.name, cached, agreeing, len(cold["tokens"]), difference, ok)


def _distance(a: dict[str, float], b: dict[str, float]) -> float:
    """A token missing from one top list is at most as likely as that list's last."""
    floor_a, floor_b = min(a.values()), min(b.values())
    return max(
        abs(
            a.get(token, min(floor_a, b.get(token, 0)))
            - b.get(token, min(floor_b, a.get(token, 0)))
        )
        for token in a | b
    )


def _answer(client: Client, prompt: Prompt, tokens: list[int], salt: str | None) -> tuple[Any, int]:
    request = {
        "prompt": tokens,
        "cache_salt": salt,
        "max_tokens": ANSWER_TOKENS,
        "temperature": 0,
        "ignore_eos": True,
        "logprobs": 5,
        "return_tokens_as_token_ids": True,
    }
    try:
        response = client.post(
            "/v1/completions", request | ({"model": prompt.adapter} if prompt.adapter else {})
        )
    except RefusedError as error:
        raise PrefixStoreError(
            f"Cannot compare answers for {prompt.name!r}, which needs a model that generates and "
            f"room for {ANSWER_TOKENS} more tokens. {error}"
        ) from None
    if (details := response["usage"].get("prompt_tokens_details")) is None:
        raise PrefixStoreError(
            "The server does not report cached tokens, so a hit cannot be told from a miss. Start "
            "it with --enable-prompt-tokens-details."
        )
    return response["choices"][0]["logprobs"], details["cached_tokens"]
