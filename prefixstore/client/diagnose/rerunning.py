"""Running one input with and without its saved state. Every check of `verify --answers` does."""

from typing import NamedTuple

from msgspec.structs import replace

from prefixstore.client.frontends.client import Client, TrialResult, run_trials
from prefixstore.client.frontends.live_engine import LiveEngine
from prefixstore.engine.eligibility import Miss
from prefixstore.prompts.routes import Body
from prefixstore.protocol.messages import LearnedState, ListLearned
from prefixstore.protocol.tickets import Ticket, Trial
from prefixstore.store.records import TOKEN_BYTES

_COLD = Trial(is_check=True)


class Runs(NamedTuple):
    hit: TrialResult
    cold: TrialResult
    paused: TrialResult
    """Cold too, but with a pause where the hit began. It shows what rounding alone changes."""


class Rerunner:
    def __init__(self, engine: LiveEngine[Client]) -> None:
        self.engine = engine
        self.learned = self.list_learned()

    def list_learned(self) -> list[LearnedState]:
        return self.engine.ask(ListLearned(), list[LearnedState] | None) or []

    def run(self, body: Body, learned: str = "") -> Runs | str:
        """Or the reason why it misses. With a `learned` prefix's id, it has that one's salt."""
        trial = Trial(True, body.get("cache_salt"), learned=learned, is_check=True)
        hit = self._hit(body, trial)
        if not hit.seen.saved:
            return hit.seen.miss or Miss.OPTED_OUT.value
        pausing = replace(_COLD, pause=hit.seen.saved)
        return Runs(hit, *run_trials(self.engine, body, Ticket(_COLD), Ticket(pausing)))

    def _hit(self, body: Body, trial: Trial) -> TrialResult:
        """A long learned state needs its first blocks in vLLM's cache. A trial has a salt of its
        own there, so a cold prefill under that salt puts them in."""
        (first,) = run_trials(self.engine, body, Ticket(trial))
        starts = (s for s in self.learned if first.seen.tokens.startswith(s.tokens))
        state = max(starts, key=lambda each: len(each.tokens), default=None)
        if not (
            state and state.stock_tokens and len(state.tokens) > first.seen.saved * TOKEN_BYTES
        ):
            return first
        primer = Ticket(_COLD, state.tokens)
        if state.media:  # only the request itself has the image
            run_trials(self.engine, body, primer)
        else:
            self.engine.prefill([primer], [state.adapter])
        (second,) = run_trials(self.engine, body, Ticket(trial, salt=primer.salt))
        return second if second.seen.saved > first.seen.saved else first
