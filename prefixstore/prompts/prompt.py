"""What a user registered, independent of any model."""

import json
import unicodedata
from typing import Any

import msgspec
from blake3 import blake3

from prefixstore.common.errors import PrefixStoreError
from prefixstore.prompts.equivalents import ORIGINAL, fixed_part
from prefixstore.prompts.passages import first_media, passages, replaced, up_to
from prefixstore.prompts.placeholders import is_name_in_braces, is_placeholder
from prefixstore.prompts.requests import checked_request, each_input, read_request, token_ids
from prefixstore.prompts.routes import (
    LEADING_FIELDS,
    Body,
    Route,
    is_plain_option,
    other_fields,
    route_of,
)
from prefixstore.prompts.starts import shared_start
from prefixstore.prompts.text import parse_json

MARKER = "{{input}}"
MAX_NAME_BYTES = 255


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
        """Refuse what could not have come from a prompt file."""
        check_name(self.name)
        where = f"The prompt {self.name!r}"
        body = parse_json(self.body, where)
        is_plain = isinstance(body, dict) and ORIGINAL not in body
        if not is_plain or fixed_fields(checked_request(body, where), where) != body:
            raise PrefixStoreError(f"{where} has fields that a prompt may not have.")


def make_prompt(name: str, body: Any, where: str, **flags: Any) -> Prompt:
    fixed = _up_to_cache_mark(fixed_fields(read_request(body, where), where))
    text = json.dumps(_with_placeholders_as_input(fixed), ensure_ascii=False)
    try:
        (text + flags.get("adapter", "")).encode()
    except UnicodeError:
        raise PrefixStoreError(
            f"{where}, or its adapter's name, holds half of a surrogate pair. Remove it."
        ) from None
    prompt = Prompt(check_name(normal_name(name)), text, **flags)
    prompt.check()  # what a bundle would refuse must not get into a store
    return prompt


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


def require_text(body: Body, where: str) -> None:
    if first_media(body) or "prompt_embeds" in body:
        raise PrefixStoreError(
            f"{where} is not plain text. Keep only the text that comes before any image, audio or "
            f"video, and end it with {MARKER}."
        )


def fixed_fields(body: Body, where: str) -> Body:
    """The part of a request that decides its leading tokens. Of several inputs, what they share."""
    if ORIGINAL in body:
        body = read_request(fixed_part(body[ORIGINAL], MARKER), where)
    require_text(body, where)
    first, *others = inputs = each_input(body)
    if tokens := token_ids(first):
        tokens = shared_start([token_ids(each) or [] for each in inputs])
        if not tokens:
            raise PrefixStoreError(f"The inputs of {where} share no start. Register one at a time.")
        return {"prompt_token_ids": tokens}
    route = route_of(first)
    fixed = {name: first[name] for name in LEADING_FIELDS[route] if name in first}
    fixed.update(each for each in other_fields(first).items() if is_plain_option(*each))
    if route is Route.SCORE and MARKER not in str(fixed.get("documents")):
        fixed.pop("documents", None)
    for number, passage in enumerate(passages(fixed) if others else ()):
        texts = [p.text for each in inputs for p in passages(each)[number : number + 1]]
        if (shared := shared_start(texts)) != max(texts):
            return dict(replaced(fixed, passage.path, shared + MARKER))
    return fixed


def _with_placeholders_as_input(body: Body) -> Body:
    """Put the marker in place of a last user text that is only another library's placeholder.

    If the chat ends with a reply, do so to both texts, but only if each is a name in braces.
    Anything else may be a fixed example, so it stays as it is.
    """
    last = passages(body)[-2:]
    if [each.role for each in last] == ["user", "assistant"]:
        if all(is_name_in_braces(each.text) for each in last):
            for each in last:
                body = replaced(body, each.path, MARKER)
    elif last and last[-1].role == "user" and is_placeholder(last[-1].text):
        body = replaced(body, last[-1].path, MARKER)
    return body


def _up_to_cache_mark(body: Body) -> Body:
    """A client's last `cache_control` or `prompt_cache_breakpoint` ends the fixed text."""
    found = passages(body)
    for number, passage in reversed(list(enumerate(found))):
        if passage.cached and not any(MARKER in each.text for each in found[: number + 1]):
            goes_on = any(each.role == passage.role for each in found[number + 1 :][:1])
            ending = MARKER if goes_on or passage.role == "user" else ""
            body = up_to(replaced(body, passage.path, passage.text + ending), passage.path)
            return _without_question(body) if passage.role == "system" else body
    return body


def _without_question(body: Body) -> Body:
    """An agent may add system turns after its user's question, and mark the last of them.

    The question varies all the same, unless it has a mark of its own.
    """
    others = [each for each in passages(body) if each.role != "system"]
    if others and others[-1].role == "user" and not others[-1].cached:
        return dict(replaced(body, others[-1].path, MARKER))
    return body
