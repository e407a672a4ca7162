"""How the user's vLLM caches prompts, which is mainly its block size, and how we know."""

import json
import math
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from prefixstore.common import arguments
from prefixstore.engine.series import PREFIX
from prefixstore.protocol.caching import Caching

_RULE_SECONDS = 300


class Blocks(NamedTuple):
    size: int
    source: Literal["given", "server", "vllm", "config"]
    is_caching_on: bool = True
    unit: int = 0
    withheld: int = 0
    """Both as in `Caching`."""
    device: str = ""
    """The kind that vLLM's rule was run for."""

    @property
    def is_estimate(self) -> bool:
        return self.source in ("vllm", "config")

    @property
    def caching(self) -> Caching:
        return Caching(self.size, self.unit, self.withheld) if self.is_caching_on else Caching()


def from_arguments(size: int, source: Literal["given", "config"], words: Sequence[str]) -> Blocks:
    """A size that no vLLM told us, with what its arguments say of the rest."""
    unit = arguments.value(words, "--prefix-match-unit") or ""
    is_on = "--no-enable-prefix-caching" not in arguments.flags(words)
    return Blocks(size, source, is_on, int(unit) if unit.isdecimal() else 0)


def from_metrics(page: str) -> Blocks | None:
    """None if the page does not tell, as that of a server with no engine."""
    config: dict[str, str] = {}
    ours: dict[str, int] = {}
    wanted = ("vllm:cache_config_info{", PREFIX + "setting{")
    lines = "\n".join(line for line in page.splitlines() if line.startswith(wanted))
    with suppress(ValueError, KeyError):
        for family in text_string_to_metric_families(lines):
            for sample in family.samples:
                if sample.name.startswith(PREFIX):
                    ours[sample.labels["name"]] = int(sample.value)
                else:
                    config = sample.labels
        if ours.get("block"):
            return Blocks(ours["block"], "server", True, ours["unit"], ours["withheld"])
        numbers = {name: int(value) for name, value in config.items() if value.isdecimal()}
        size, is_on = numbers["block_size"], config["enable_prefix_caching"] == "True"
        if is_on:  # with caching off, a recurrent state's block is the whole context
            size = math.lcm(size, numbers.get("mamba_block_size", 1))
        return Blocks(size, "server", is_on, numbers.get("prefix_match_unit", 0))
    return None


def from_vllms_rule(serve_words: Sequence[str]) -> Blocks | None:
    """None if the installed vLLM cannot set the model up here, as a CUDA build with no GPU."""
    line = [sys.executable, "-P", "-m", "prefixstore.compat.block_rule", *serve_words]
    try:
        done = subprocess.run(
            line, stdin=subprocess.DEVNULL, capture_output=True, timeout=_RULE_SECONDS
        )
    except subprocess.TimeoutExpired:
        return None
    # vLLM logs to the same stream.
    answers = [each for each in done.stdout.splitlines() if each.startswith(b'{"size"')]
    return Blocks(source="vllm", **json.loads(answers[-1])) if answers else None
