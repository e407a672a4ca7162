"""Making the parts that `Scheduler` asks. Each is whole once it is made."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from prefixstore.common.log import log
from prefixstore.engine.chunking import CANNOT_PAUSE, Chunking, SchedulerClass
from prefixstore.engine.counters import Counters
from prefixstore.engine.injections import Injections
from prefixstore.engine.learning.learner import Learner
from prefixstore.engine.learning.request_history import RequestHistory
from prefixstore.engine.metrics.avoidable import AvoidableTokens
from prefixstore.engine.metrics.gauges import Gauges
from prefixstore.engine.metrics.log_advice import LogAdvice
from prefixstore.engine.metrics.telemetry import Telemetry
from prefixstore.engine.mixed_steps import MixedSteps
from prefixstore.engine.states.catalog import Catalog
from prefixstore.engine.states.copy_plan import CopyPlanner
from prefixstore.engine.states.loads import Loads
from prefixstore.engine.states.residency import Residency
from prefixstore.engine.tickets.captures import Captures
from prefixstore.engine.tickets.ticket_desk import TicketDesk
from prefixstore.engine.tickets.trials import Trials
from prefixstore.engine.trust import Trust, Untested
from prefixstore.engine.weight_checks import WeightChecks
from prefixstore.protocol.caching import Caching
from prefixstore.protocol.orders import Started
from prefixstore.protocol.tickets import EngineFacts


class EngineSettings(NamedTuple):
    """What is known of an engine once its workers have started."""

    facts: EngineFacts
    workers: Sequence[Started]
    block_sizes: Sequence[int]
    """Those of its groups, which recurrent ones have too."""
    load_timeout: float
    scheduler_class: SchedulerClass | None = None
    untested: Untested | None = None
    server_id: str = ""
    """It keeps the ids of learned states from giving their tokens away."""
    user_header: bytes = b""
    """What the chat template writes before a user's words."""


class Parts(NamedTuple):
    clock: Callable[[], float]
    caching: Caching
    block: int
    chunking: Chunking
    would_fit: Callable[[str], bool]
    catalog: Catalog
    residency: Residency
    loads: Loads
    injections: Injections
    weights: WeightChecks
    trust: Trust
    mixed_steps: MixedSteps | None
    """Only on a vLLM whose adapters leak."""
    captures: Captures
    trials: Trials
    tickets: TicketDesk
    history: RequestHistory
    learner: Learner | None
    avoidable: AvoidableTokens
    log_advice: LogAdvice
    telemetry: Telemetry


def make_parts(catalog: Catalog, engine: EngineSettings, clock: Callable[[], float]) -> Parts:
    """There is a learner if the workers have memory for one, and requests can pause."""
    workers, caching, fingerprint = engine.workers, engine.facts.caching, engine.facts.fingerprint
    bus = workers[0].tokens_per_byte
    planner = CopyPlanner(fingerprint.groups, engine.block_sizes)
    counters = Counters()
    loads = Loads(workers, catalog, engine.load_timeout, counters, clock)
    captures, trials = Captures(planner, len(workers)), Trials(caching)
    trust = Trust(clock, engine.untested)

    wants_to_learn = loads.residency.capacity["learned"] > 0
    learns = wants_to_learn and engine.scheduler_class is not None
    history, learner = RequestHistory(learns, engine.user_header), None
    if learns:
        learner = Learner(
            history, loads.residency, bus, planner, engine.facts, engine.server_id, counters
        )
    elif wants_to_learn:
        log.warning("prefixstore: %s", CANNOT_PAUSE)
    log_advice = LogAdvice(catalog, learns, counters)
    avoidable = AvoidableTokens(catalog, history, wants_to_learn, caching, counters)

    scheduler_class = engine.scheduler_class or SchedulerClass()
    telemetry = Telemetry(
        counters,
        Gauges(catalog, loads.residency, learner, engine.facts, workers, clock),
        catalog,
        trust,
        [each for each in (learner, log_advice, avoidable) if each is not None],
        engine.facts,
        bus,
        scheduler_class.can_keep_blocks,
        clock,
    )
    recurrent_groups = sum(group.kind == "recurrent" for group in fingerprint.groups)
    attention_blocks = [each.block_size for each in fingerprint.groups if each.kind == "attention"]
    return Parts(
        clock=clock,
        caching=caching,
        block=fingerprint.block_size,
        chunking=Chunking(caching, scheduler_class, recurrent_groups, attention_blocks),
        would_fit=scheduler_class.would_fit,
        catalog=catalog,
        residency=loads.residency,
        loads=loads,
        injections=Injections(planner, loads),
        weights=WeightChecks(len(workers)),
        trust=trust,
        mixed_steps=MixedSteps() if workers[0].adapters_leak else None,
        captures=captures,
        trials=trials,
        tickets=TicketDesk(captures, trials, clock),
        history=history,
        learner=learner,
        avoidable=avoidable,
        log_advice=log_advice,
        telemetry=telemetry,
    )
