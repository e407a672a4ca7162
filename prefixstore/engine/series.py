"""The engine's metrics: their names, labels and meanings."""

from typing import NamedTuple

from prefixstore.engine.eligibility import Miss
from prefixstore.protocol.orders import TIERS

PREFIX = "vllm:prefixstore_"
# Prompts beyond this many share one label, so that a large store cannot swamp Prometheus.
MAX_PROMPT_LABELS = 100
OTHER_PROMPTS = "(other)"
REMEDIES = ("any", "unit", "learn", "learn_budget", "host_budget", "offloading")

Amounts = dict[str, dict[str, int]]
"""For each counter and gauge, an amount for each label."""


class Series(NamedTuple):
    label: str
    """Empty if the series has one amount for each engine."""
    help: str

    def labels(self, text: str) -> list[str]:
        """`text` is the label's name, or one of its values."""
        return [text] if self.label else []


COUNTERS = {
    "hits": Series("prompt", "Requests that started with a usable stored prefix."),
    "tokens_saved": Series(
        "prompt", "Prompt tokens supplied by the store, beyond vLLM's own cache."
    ),
    "prompt_tokens": Series("source", "Clients' prompt tokens, by what supplied them."),
    "costly_requests": Series("", "Requests that computed over a quarter of their prompt."),
    "own_tokens": Series("", "Prompt tokens that our own requests computed, such as builds."),
    "check_tokens": Series(
        "", "Those of our own tokens that only checked the engine or its answers."
    ),
    "avoidable_tokens": Series(
        "remedy", "Prompt tokens that were computed, and that this remedy would have saved."
    ),
    "salted_tokens": Series("prompt", "Prompt tokens that --common would have saved."),
    "vllm_only_tokens": Series("", "Prompt tokens that vLLM saved outside the prefixes that hit."),
    "crossing_tokens": Series(
        "", "Tokens that would take as long as hits' copies from host to device, by arithmetic."
    ),
    "vllm_hits": Series("", "Requests that needed no state, as vLLM's own cache had their start."),
    "misses": Series("reason", "The other requests that used no stored state."),
    "left_early": Series(
        "prompt", "Requests that computed much of a registered prompt, as they leave it early."
    ),
    "evictions": Series("tier", "States dropped from a tier to make room."),
    "split_hits": Series(
        "prompt", "Hits whose new tokens cross a block's end, and so take two passes."
    ),
    "learn_builds": Series("outcome", "Attempts to learn a prefix."),
    "learn_build_tokens": Series("tier", "Clients' tokens that led to learned states."),
}
GAUGES = {
    "disabled": Series("reason", "1 while hits, or an optional part, are off for this reason."),
    "setting": Series("name", "What the advice of `prefixstore status` needs to know."),
    "no_device_tier": Series("reason", "1 if the engine has no device tier, for this reason."),
    "bytes": Series("tier", "Bytes of this engine's states in a tier, on each worker."),
    "prompts": Series(
        "status", "Registered prompts with (ready) and without (stale) a state, and learned ones."
    ),
}
HISTOGRAMS = {
    "load_seconds": "Time for a worker to read and verify one state from disk.",
    "inject_seconds": "Host time to run one step's copies. On CUDA, the time to launch them.",
}
BUCKETS = [digit * 10.0**power for power in range(-5, 1) for digit in (1, 3)]
SERIES = COUNTERS | GAUGES
# A counter starts at zero, so that rate() sees its first increase.
ZEROS: Amounts = {
    "prompt_tokens": {"vllm": 0, "prefixstore": 0, "computed": 0},
    "own_tokens": {"": 0},
    "check_tokens": {"": 0},
    "vllm_only_tokens": {"": 0},
    "crossing_tokens": {"": 0},
    "vllm_hits": {"": 0},
    "costly_requests": {"": 0},
    "avoidable_tokens": dict.fromkeys(REMEDIES, 0),
    "misses": {reason.value: 0 for reason in Miss},
    "evictions": dict.fromkeys((*TIERS, "learned"), 0),
    "learn_builds": {"built": 0, "failed": 0},
    "learn_build_tokens": {"learned": 0},
}
