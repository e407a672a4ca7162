"""Builds whose ticket and state never leave memory. The workers capture straight into a slot."""

from collections.abc import Callable
from typing import NamedTuple

from prefixstore.control.tickets import Answer, Ticket, Trial, cold_salt
from prefixstore.runtime.captures import Captures, Delivery
from prefixstore.runtime.trials import Trials
from prefixstore.transfer.orders import Slot


class Expected(NamedTuple):
    tokens: bytes
    place: Callable[[], Slot | None]
    """Called between steps, when the request arrives. None says that there is no room."""
    done: Callable[[Answer], None]
    trial: Trial | None = None
    """If this is given, nothing is built, and any tokens will do."""


class MemoryBuilds:
    def __init__(self, captures: Captures, trials: Trials) -> None:
        self._captures, self._trials = captures, trials
        self._expected: dict[str, Expected] = {}
        self._running: dict[str, Expected] = {}

    def expect(self, expected: Expected) -> str:
        """The salt to send the tokens with. Any thread may call this."""
        self._expected[salt := cold_salt()] = expected
        return salt

    def withdraw(self, salt: str) -> bool:
        """False if its request has arrived."""
        return self._expected.pop(salt, None) is not None

    def arrive(self, request: str, salt: str, tokens: bytes | None) -> bool:
        expected = self._expected.get(salt)
        if (
            expected is None
            or not (expected.trial or expected.tokens == tokens)
            or not self.withdraw(salt)
        ):
            return False
        if expected.trial is not None:
            self._running[salt] = expected
            self._trials.add(request, salt, expected.trial, ())
        elif (slot := expected.place()) is not None:
            self._running[salt] = expected
            self._captures.add(request, salt, Ticket(expected.tokens, True), slot)
        return True

    def deliver(self, delivery: Delivery) -> bool:
        """False if it is for a mailbox."""
        if (expected := self._running.pop(delivery.salt, None)) is not None:
            expected.done(delivery.answer)
        return expected is not None
