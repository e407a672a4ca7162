"""Which of a store's engines are one server's. Engines come and go as the server restarts."""

import threading
import time
from collections.abc import Sequence
from contextlib import suppress

from prefixstore.client.frontends.client import Client
from prefixstore.client.frontends.live_engine import LiveEngine, NotReachedError, reach
from prefixstore.common.errors import PrefixStoreError
from prefixstore.protocol import messages
from prefixstore.protocol.channel import Address, NoAnswerError, sockets_on
from prefixstore.protocol.messages import Identity
from prefixstore.server.keeper.retries import Backoff
from prefixstore.store.folder import Folder

# Once there are engines, others are looked for this often.
_LOOK_SECONDS = 1.0
_ANSWER_SECONDS = 2.0


class Roster:
    def __init__(self, folder: Folder, clients: Sequence[Client]) -> None:
        """A server has one client for each port that it listens on."""
        self.folder, self._clients = folder, clients
        self.engines: list[LiveEngine[Client]] = []
        """As of the last `refresh`. Any thread may read this."""
        self._lock = threading.Lock()
        self._look_at = 0.0
        self._retries = Backoff(longest=600)
        """For engines that are silent, or seem to be another server's."""

    def refresh(self) -> list[LiveEngine[Client]]:
        """Raises if the server does not answer, and so no engine is known."""
        with self._lock:
            if not self.engines or time.monotonic() >= self._look_at:
                self._look_at = time.monotonic() + _LOOK_SECONDS
                self._look()
            return self.engines

    def all(self) -> list[LiveEngine[Client]]:
        if not (engines := self.refresh()):
            raise NotReachedError(self.folder)
        return engines

    def first(self) -> LiveEngine[Client]:
        return self.all()[0]

    def _look(self) -> None:
        addresses = sockets_on(self.folder)
        found = self.engines = [each for each in self.engines if each.address in addresses]
        known = {each.address for each in found}
        errors: list[PrefixStoreError] = []
        for address in addresses:
            if address in known or not self._retries.is_due(address):
                continue
            if (engine := self._examine(address, errors)) is not None:
                found = [*found, engine]
        self.engines = found  # assigned once, so that no reader takes the first few for all
        if errors and not found:
            raise errors[0]

    def _examine(
        self, address: Address, errors: list[PrefixStoreError]
    ) -> LiveEngine[Client] | None:
        """A port that fails adds to `errors`. While no engine is known, that starts no backoff."""
        is_decided = True
        with suppress(NoAnswerError):
            identity = address.ask(messages.GetIdentity(), Identity, _ANSWER_SECONDS)
            for client in self._clients:
                try:
                    if engine := reach(self.folder, address, identity, client.aimed_at(None)):
                        return engine
                except NoAnswerError:
                    raise
                except PrefixStoreError as error:
                    errors.append(error)
                    is_decided = False
        if is_decided or self.engines:
            self._retries.attempted(address)
        return None
