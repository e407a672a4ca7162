"""Work that an engine can do without. An error in it switches that part off, and nothing else."""

import functools
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

from prefixstore.common.log import log, to_report

PARTS = ("learning", "advice", "metrics", "headroom")


class OptionalPart:
    """Mark each method that the engine calls with `@optional`."""

    part: str
    """One of `PARTS`."""
    is_off = False

    def switch_off(self, error: Exception) -> None:
        self.is_off = True
        log.error(
            "prefixstore: %s is off until the server restarts, after an internal error. Requests "
            "are served as before. %s",
            self.part,
            to_report(error),
        )


Part = TypeVar("Part", bound=OptionalPart)
P = ParamSpec("P")
T = TypeVar("T")


def optional(method: Callable[Concatenate[Part, P], T]) -> Callable[Concatenate[Part, P], T | None]:
    """The method returns None if it raises, and from then on."""

    @functools.wraps(method)
    def guarded(self: Part, /, *args: P.args, **kwargs: P.kwargs) -> T | None:
        if self.is_off:
            return None
        try:
            return method(self, *args, **kwargs)
        except Exception as error:
            self.switch_off(error)
            return None

    return guarded
