"""What running engines save, and what to change. All of it comes from their metrics."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from prefixstore.client.diagnose.better_flags import Advice, better_flags
from prefixstore.client.diagnose.figures import Figures
from prefixstore.common.display import count
from prefixstore.engine.chunking import CANNOT_PAUSE
from prefixstore.engine.eligibility import UNMATCHED, Miss, remedy
from prefixstore.engine.metrics.log_advice import LEAST_LEFT_EARLY
from prefixstore.engine.optional import PARTS
from prefixstore.engine.series import Amounts
from prefixstore.engine.trust import REASONS
from prefixstore.protocol.device_tier import EXPLANATIONS, NoDeviceTier

# Copies from the host are a problem if they take as long as this share of the tokens computed, and
# as long as this many.
_LEAST_COPY_SHARE, _LEAST_COPY_TOKENS = 0.1, 2000
# Learning is said to have stalled only after this many tokens that it might have saved.
_LEAST_STALLED = 2000
# A reason for misses is shown if it has this share of the requests.
_LEAST_MISS_SHARE = 0.02
# Requests are said to leave a prompt early if this share of those that were meant for it do.
_LEAST_LEFT_EARLY_SHARE = 0.2


@dataclass(frozen=True)
class Missed:
    reason: str
    requests: int
    remedy: str


@dataclass(frozen=True)
class LeftEarly:
    prompt: str
    requests: int


@dataclass(frozen=True)
class Period:
    requests: int
    costly_requests: int
    """Those that computed over a quarter of their prompt."""
    prompt_tokens: int
    computed: int

    @property
    def computed_share(self) -> float:
        return self.computed / self.prompt_tokens


@dataclass(frozen=True)
class Trend:
    minutes: int
    recent: Period
    """Those last minutes."""
    before: Period
    """From the server's start until then."""
    has_risen: bool
    """Whether the share that is computed is well above what it was."""


@dataclass(frozen=True)
class Savings:
    engines: int
    requests: int
    hits: int
    prompt_tokens: int
    saved_by_vllm: int
    saved_by_prefixstore: int
    """Less `built`."""
    computed: int
    """With `built`."""
    built: int
    """Tokens of our own requests, other than checks."""
    avoidable: int | None
    advice: Sequence[Advice]
    disabled: Sequence[str]
    """As the metric of that name has them."""
    misses: Sequence[Missed]
    """The main reasons, the commonest first."""
    problems: Sequence[str]
    """What is off, has stalled, or slows the hits."""
    device_tier_bytes: int
    """For each worker. Of several engines, the least."""
    no_device_tier: str | None
    """Why that is 0, if it is."""
    vllm_hits: int
    """Requests that needed no state of ours, as vLLM's own cache had their start."""
    left_early: Sequence[LeftEarly]
    """The registered prompts that many requests leave early, and so compute."""
    trend: Trend | None = None


def savings(engines: Sequence[Amounts]) -> Savings:
    figures = [Figures(each) for each in engines]

    def total(name: str, label: str | None = None) -> int:
        return sum(each.of(name, label) for each in figures)

    learns = total("setting", "learn_budget") > 0
    built = total("own_tokens") - total("check_tokens")
    requests = sum(each.requests for each in figures)
    misses = Counter({reason: total("misses", reason) for reason in Miss})
    # Two requests must have a start before it is learned, so their misses are no concern.
    misses[Miss.NO_MATCH] -= 2 * total("learn_builds", "built")
    has_prompts = total("prompts", "ready") + total("prompts", "stale") > 0
    reasons = (EXPLANATIONS[each] for each in NoDeviceTier if total("no_device_tier", each))
    return Savings(
        engines=len(engines),
        requests=requests,
        hits=total("hits"),
        prompt_tokens=total("prompt_tokens"),
        saved_by_vllm=total("prompt_tokens", "vllm"),
        saved_by_prefixstore=total("prompt_tokens", "prefixstore") - built,
        computed=total("prompt_tokens", "computed") + built,
        built=built,
        avoidable=total("avoidable_tokens", "any") if learns else None,
        advice=better_flags(figures),
        disabled=[each for each in (*REASONS, *PARTS, "scheduler") if total("disabled", each)],
        misses=[
            Missed(reason.value, total("misses", reason), remedy(reason, learns, has_prompts))
            for reason, number in misses.most_common()
            if number > 0 and number >= _LEAST_MISS_SHARE * requests
        ],
        problems=list(dict.fromkeys(problem for each in figures for problem in _problems(each))),
        device_tier_bytes=min((each.of("setting", "device_budget") for each in figures), default=0),
        no_device_tier=next(reasons, None),
        vllm_hits=total("vllm_hits"),
        left_early=prompts_left_early([figures]),
    )


def prompts_left_early(windows: Sequence[Sequence[Figures]]) -> list[LeftEarly]:
    """Each prompt is judged by the first window that has enough of its requests to tell."""
    verdicts: dict[str, int] = {}
    for engines in windows:
        left, hits = Counter[str](), Counter[str]()
        for figures in engines:
            left.update(figures.by_label("left_early"))
            hits.update(figures.by_label("hits"))
        for prompt in left.keys() | hits.keys():
            needed = max(LEAST_LEFT_EARLY, _LEAST_LEFT_EARLY_SHARE * (left[prompt] + hits[prompt]))
            if left[prompt] >= needed:
                verdicts.setdefault(prompt, left[prompt])
            elif hits[prompt] >= LEAST_LEFT_EARLY / _LEAST_LEFT_EARLY_SHARE:
                verdicts.setdefault(prompt, 0)
    return [LeftEarly(*each) for each in (+Counter(verdicts)).most_common()]


def _problems(figures: Figures) -> Iterator[str]:
    if off := [each for each in (*REASONS, *PARTS) if figures.of("disabled", each)]:
        yield f"Part of prefixstore is off ({', '.join(off)}). The server's log says why."
    yield from _about_learning(figures)
    yield from _about_building(figures)
    yield from _about_host_copies(figures)


def _about_host_copies(figures: Figures) -> Iterator[str]:
    copying, computed = figures.of("crossing_tokens"), figures.of("prompt_tokens", "computed")
    if copying >= max(_LEAST_COPY_TOKENS, _LEAST_COPY_SHARE * computed):
        yield (
            "Hits spend much of their time copying states from host memory, which can cost "
            "more than a short prefix saves. Give the states a device tier, or a larger one "
            "with --device-budget."
        )


def _about_learning(figures: Figures) -> Iterator[str]:
    unmatched = sum(figures.of("misses", each) for each in UNMATCHED)
    repeated, computed = (
        figures.of("avoidable_tokens", "any"),
        figures.of("prompt_tokens", "computed"),
    )
    if figures.of("disabled", "scheduler"):
        yield CANNOT_PAUSE
    elif not figures.of("setting", "learn_budget"):
        if unmatched > figures.requests / 2:
            yield "Learning is off, so only registered prompts can hit. --learn turns it on."
    elif not figures.of("prompts", "learned") and repeated >= max(_LEAST_STALLED, computed / 2):
        yield (
            "Learning has stalled: most tokens were sent before, and yet it holds no prefix. "
            "Either none fits in --learn-budget, none is long enough to repay a copy from "
            "host memory (set --device-budget), or vLLM cannot split these requests' prefills. "
            "Registering the prompt works in each case."
        )


def _about_building(figures: Figures) -> Iterator[str]:
    stale = figures.of("prompts", "stale")
    lacking = f"{count(stale, 'registered prompt')} cannot hit, for lack of a current state."
    if figures.of("setting", "keeper_is_silent"):
        yield (
            "Building has stalled: nothing has looked for new prompts in two minutes. See the "
            "server's log, and that any `prefixstore attach` is running."
        )
    if stale and figures.of("setting", "has_keeper"):
        yield f"{lacking} The log says whether its build is under way, or why it failed."
    elif stale:
        yield f"{lacking} Building is off: run `prefixstore attach` beside the server."
