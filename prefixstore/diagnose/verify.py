"""`verify`, as the command and the admin route both run it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from prefixstore.diagnose.verify_requests import Changes, check_requests
from prefixstore.diagnose.verify_states import Agreement, check_states
from prefixstore.frontends.client import Client
from prefixstore.frontends.live_engine import LiveEngine
from prefixstore.progress import Progress
from prefixstore.prompts.routes import Body
from prefixstore.store.store import Store


@dataclass(frozen=True)
class Verified:
    prompts: int
    states: int
    problems: list[str]
    """The damage that was found in the store."""
    answers: Sequence[Agreement] = ()
    requests: Changes | None = None

    @property
    def answers_agree(self) -> bool:
        """Not if nothing was compared."""
        if self.requests is not None:
            return self.requests.ok
        return bool(self.answers) and all(each.ok for each in self.answers)

    def with_answers(
        self,
        store: Store,
        engines: Sequence[LiveEngine[Client]],
        inputs: Sequence[Body],
        tolerance: float,
        progress: Progress,
    ) -> "Verified":
        """Those to the `inputs`, or with none, to a question for each state."""
        if inputs:
            return replace(self, requests=check_requests(engines[0], inputs, progress))
        return replace(self, answers=check_states(store, engines, tolerance, progress))
