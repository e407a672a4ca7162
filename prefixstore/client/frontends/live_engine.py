"""A running engine: its socket, together with a frontend whose requests reach it.

Every build and every trial runs through `LiveEngine.run`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from prefixstore.client.frontends.frontend import Frontend, Prefill
from prefixstore.common.errors import PrefixStoreError, RefusedError
from prefixstore.engine.eligibility import ADVICE, Miss
from prefixstore.engine.socket_handler import COLLECT_SECONDS
from prefixstore.protocol import messages
from prefixstore.protocol.channel import Address, NoAnswerError, sockets_on
from prefixstore.protocol.messages import Identity, Message, Status
from prefixstore.protocol.tickets import Answer, EngineFacts, Ticket, Trial
from prefixstore.store.folder import Folder
from prefixstore.store.records import pack_tokens, unpack_tokens

# Where a request cannot be aimed at one data-parallel engine, it is sent until it gets there.
_MAX_SENDS = 32
# Two tokens, because a prompt of one stops a hybrid on some CPUs.
_SHORTEST_PROMPT = pack_tokens([0, 0])

F = TypeVar("F", bound=Frontend)
F_co = TypeVar("F_co", bound=Frontend, covariant=True)
T = TypeVar("T")
Send = Callable[[Sequence[str]], Sequence[T]]
"""Sends a request under each of these salts, all at once, and returns the responses."""


class NotReachedError(PrefixStoreError):
    def __init__(self, folder: Folder) -> None:
        super().__init__(
            f"That server does not share the store at {folder.path}: it runs without the "
            "connector, on another store, or as stock on an untested vLLM. Give the server's own "
            "store with --store, on the server's machine, or its admin key in "
            "PREFIXSTORE_ADMIN_KEY."
        )


class AdapterInDoubtError(PrefixStoreError):
    """The engine cannot tell which weights an adapter has."""


@dataclass(frozen=True)
class LiveEngine(Generic[F_co]):
    folder: Folder
    """That of the store that it runs on."""
    address: Address
    identity: Identity
    frontend: F_co
    max_sends: int = 1

    @property
    def facts(self) -> EngineFacts:
        return self.identity.facts

    def ask(self, message: Message, kind: Any = None) -> Any:
        return self.address.ask(message, kind)

    def status(self) -> Status:
        status: Status = self.ask(messages.GetStatus(), Status)
        return status

    def run(self, tickets: Sequence[Ticket], send: Send[T]) -> list[tuple[T, Answer]]:
        """Each ticket's response from the frontend, and its answer from the engine."""
        salts = [ticket.salt for ticket in tickets]
        self.ask(messages.FileTickets(list(tickets)))
        try:
            responses = self._send_here(salts, send)
            answers = [
                self.address.ask(messages.Collect(salt), Answer, COLLECT_SECONDS + 10)
                for salt in salts
            ]
        except BaseException:
            self.withdraw(salts)
            raise
        return list(zip(responses, answers, strict=True))

    def prefill(self, tickets: Sequence[Ticket], adapters: Sequence[str]) -> list[Answer]:
        """Send each ticket's own tokens, with the adapter of that name."""
        prefills = {
            ticket.salt: Prefill(unpack_tokens(ticket.tokens), ticket.salt, adapter)
            for ticket, adapter in zip(tickets, adapters, strict=True)
        }

        def send(salts: Sequence[str]) -> Sequence[str]:
            self.frontend.prefill([prefills[salt] for salt in salts])
            return salts

        return [answer for _, answer in self.run(tickets, send)]

    def _send_here(self, salts: Sequence[str], send: Send[T]) -> list[T]:
        """The responses to the requests that reached this engine, which has their tickets."""
        responses: dict[str, T] = {}
        awaited = list(salts)
        for _ in range(self.max_sends):
            responses.update(zip(awaited, send(awaited), strict=True))
            awaited = self.ask(messages.ListAwaited(awaited), list[str])
            if not awaited:
                return [responses[salt] for salt in salts]
        raise NotReachedError(self.folder)

    def withdraw(self, salts: Sequence[str]) -> None:
        with suppress(PrefixStoreError):  # they expire anyway
            self.ask(messages.Withdraw(list(salts)))

    def step(self, adapter: str = "") -> Answer:
        """Have the engine run the least that it can."""
        (answer,) = self.prefill([Ticket(Trial(is_check=True), _SHORTEST_PROMPT)], [adapter])
        return answer

    def adapter_digest(self, name: str) -> str:
        if not name:
            return ""
        if name not in self.frontend.adapters():
            raise PrefixStoreError(
                f"The engine has no adapter called {name!r}. Add the vLLM arguments "
                "--enable-lora --lora-modules NAME=PATH, or pass its LoRARequest."
            )
        return checked(self.step(name)).adapter


def checked(answer: Answer) -> Answer:
    if answer.is_adapter_in_doubt:
        raise AdapterInDoubtError(ADVICE[Miss.ADAPTER_CHANGED])
    if answer.error:
        advice = " Try again when the server is less busy." if answer.retry else ""
        raise PrefixStoreError(answer.error + advice)
    return answer


def find_engine(folder: Folder, frontend: F) -> LiveEngine[F]:
    return next(find_engines(folder, frontend))


def find_engines(folder: Folder, frontend: F) -> Iterator[LiveEngine[F]]:
    """The frontend's engines that run on this store. It is an error if there is none."""
    folder.require()
    error: PrefixStoreError = NotReachedError(folder)
    has_found = False
    for address in sockets_on(folder):
        try:
            identity = address.ask(messages.GetIdentity(), Identity)
        except NoAnswerError as silence:  # it may be another server's
            error = silence
            continue
        if (engine := reach(folder, address, identity, frontend)) is not None:
            has_found = True
            yield engine
    if not has_found:
        frontend.adapters()  # a server that is down, or wants a key, is the likelier cause
        raise error


def reach(
    folder: Folder, address: Address, identity: Identity, frontend: F
) -> LiveEngine[F] | None:
    """The engine, if a request to this frontend is seen to arrive there."""
    for candidate in _ways_to(identity, frontend):
        # Pooling routes ignore the rank that a request is aimed at.
        sends = _MAX_SENDS if identity.ranks and identity.pools else 1
        try:
            LiveEngine(folder, address, identity, candidate, sends).step()
        except NotReachedError:
            continue
        except RefusedError as error:
            if identity.ranks is None or identity.pools or error.is_passing:
                raise
            continue  # the frontend has no such rank
        return LiveEngine(folder, address, identity, candidate, _MAX_SENDS if identity.ranks else 1)
    return None


def _ways_to(identity: Identity, frontend: F) -> Iterator[F]:
    """The Rust front end takes an engine's overall rank. Python's counts only its own engines."""
    ranks = identity.ranks
    if ranks is None or identity.pools:
        yield frontend
    else:
        yield from map(frontend.aimed_at, dict.fromkeys((ranks.overall, ranks.on_node, 0)))
