"""What a user registered, independent of any model."""

import json
import unicodedata
from typing import Any

import msgspec
from blake3 import blake3

from prefixstore.errors import PrefixStoreError
from prefixstore.prompts.text import parse_json

MARKER = "{{input}}"
MAX_NAME_BYTES = 255
MAX_TOKEN_ID = 2**31 - 1

# The fields of a chat request that can change its tokens.
CHAT_FIELDS = (
    "messages",
    "tools",
    "tool_choice",
    "documents",
    "chat_template_kwargs",
    "reasoning_effort",
    "response_format",
    "add_special_tokens",
)
_TEXT_PARTS = ("text", "input_text", "output_text")

Body = dict[str, Any]


class Prompt(msgspec.Struct, frozen=True):
    name: str
    body: str
    pin: bool = False
    common: bool = False
    adapter: str = ""

    @property
    def source(self) -> str:
        """A digest of everything in the prompt that decides its states."""
        return blake3(f"{self.adapter}\0{self.body}".encode()).hexdigest()

    @property
    def is_token_ids(self) -> bool:
        """If so, no tokenizer or chat template has a say in its prefix."""
        return self.body.startswith('{"prompt_token_ids"')

    def request(self) -> Body:
        body: Body = json.loads(self.body)
        return body

    def check(self) -> None:
        """Refuse what could not have come from a prompt file. For prompts from bundles."""
        check_name(self.name)
        where = f"The prompt {self.name!r}"
        body = parse_json(self.body, where)
        if fixed_fields(body, where) != body:
            raise PrefixStoreError(f"{where} has fields that a prompt may not have.")


def make_prompt(name: str, body: Any, where: str, **flags: Any) -> Prompt:
    text = json.dumps(fixed_fields(body, where), ensure_ascii=False)
    try:
        text.encode()
    except UnicodeError:
        raise PrefixStoreError(f"{where} holds half of a surrogate pair. Remove it.") from None
    return Prompt(check_name(normal_name(name)), text, **flags)


def normal_name(name: str) -> str:
    """macOS and Linux spell accented file names differently; both get one name."""
    return unicodedata.normalize("NFC", name)


def check_name(name: str) -> str:
    control = any(unicodedata.category(c) in ("Cc", "Cs", "Zl", "Zp") for c in name)
    if control or not name.strip() or len(name.encode()) > MAX_NAME_BYTES:
        raise PrefixStoreError(
            f"{name[:80]!r} cannot be a prompt's name. Choose one of 1 to {MAX_NAME_BYTES} bytes "
            "with no control characters."
        )
    return name


def is_token_list(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and all(type(token) is int and 0 <= token <= MAX_TOKEN_ID for token in value)
    )


def is_text_part(part: Any) -> bool:
    return (
        isinstance(part, dict)
        and part.get("type") in _TEXT_PARTS
        and isinstance(part.get("text"), str)
        and part.keys() <= {"type", "text", "cache_control"}
    )


def fixed_fields(body: Any, where: str) -> Body:
    """The checked part of a request body that decides its leading tokens."""
    if isinstance(body, list) and body and isinstance(body[0], dict):
        body = {"messages": body}
    if not isinstance(body, dict) or not body.keys() & {"messages", "prompt", "prompt_token_ids"}:
        raise PrefixStoreError(
            f'{where} is not a request. Give a JSON object with "messages", "prompt" or '
            '"prompt_token_ids".'
        )
    if "messages" in body:
        return _chat_fields(body, where)
    prompt = body.get("prompt_token_ids", body.get("prompt"))
    if is_token_list(prompt):
        return {"prompt_token_ids": prompt}
    if "prompt_token_ids" in body or not isinstance(prompt, str) or not prompt:
        raise PrefixStoreError(
            f'{where} needs text in "prompt", or a list of whole numbers from 0 to '
            f'{MAX_TOKEN_ID} in "prompt_token_ids".'
        )
    return {key: body[key] for key in ("prompt", "add_special_tokens") if key in body}


def _is_word(value: Any) -> bool:
    return isinstance(value, str) and bool(value)


def _chat_fields(body: Body, where: str) -> Body:
    messages = body["messages"]
    if not isinstance(messages, list) or not (messages or body.get("tools")):
        raise PrefixStoreError(f'{where} needs a list of messages in "messages".')
    for number, message in enumerate(messages, 1):
        if not isinstance(message, dict) or not _is_word(message.get("role")):
            raise PrefixStoreError(f'Message {number} of {where} needs a "role".')
        content = message.get("content")
        parts = isinstance(content, list) and all(map(is_text_part, content))
        if not (parts or isinstance(content, str | None)):
            raise PrefixStoreError(
                f"Message {number} of {where} is not plain text. Keep only the text that comes "
                f"before any image, audio or video, and end it with {MARKER}."
            )
    options = body.get("chat_template_kwargs") or {}
    if not isinstance(options, dict):
        raise PrefixStoreError(f'"chat_template_kwargs" in {where} must be a JSON object.')
    if body.get("chat_template") or "chat_template" in options:
        raise PrefixStoreError(
            f"{where} carries its own chat template. Pass the template to vLLM with "
            "--chat-template instead."
        )
    return {key: body[key] for key in CHAT_FIELDS if body.get(key) is not None}
