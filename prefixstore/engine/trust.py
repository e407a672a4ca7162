"""Whether hits may be served on this vLLM. An untested one must prove them first."""

from collections.abc import Callable
from typing import NamedTuple

from prefixstore.common.display import printable
from prefixstore.common.errors import UnsupportedError
from prefixstore.common.log import log
from prefixstore.common.versions import RANGE
from prefixstore.engine.eligibility import ADVICE, Miss

REASONS = ("unproved", "proof_failed", "interface")
# How long clients may go without hits while a proof is expected, before its lack counts.
PROOF_SECONDS = 600.0


class Untested(NamedTuple):
    version: str
    policy: str
    """The connector's option untested_vllm."""


class Trust:
    def __init__(self, clock: Callable[[], float], untested: Untested | None) -> None:
        self._clock = clock
        self.doubt = ""
        """One of `REASONS`, while clients get no hits."""
        self._version, self._policy = untested or ("", "")
        self._told = self._expects_proof = False
        self._first_refusal: float | None = None
        if self._policy == "allow":
            self._say("It serves hits unproved, as untested_vllm allows.")
        elif untested is not None:
            self.doubt = "unproved"

    def stand_down(self) -> None:
        """vLLM's interface is not as the connector expects."""
        self.doubt = "interface"

    def expect_proof(self) -> None:
        """A keeper has asked who the engine is, though it may be another server's keeper.

        Behind some front ends, clients can arrive before the proof ends.
        """
        self._expects_proof = True

    def proved(self, fault: str) -> str:
        """Returns the error to stop with, if there is one."""
        if self.doubt == "unproved" or (fault and not self.doubt):
            if fault:
                self.doubt = "proof_failed"
                self._say(f"{fault} So it serves as stock vLLM would, with no hits.")
            else:
                self.doubt = ""
                self._say("Hits agree with cold prefills on it, so they are served.")
        if fault and self._policy == "fatal":
            return f"vLLM {self._version} is untested. {fault}"
        return ""

    def refusal(self) -> Miss:
        """For a client's request, while there is doubt."""
        if self._first_refusal is None:
            self._first_refusal = self._clock()
        is_early = self._clock() < self._first_refusal + PROOF_SECONDS
        is_being_proved = self.doubt == "unproved" and self._expects_proof and is_early
        if self._policy == "fatal" and not is_being_proved:
            raise UnsupportedError(
                f"vLLM {self._version} is untested. {ADVICE[Miss.UNTESTED_VLLM]}"
            )
        if self.doubt == "unproved" and not (self._told or is_being_proved):
            self._told = True
            self._say(ADVICE[Miss.UNTESTED_VLLM])
        return Miss.UNTESTED_VLLM

    def _say(self, outcome: str) -> None:
        log.warning(
            "prefixstore: vLLM %s is untested (%s are). %s",
            self._version,
            RANGE,
            printable(outcome),
        )
