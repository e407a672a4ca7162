"""`verify`, as the command and the admin route both run it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from prefixstore.client.diagnose.verify_requests import Changes, check_requests
from prefixstore.client.diagnose.verify_states import Agreement, check_states
from prefixstore.client.frontends.client import Client
from prefixstore.client.frontends.live_engine import LiveEngine
from prefixstore.common.progress import Progress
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
        verdicts = [each.ok for each in self.answers if each.checked]
        if self.requests is not None:
            verdicts.append(self.requests.ok)
        return bool(verdicts) and all(verdicts)

    @property
    def compared_nothing(self) -> bool:
        return not any(each.checked for each in self.answers) and self.requests is None

    def with_answers(
        self,
        store: Store,
        engines: Sequence[LiveEngine[Client]],
        inputs: Sequence[Body],
        tolerance: float,
        progress: Progress,
    ) -> "Verified":
        """Every state is asked about, since few of the `inputs` may hit a wrong one."""
        answers = check_states(store, engines, tolerance, progress)
        requests = check_requests(engines[0], inputs, progress) if inputs else None
        return replace(self, answers=answers, requests=requests)
