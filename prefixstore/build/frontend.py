"""What building needs from an engine, whether it is a server or an `LLM` object."""

from typing import Protocol

from prefixstore.prompts.prompt import Body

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


class Frontend(Protocol):
    def render(self, body: Body) -> list[int]:
        """The tokens that the engine would receive for this chat or completion request."""

    def decode(self, tokens: list[int]) -> str: ...

    def prefill(self, tokens: list[int], salt: str, adapter: str) -> None:
        """Run exactly these tokens through the model, with this `cache_salt`."""

    def adapters(self) -> list[str]:
        """The names of the LoRA adapters on offer."""
