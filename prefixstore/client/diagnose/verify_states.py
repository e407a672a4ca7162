"""`verify --answers`: asking a question of each stored or learned state."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from prefixstore.client.diagnose.comparing import compare, is_embedding
from prefixstore.client.diagnose.rerunning import Rerunner, Runs
from prefixstore.client.frontends.client import Client
from prefixstore.client.frontends.live_engine import LiveEngine
from prefixstore.common.errors import PrefixStoreError
from prefixstore.common.progress import Progress
from prefixstore.prompts.boundary import find_prefixes, with_input
from prefixstore.prompts.prompt import Prompt
from prefixstore.prompts.routes import Body
from prefixstore.protocol.messages import LearnedState
from prefixstore.store.bindings import Engine, ranked_bindings
from prefixstore.store.records import unpack_tokens
from prefixstore.store.store import Store

_QUESTION = "My order has not arrived yet. What can I do?"
_ANSWER_TOKENS = 16
_SAMPLING = {
    "temperature": 0,
    "ignore_eos": True,
    "logprobs": 5,
    "return_tokens_as_token_ids": True,
}
# Two unit vectors may be only this share of the tolerance apart.
_EMBEDDING_SHARE = 0.2
# JSON has no infinity, which is how far an answer that is not a number lies from any other.
_FARTHEST = 9999.0


@dataclass(frozen=True)
class Agreement:
    """The difference is the largest of a prompt's states. The rest is of its whole state, unless
    another one fails."""

    name: str
    cached_tokens: int = 0
    tokens_agreeing: int = 0
    tokens_compared: int = 0
    max_logprob_difference: float = 0
    ok: bool = False
    problem: str = ""
    checked: bool = True


def check_states(
    store: Store, engines: Sequence[LiveEngine[Client]], tolerance: float, progress: Progress
) -> list[Agreement]:
    """A row for each prompt, and for each learned prefix of any of a server's engines."""
    checks = [_Check(Rerunner(engine), tolerance) for engine in engines]
    prompts = progress.over("Comparing answers", list(store.prompts()))
    rows = [_worst(list(checks[0].of_prompt(store, prompt))) for prompt in prompts]
    learned: dict[str, list[Agreement]] = {}
    for check in checks:
        for state in progress.over("Comparing learned prefixes", check.rerunner.learned):
            if (row := check.of_learned(state)) is not None:
                learned.setdefault(state.id, []).append(row)
            else:
                progress.note(f"{state.id} gave way to another prefix before it was checked.")
    return rows + [_worst(each) for each in learned.values()]


def _worst(rows: Sequence[Agreement]) -> Agreement:
    shown = next((each for each in rows if not each.ok), rows[0])
    return replace(shown, max_logprob_difference=max(each.max_logprob_difference for each in rows))


class _Check:
    def __init__(self, rerunner: Rerunner, tolerance: float) -> None:
        self.rerunner, self._tolerance = rerunner, tolerance
        self._client, self._facts = rerunner.engine.frontend, rerunner.engine.facts
        self._question = self._client.render({"prompt": _QUESTION, "add_special_tokens": False})

    def of_prompt(self, store: Store, prompt: Prompt) -> Iterator[Agreement]:
        """The whole prompt is asked as a client would, so that a changed template shows."""
        with store.read() as txn:
            best = ranked_bindings(txn, prompt, Engine.of(self._facts.fingerprint))[:1]
            states = (txn.state(state) for each in best for state in each.binding.states)
            prefixes = [unpack_tokens(state.tokens) for state in states if state]
        try:
            whole, *others = prefixes or [self._unstored_prefix(prompt)]
            if prompt.is_token_ids:
                request = prompt.request()["prompt_token_ids"] + self._question
            else:
                request = self._client.render(with_input(prompt.request(), _QUESTION))
            yield self._ask(prompt.name, prompt.adapter, request, len(whole))
            for each in others:
                yield self._ask(prompt.name, prompt.adapter, each + self._question, len(each))
        except PrefixStoreError as error:
            yield Agreement(prompt.name, problem=str(error))

    def _unstored_prefix(self, prompt: Prompt) -> list[int]:
        """On a read-only store, the engine's memory may hold its state."""
        whole = find_prefixes(prompt, self._client.render)[0]
        return whole[: self._facts.fingerprint.fitted(len(whole))]

    def of_learned(self, state: LearnedState) -> Agreement | None:
        """None if it missed because the engine has dropped it meanwhile."""
        if state.media:
            problem = f"its {state.media[0].kind} cannot be sent again. --requests checks it"
            return Agreement(state.id, problem=problem, checked=False)
        tokens = unpack_tokens(state.tokens)
        row = self._ask(state.id, state.adapter, tokens + self._question, len(tokens), state.id)
        if row.cached_tokens >= len(tokens):
            return row
        return row if any(each.id == state.id for each in self.rerunner.list_learned()) else None

    def _ask(
        self, name: str, adapter: str, request: list[int], length: int, learned: str = ""
    ) -> Agreement:
        """The request's first `length` tokens must be a hit. Under --prefix-match-unit, the engine
        may prefer a shorter state unless the question is very short."""
        longest = min(len(request), self._facts.max_model_len - 1)
        ends = [longest, length + 2, length + 1] if self._facts.caching.unit else [longest]
        reasons = []
        for end in ends:
            runs = self.rerunner.run(self._body(request[:end], adapter), learned)
            if isinstance(runs, Runs) and runs.hit.seen.saved >= length:
                return self._judge(
                    name, runs, "remove it" if learned else "register it with --force"
                )
            reasons.append("only a shorter state hit" if isinstance(runs, Runs) else runs)
        return Agreement(name, problem=f"it missed ({reasons[0]}). See `prefixstore explain`")

    def _judge(self, name: str, runs: Runs, remedy: str) -> Agreement:
        agreeing, compared, distance = compare(runs.hit.response, runs.cold.response)
        ok = distance <= self._tolerance * (
            _EMBEDDING_SHARE if is_embedding(runs.hit.response) else 1
        )
        problem = "" if ok else f"its answer differs, so {remedy}"
        difference = distance if distance < _FARTHEST else _FARTHEST
        return Agreement(name, runs.hit.seen.saved, agreeing, compared, difference, ok, problem)

    def _body(self, tokens: list[int], adapter: str) -> Body:
        body: Body = {"prompt_token_ids": tokens, "model": adapter or self._client.model}
        room = min(_ANSWER_TOKENS, self._facts.max_model_len - len(tokens))
        return body | _SAMPLING | {"max_tokens": room} if self._client.generates else body
