"""Whether the model's weights are still those that the states were made with."""

from prefixstore.common.log import log
from prefixstore.engine.eligibility import ADVICE, Miss


class WeightChecks:
    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self.have_changed = False
        self._is_check_due = False
        self._answers_awaited = 0

    @property
    def are_in_doubt(self) -> bool:
        return self._is_check_due or self._answers_awaited > 0

    def doubt(self) -> None:
        self._is_check_due = True

    def take_check(self) -> bool:
        """Whether this step is to have the workers look."""
        is_due, self._is_check_due = self._is_check_due, False
        self._answers_awaited += self._ranks * is_due
        return is_due

    def note_answers(self, number: int) -> None:
        self._answers_awaited -= number

    def note_change(self) -> None:
        if not self.have_changed:
            log.warning("prefixstore: no more hits. %s", ADVICE[Miss.WEIGHTS_CHANGED])
        self.have_changed = True
