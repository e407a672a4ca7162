"""How long jobs tell their caller how far they are."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")


class Progress:
    """Shows nothing. The command line's subclass draws bars."""

    def note(self, message: str) -> None:
        """Something worth a line of its own."""

    def warn(self, message: str) -> None:
        """Something that went wrong, though the job goes on."""
        self.note(message)

    def update(self, stage: str, done: int, total: int) -> None:
        """`done` of a stage's `total` items are finished."""

    def over(self, stage: str, items: Sequence[T]) -> Iterator[T]:
        for done, item in enumerate(items):
            self.update(stage, done, len(items))
            yield item
        if items:
            self.update(stage, len(items), len(items))


SILENT = Progress()
