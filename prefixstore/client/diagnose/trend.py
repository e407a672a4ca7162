"""Setting a server's last minutes beside the time before, to show when its saving has fallen."""

import math
from collections.abc import Callable, Sequence
from dataclasses import astuple, replace

from prefixstore.client.diagnose.figures import Figures
from prefixstore.client.diagnose.savings import Period, Savings, Trend, prompts_left_early, savings
from prefixstore.engine.series import Amounts

_WINDOWS = (1, 2, 5, 10, 20, 60)
_USUAL_MINUTES = 10
# Fewer say too little of a period.
_LEAST_REQUESTS = 20
# A rise needs this many more costly requests than usual, and so many standard deviations.
_LEAST_MORE_COSTLY, _LEAST_DEVIATIONS = 10, 4


def status(amounts_in: Callable[[int], Sequence[Amounts]], minutes: int = 0) -> Savings:
    """`amounts_in` gives each engine's amounts in the last minutes, or with 0 since it began."""
    if minutes:
        recent, since_start = amounts_in(minutes), amounts_in(0)
        trend = _trend(minutes, _period(_figures(recent)), _period(_figures(since_start)))
        return replace(savings(recent), trend=trend)

    windows = {each: _figures(amounts_in(each)) for each in _WINDOWS}
    since_start = amounts_in(0)  # asked for last, so that it holds all of each window
    always = _period(_figures(since_start))
    trends = [trend for each in windows if (trend := _trend(each, _period(windows[each]), always))]
    # By recent requests, so that a mended prompt is not named, nor a new fault lost among old hits.
    left_early = prompts_left_early([*windows.values()])
    return replace(savings(since_start), left_early=left_early, trend=_most_telling(trends))


def _figures(engines: Sequence[Amounts]) -> list[Figures]:
    return [Figures(each) for each in engines]


def _period(engines: Sequence[Figures]) -> Period:
    return Period(
        sum(each.requests for each in engines),
        sum(each.of("costly_requests") for each in engines),
        sum(each.of("prompt_tokens") for each in engines),
        sum(each.of("prompt_tokens", "computed") for each in engines),
    )


def _trend(minutes: int, recent: Period, always: Period) -> Trend | None:
    before = Period(*(a - b for a, b in zip(astuple(always), astuple(recent), strict=True)))
    if min(recent.requests, before.requests) < _LEAST_REQUESTS:
        return None
    has_risen = _is_well_above(recent, before) and _is_beyond_chance(recent, before)
    return Trend(minutes, recent, before, has_risen)


def _is_well_above(recent: Period, before: Period) -> bool:
    """As the alert in examples/alerts.yaml has it."""
    now, usual = recent.computed_share, before.computed_share
    saving_has_halved = 1 - now < (1 - usual) / 2
    return now > usual + 0.1 and (now > 1.5 * usual or saving_has_halved)


def _is_beyond_chance(recent: Period, before: Period) -> bool:
    """A few long requests can lift the share of tokens, but not that of costly requests."""
    usual = before.costly_requests / before.requests
    if usual > 0.9:  # then there is hardly room for more, and no request stands out
        return True
    rise = recent.costly_requests / recent.requests - usual
    overall = (recent.costly_requests + before.costly_requests) / (
        recent.requests + before.requests
    )
    deviation = math.sqrt(overall * (1 - overall) * (1 / recent.requests + 1 / before.requests))
    return rise > _LEAST_DEVIATIONS * deviation and rise * recent.requests >= _LEAST_MORE_COSTLY


def _most_telling(trends: Sequence[Trend]) -> Trend | None:
    """The window that best fits a rise, unless that is over. Otherwise the usual one."""
    risen = [each for each in trends if each.has_risen]
    if risen and _is_well_above(trends[0].recent, risen[0].before):
        return max(risen, key=_extra_tokens)
    level = (each for each in trends if not each.has_risen)
    return min(level, key=lambda each: abs(each.minutes - _USUAL_MINUTES), default=None)


def _extra_tokens(trend: Trend) -> float:
    return trend.recent.computed - trend.before.computed_share * trend.recent.prompt_tokens
