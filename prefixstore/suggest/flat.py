"""A request as one string, such that requests with a common prefix start alike, and back."""

import json

from prefixstore.prompts.prompt import MARKER, Body, fixed_fields
from prefixstore.prompts.requests import text_before_media

# A flat request is its options as JSON, then for each message: TURN, its fields but the content
# as JSON, CONTENT, its text. A completion prompt is one message with no fields.
TURN, CONTENT = "\0", "\1"
_STOPS = (TURN, CONTENT, MARKER)
# Logs add ids and times to messages, which no template sees.
_RENDERED_FIELDS = ("role", "name", "tool_calls", "tool_call_id", "reasoning", "reasoning_content")
MAX_CHARACTERS = 400_000


def flatten(body: Body, where: str) -> str:
    text_only, _ = text_before_media(body, "")
    options = fixed_fields(text_only, where)
    if "prompt_token_ids" in options:
        messages = [{"content": "".join(f"{token}\n" for token in options["prompt_token_ids"])}]
        options = {"prompt_token_ids": True}
    else:
        messages = options.pop("messages", None) or [{"content": options.pop("prompt", "")}]
    pieces = [json.dumps(options)]
    for message in messages:
        content = message.get("content") or ""
        if not isinstance(content, str):
            content = "\n".join(part["text"] for part in content)
        fields = {key: message[key] for key in _RENDERED_FIELDS if message.get(key)}
        end = min((content.index(stop) for stop in _STOPS if stop in content), default=None)
        pieces += (TURN, json.dumps(fields), CONTENT, content[:end])
        if end is not None:
            break
    # Half a surrogate pair can be neither tokenized nor saved.
    return "".join(pieces)[:MAX_CHARACTERS].encode(errors="replace").decode()


def settle(flat: str) -> str:
    """Cut a shared start back to where a person would say that the fixed text ends."""
    head, turn, last = flat.rpartition(TURN)
    fields, opened, text = last.partition(CONTENT)
    if not turn:
        return ""
    if not opened:
        return head + TURN
    end = max(text.rfind("\n") + 1, text.rfind(": ") + 1)
    if len(text) - end > 200:
        end = text.rfind(" ") if " " in text[-200:] else len(text)
    if not end and json.loads(fields).get("role") == "user":
        return head + TURN
    return head + TURN + fields + CONTENT + text[:end]


def unflatten(flat: str) -> Body:
    """The prompt for a settled start, which ends in TURN if its last message is whole."""
    options, *turns = flat.removesuffix(TURN).split(TURN)
    body: Body = json.loads(options)
    messages = [json.loads(f) | {"content": t} for f, _, t in (u.partition(CONTENT) for u in turns)]
    if "prompt_token_ids" in body:
        return {"prompt_token_ids": [int(t) for m in messages for t in m["content"].split()]}
    if messages and "role" not in messages[0]:
        return {"prompt": messages[0]["content"]} | body
    if not flat.endswith(TURN):
        messages[-1]["content"] += MARKER
    return {"messages": messages} | body
