"""Setting a server's last minutes beside the time before, to show when its saving has fallen."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from prefixstore.client.diagnose.savings import Period, Savings, Trend, savings
from prefixstore.engine.series import Amounts

_WINDOWS = (1, 2, 5, 10, 20, 60)
_USUAL_MINUTES = 10
# Fewer say too little of a period.
_LEAST_REQUESTS = 20
# The share that is computed has risen if it is so many times what it was, and so much above it.
_RISE_FACTOR, _RISE_POINTS = 1.5, 0.1


def status(amounts_in: Callable[[int], Sequence[Amounts]], minutes: int = 0) -> Savings:
    """`amounts_in` gives each engine's amounts in the last minutes, or with 0 since it began."""
    asked_for = [minutes] if minutes else _WINDOWS
    windows = {each: savings(amounts_in(each)) for each in asked_for}
    whole = savings(amounts_in(0))
    trends = [trend for each in windows if (trend := _trend(each, windows[each], whole))]
    if minutes:
        return replace(windows[minutes], trend=next(iter(trends), None))
    # A prompt that has been mended is not to be named, nor a new fault lost among old hits.
    latest = next((each for each in windows.values() if _is_busy(each)), whole)
    return replace(whole, left_early=latest.left_early, trend=_most_telling(trends))


def _is_busy(window: Savings) -> bool:
    """Whether even a prompt with a small share of the traffic would show in it."""
    return bool(window.left_early) or window.requests >= 10 * _LEAST_REQUESTS


def _trend(minutes: int, window: Savings, whole: Savings) -> Trend | None:
    if min(window.requests, whole.requests - window.requests) < _LEAST_REQUESTS:
        return None
    recent, always = (
        Period(each.prompt_tokens, each.computed - each.built) for each in (window, whole)
    )
    before = Period(always.prompt_tokens - recent.prompt_tokens, always.computed - recent.computed)
    usual = before.computed_share
    has_risen = recent.computed_share > max(_RISE_FACTOR * usual, usual + _RISE_POINTS)
    return Trend(minutes, recent, before, has_risen)


def _most_telling(trends: Sequence[Trend]) -> Trend | None:
    """If the share is up now, the window that best fits the rise. Otherwise the usual one."""
    if trends and trends[0].has_risen:
        return max((each for each in trends if each.has_risen), key=_extra_tokens)
    level = (each for each in trends if not each.has_risen)
    return min(level, key=lambda each: abs(each.minutes - _USUAL_MINUTES), default=None)


def _extra_tokens(trend: Trend) -> float:
    return trend.recent.computed - trend.before.computed_share * trend.recent.prompt_tokens
