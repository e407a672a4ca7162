"""Proving hits on an untested vLLM, before any client gets one."""

import random
import secrets
from collections.abc import Sequence
from functools import partial

from prefixstore.client.diagnose.comparing import distance
from prefixstore.client.frontends.frontend import Frontend, Prefill, Scores
from prefixstore.client.frontends.live_engine import LiveEngine
from prefixstore.common.errors import PrefixStoreError, RefusedError
from prefixstore.protocol import messages
from prefixstore.protocol.tickets import Seen, Ticket, ToProof, Trial
from prefixstore.store.records import pack_tokens

# In nats. A hit equals a cold prefill that pauses with it, and is near one that does not.
_SAME, _NEAR = 0.1, 0.5
_SHORT = 37


def prove_if_needed(engine: LiveEngine[Frontend]) -> None:
    """The engine logs the outcome. A failure raises `ProofError` if the operator made it fatal.

    Any other error says that the server was busy or away, and that the proof is still to come.
    """
    only_builds = not engine.facts.room
    if only_builds or engine.status().doubt != "unproved":
        return
    proof, fault = _Proof(engine), ""
    try:
        proof.run()
    except PrefixStoreError as error:
        if not _is_lasting(error) and engine.status().doubt == "unproved":
            raise
        fault = str(error)
    finally:
        proof.release()
    if error_to_raise := engine.ask(messages.Proved(fault), str):
        raise ProofError(error_to_raise)


class ProofError(PrefixStoreError):
    """A proof failed where the operator had made that fatal."""


class _DisproofError(PrefixStoreError):
    """The engine answered, but not as it must."""


def _is_lasting(error: PrefixStoreError) -> bool:
    if isinstance(error, RefusedError):
        return not error.is_passing
    return isinstance(error, _DisproofError)


class _Proof:
    """Its states serve only its own trials, so several proofs can run at once."""

    def __init__(self, engine: LiveEngine[Frontend]) -> None:
        self._engine, self._random = engine, random.Random(0)
        self._name = f"proof {secrets.token_hex(8)}"
        self._held: list[str] = []

    def release(self) -> None:
        self._engine.withdraw(self._held)
        self._held = []

    def run(self) -> None:
        facts = self._engine.facts
        block, step = max(facts.fingerprint.block_size, 16), facts.fingerprint.chunk_alignment
        fitted = facts.fingerprint.fitted
        short = fitted(min(max(_SHORT, step), block - 4, facts.max_model_len - 6))
        if not short:
            raise _DisproofError("A block is one aligned chunk, so no state can end inside it.")
        self._check("inside a block", short, 3, control=True)
        if block + step + 32 <= facts.max_model_len:
            before_end = fitted(block - 5)
            self._check("across a block's end", before_end, block - before_end + 4, follower=True)
            self._check("on more than a block", fitted(block + max(11, step)), 3)

    def _check(
        self, where: str, length: int, new: int, control: bool = False, follower: bool = False
    ) -> None:
        request = self._tokens(length + new)
        self._hold(request[:length], request[:length])
        (cold, _, _), (split, seen, _) = self._run(request, Trial(), Trial(pause=length))
        if distance(cold, split) > _NEAR:
            raise _DisproofError(f"vLLM itself answers differently if it pauses {where}.")
        limit = max(_SAME, distance(cold, split)) if seen.paused else _NEAR
        hit, salt = self._hit(request, length, where)
        if not (found := distance(hit, split)) <= limit:  # or is not a number
            raise _DisproofError(f"A hit {where} is {found:.2f} from a cold prefill.")
        if follower:  # which gets what the hit left in vLLM's own cache
            (after,) = self._scores(request, [salt])
            if not (found := distance(after, split)) <= _NEAR:
                raise _DisproofError(f"The request after a hit {where} is {found:.2f} off.")
        if control:
            self._hold(self._tokens(length), request[:length])
            if distance(self._hit(request, length, where)[0], split) <= limit:
                raise _DisproofError("A wrong state gives the same answer, so nothing is shown.")

    def _hold(self, tokens: list[int], serves: list[int]) -> None:
        self.release()
        ticket = Ticket(ToProof(self._name, pack_tokens(serves)), pack_tokens(tokens))
        self._held.append(ticket.salt)
        (answer,) = self._engine.prefill([ticket], [""])
        if answer.error:
            kind = PrefixStoreError if answer.retry else _DisproofError
            raise kind(f"No state could be built. {answer.error}")

    def _hit(self, request: list[int], length: int, where: str) -> tuple[Scores, str]:
        ((scores, seen, salt),) = self._run(request, Trial(may_hit=True, proof=self._name))
        if seen.saved != length:
            raise _DisproofError(f"A hit {where} saved {seen.saved} of {length} tokens.")
        return scores, salt

    def _run(self, request: list[int], *trials: Trial) -> Sequence[tuple[Scores, Seen, str]]:
        tickets = [Ticket(trial) for trial in trials]
        results = self._engine.run(tickets, partial(self._scores, request))
        return [
            (scores, answer.seen, ticket.salt)
            for (scores, answer), ticket in zip(results, tickets, strict=True)
        ]

    def _scores(self, request: list[int], salts: Sequence[str]) -> list[Scores]:
        return self._engine.frontend.scores([Prefill(request, salt, "") for salt in salts])

    def _tokens(self, length: int) -> list[int]:
        """Ordinary ones in any vocabulary."""
        return self._random.choices(range(100, 250), k=length)
