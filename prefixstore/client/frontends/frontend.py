"""What building needs from an engine, whether it is a server or an `LLM` object."""

import json
import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol, Self

from prefixstore.common.errors import RefusedError
from prefixstore.prompts.routes import Body
from prefixstore.store.records import digest

# Fixed requests whose tokens show whether the tokenizer or chat template has changed.
_TEXT = " Canary: café, 中文, 12345, “quotes”\r\n\ttabs  and ends. \n"
_TOOL = {"name": "look_up", "description": "Look up.", "parameters": {"type": "object"}}
CANARIES: tuple[Body, ...] = (
    {"prompt": _TEXT},
    {"messages": [{"role": role, "content": _TEXT} for role in ("system", "user")]},
    {"messages": [{"role": role, "content": _TEXT} for role in ("user", "assistant", "user")]},
    {
        "messages": [{"role": "user", "content": _TEXT}],
        "tools": [{"type": "function", "function": _TOOL}],
    },
)


Scores = dict[str, float]
"""The likeliest next tokens' log-probabilities, or a pooled output."""
TOP_TOKENS = 5


def pooled_scores(values: Sequence[float]) -> Scores:
    """Logits as they are, and an embedding's components scaled to about 1."""
    scale = max(1, math.hypot(*values) / math.sqrt(len(values))) if len(values) > 1 else 1
    return {str(number): value / scale for number, value in enumerate(values)}


class Prefill(NamedTuple):
    tokens: list[int]
    salt: str
    adapter: str


class Frontend(Protocol):
    @property
    def pools_every_token(self) -> bool:
        """False where it is not known."""

    @property
    def is_rust(self) -> bool:
        """vLLM's Rust front end has a template engine of its own."""

    def aimed_at(self, rank: int) -> Self:
        """The same, but with its requests sent to this data-parallel engine."""

    def render(self, body: Body) -> list[int]:
        """The tokens that the engine would receive for one input, of any route."""

    def decode(self, tokens: list[int]) -> str: ...

    def prefill(self, prefills: Sequence[Prefill]) -> None:
        """Run exactly these tokens through the model, all at once, each with its `cache_salt`."""

    def scores(self, prefills: Sequence[Prefill]) -> list[Scores]:
        """As `prefill`, and returns what the model makes of each."""

    def adapters(self) -> list[str]:
        """The names of the LoRA adapters on offer."""


def renderer_digest(frontend: Frontend) -> str:
    renders: list[list[int]] = []
    for body in CANARIES:
        try:
            renders.append(frontend.render(body))
        except RefusedError:  # a base model has no chat template
            renders.append([])
    # Two template engines that agree on these few requests may still differ on others.
    return digest(json.dumps(renders).encode() + (b"rust" if frontend.is_rust else b""))
