"""Answering the socket. This runs on its threads, and leaves all decisions to the scheduler's."""

import time

from msgspec.structs import replace

from prefixstore.common.errors import PrefixStoreError
from prefixstore.engine.learning.learned import Learned
from prefixstore.engine.learning.learner import Learner
from prefixstore.engine.parts import Parts
from prefixstore.engine.states.listings import Update
from prefixstore.engine.states.watcher import Watcher
from prefixstore.engine.tickets.memory_states import MemoryState
from prefixstore.engine.tickets.ticket_desk import Finished
from prefixstore.protocol import messages
from prefixstore.protocol.messages import Identity, KeeperReport, Message
from prefixstore.protocol.spool import Spool
from prefixstore.protocol.tickets import Answer, Ticket, ToMemory, ToProof, ToSpool, Trial
from prefixstore.store.folder import Folder
from prefixstore.store.records import digest

# A ticket is collected after its request has returned, when only the workers' writes can be left.
COLLECT_SECONDS = 300.0


class SocketHandler:
    def __init__(self, parts: Parts, watcher: Watcher, folder: Folder, identity: Identity) -> None:
        self._parts, self._watcher, self._folder = parts, watcher, folder
        self._identity = identity
        self._keeper = KeeperReport()
        self._unstored: set[str] = set()
        """The names in the catalog that are those of no stored prompt."""

    def __call__(self, message: Message) -> object:
        parts = self._parts
        match message:
            case messages.GetIdentity():
                parts.trust.expect_proof()
                return self._identity
            case messages.GetStatus():
                return self._status()
            case messages.GetMetrics(minutes):
                telemetry = parts.telemetry
                return messages.Metrics(telemetry.amounts(minutes), telemetry.histograms)
            case messages.ListUnbuilt():
                return self._watcher.catalog.unbuilt()
            case messages.ListPrepared():
                entries = self._watcher.catalog.entries_of(self._unstored.copy())
                return [messages.Prepared(each.name, each.tokens, each.adapter) for each in entries]
            case messages.FindSharedStarts(tokens, salt, adapter):
                return parts.history.shared_starts(tokens, salt, adapter)
            case messages.Proved(fault):
                return parts.trust.proved(fault)
            case messages.ListAwaited(salts):
                return [salt for salt in salts if parts.tickets.is_awaited(salt)]
            case messages.Collect(salt):
                return self._collect(salt)
            case messages.SetRenderer(renderer):
                self._watcher.set_renderer(renderer)
            case KeeperReport():
                self._take_report(message)
            case messages.FileTickets(tickets):
                for ticket in tickets:
                    self._file(ticket)
            case messages.Withdraw(salts):
                for salt in salts:
                    parts.tickets.withdraw(salt)
            case messages.Release(name_start):
                names = {name for name in self._unstored.copy() if name.startswith(name_start)}
                self._watcher.catalog.apply(Update(dict.fromkeys(names)))
                self._unstored -= names
            case _ if parts.learner is not None:
                return _about_learning(parts.learner, message)
        return None

    def _status(self) -> messages.Status:
        return messages.Status(
            self._parts.trust.doubt,
            self._watcher.renderer,
            self._watcher.catalog.version,
            self._parts.telemetry.gauges_lag,
            self._keeper,
        )

    def _take_report(self, report: KeeperReport) -> None:
        self._parts.telemetry.hear_keeper()
        if report.has_caught_up:
            self._watcher.end_silence()
        # A second keeper that is only starting takes no server out of service.
        self._keeper = KeeperReport(
            report.has_caught_up or self._keeper.has_caught_up,
            report.is_ready or self._keeper.is_ready,
            report.follow,
        )

    def _file(self, ticket: Ticket) -> None:
        owner, learner = None, self._parts.learner
        if isinstance(ticket.to, Trial) and learner is not None:
            if state := learner.states.by_id.get(ticket.to.learned):
                ticket = replace(ticket, to=replace(ticket.to, salt=state.scope.key[0]))
        elif isinstance(ticket.to, ToMemory | ToProof):
            fingerprint = self._identity.facts.fingerprint
            owner = MemoryState(ticket, fingerprint, self._parts.loads, self._watcher.catalog)
        self._parts.tickets.file(ticket, owner)

    def _collect(self, salt: str) -> Answer:
        finished = self._wait(salt)
        to, answer = finished.ticket.to, finished.answer
        state = None if answer.error else finished.owner
        if isinstance(to, ToProof) and state is not None:
            state.list_as(salt, answer)  # until the ticket is withdrawn, or expires
            return answer
        if not self._parts.tickets.close(salt):
            raise PrefixStoreError("The build took too long, and was given up. Try again.")
        if isinstance(to, ToSpool):
            return replace(answer, checksums=self._checksums(to, finished))
        if isinstance(to, ToMemory) and state is not None:
            if to.source:
                self._watcher.hold(to.name, to.source, to.renderer, state.stored(answer))
            else:
                self._unstored.add(to.name)
                state.list_as(to.name, answer)
        return answer

    def _wait(self, salt: str) -> Finished:
        deadline = time.monotonic() + COLLECT_SECONDS
        # A connector that has stood down delivers nothing more.
        while self._parts.trust.doubt != "interface" and time.monotonic() < deadline:
            if (finished := self._parts.tickets.wait(salt, 0.1)) is not None:
                return finished
            if salt not in self._parts.tickets:
                break
        raise PrefixStoreError(
            "The engine never delivered the state. See its log, and check that the disk that "
            f"holds {self._folder.path} has room."
        )

    def _checksums(self, to: ToSpool, finished: Finished) -> tuple[bytes, ...]:
        """The shards of workers on other machines are written here."""
        spool, salt = Spool(self._folder, to.folder), finished.ticket.salt
        return tuple(
            each.checksum if each.shard is None else spool.write(salt, rank, each.shard)
            for rank, each in enumerate(finished.shards)
        )


def _about_learning(learner: Learner, message: Message) -> object:
    match message:
        case messages.ListLearned():
            states = () if learner.is_off else learner.states.by_id.copy().values()
            return [_described(each) for each in states if not each.is_unwanted]
        case messages.Forget(ids):
            for state in filter(None, map(learner.states.by_id.get, ids)):
                learner.forget(state)
    return None


def _described(state: Learned) -> messages.LearnedState:
    entry, (salt, adapter, _) = state.entry, state.scope.key
    return messages.LearnedState(
        entry.revision,
        entry.tokens,
        salt and digest(salt.encode(errors="replace")),
        adapter,
        entry.size,
        state.hits,
        state.tokens_saved,
        state.cost,
        entry.start,
        time.monotonic() - state.last_hit if state.last_hit else None,
        state.shared_tokens,
        tuple(each._replace(identifier="") for each in state.media),
        state.usage.overdue(state.scope.now),
    )
