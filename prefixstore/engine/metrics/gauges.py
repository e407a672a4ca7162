"""The figures that describe the engine as it is now, read from its parts when asked for."""

from collections.abc import Callable, Hashable, Sequence

from prefixstore.engine.learning.learner import Learner
from prefixstore.engine.series import Amounts
from prefixstore.engine.states.catalog import Catalog
from prefixstore.engine.states.residency import Residency
from prefixstore.protocol.orders import TIERS, Started, why_no_device_tier
from prefixstore.protocol.tickets import EngineFacts

# A keeper reports between its builds. One that has not for this long has stalled, or gone.
_KEEPER_SECONDS = 120


class Gauges:
    def __init__(
        self,
        catalog: Catalog,
        residency: Residency,
        learner: Learner | None,
        engine: EngineFacts,
        workers: Sequence[Started],
        clock: Callable[[], float],
    ) -> None:
        self._catalog, self._residency = catalog, residency
        self._learner, self._clock = learner, clock
        self._settings = {name: int(value) for name, value in engine.caching._asdict().items()}
        self._settings["host_budget"] = residency.capacity["host"]
        self._settings["device_budget"] = residency.capacity["device"]
        self._settings["cache_bytes"] = engine.cache_bytes
        self._settings["has_other_connector"] = int(engine.has_other_connector)
        reason = why_no_device_tier(workers)
        self._no_device_tier = {reason.value: 1} if reason else {}
        self._keeper_heard_at: float | None = None

    @property
    def cannot_learn(self) -> bool:
        return self._residency.capacity["learned"] > 0 and self._learner is None

    def hear_keeper(self) -> None:
        self._keeper_heard_at = self._clock()

    def version(self) -> Hashable:
        """Changes whenever a state comes or goes. It is cheap enough for every step."""
        return self._catalog.version, self._residency.version

    def read(self) -> Amounts:
        residency, census = self._residency, self._catalog.census
        settings = self._settings.copy()
        sizes: dict[str, int] = {tier: residency.slabs[tier].used for tier in TIERS}
        sizes["disk"] = census.bytes
        prompts = {"ready": census.ready, "stale": census.stale}
        if (heard_at := self._keeper_heard_at) is not None:
            settings["has_keeper"] = 1
            settings["keeper_is_silent"] = int(self._clock() > heard_at + _KEEPER_SECONDS)
        if (learner := self._learner) is not None:
            settings["learn_budget"] = residency.capacity["learned"]
            settings["larger_learn_budget"] = learner.states.larger_budget
            sizes["learned"] = residency.slabs["learned"].used
            prompts["learned"] = len(learner.states.by_id)
        return {
            "setting": settings,
            "no_device_tier": self._no_device_tier,
            "bytes": sizes,
            "prompts": prompts,
        }
