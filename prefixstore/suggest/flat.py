"""A request as one string, such that requests with a common prefix start alike, and back.

It is the options that the template writes first, as JSON, and then for each message: TURN, its
fields but the content as JSON, CONTENT, and its text, with PART between parts. Options that follow
the system text are a message with no role. A completion's prompt is a message with no fields.
"""

import json
import re
from collections.abc import Iterator

from prefixstore.prompts.passages import is_text_part, text_before_media
from prefixstore.prompts.prompt import MARKER
from prefixstore.prompts.requests import token_ids
from prefixstore.prompts.routes import LEADING_FIELDS, TEXT_FIELDS, Body, Route, route_of
from prefixstore.suggest.template import Place, Template

TURN, CONTENT, PART = "\0", "\1", "\2"
_STOPS = (TURN, CONTENT, PART, MARKER)
# Logs add ids and times to messages, which no template sees.
_RENDERED_FIELDS = ("role", "name", "tool_calls", "tool_call_id", "reasoning", "reasoning_content")
# vLLM strips this line, which differs in every request, from the start of a system text.
_BILLING = "x-anthropic-billing-header"
MAX_CHARACTERS = 400_000


def flatten(body: Body, adapter: str, template: Template) -> bytes:
    """`body` has one input."""
    body = text_before_media(body, "") or body
    route, (first, between) = route_of(body), _options(body, template)
    messages = list(_messages(body, route))
    # Without options, the three conversational routes give the same tokens for the same text.
    is_own = route in (Route.INPUT, Route.SCORE) or any(
        m.get("role") == "developer" for m in messages
    )
    if tokens := token_ids(body):
        first, messages = {"route": "tokens"}, [{"content": "".join(f"{t}\n" for t in tokens)}]
    elif route not in (Route.CHAT, Route.COMPLETION) and (first or is_own):
        first["route"] = route
    elif between and route is not Route.CHAT:
        between["route"] = route
    if between:
        has_system = bool(messages) and messages[0].get("role") in ("system", "developer")
        messages.insert(int(has_system), {"options": between})
    pieces = [json.dumps(first | ({"adapter": adapter} if adapter else {}))]
    for message in messages:
        fields = {key: message[key] for key in (*_RENDERED_FIELDS, "options") if message.get(key)}
        content = message.get("content") or ""
        pieces += (TURN, json.dumps(fields), CONTENT)
        for number, part in enumerate([content] if isinstance(content, str) else content):
            text = part if isinstance(part, str) else part["text"] if is_text_part(part) else TURN
            end = min((text.index(stop) for stop in _STOPS if stop in text), default=None)
            pieces += (PART if number else "", text[:end])
            if end is not None:
                return _joined(pieces)
    return _joined(pieces)


def settle(flat: str) -> str:
    """Cut a shared start back to where a person would say that the fixed text ends."""
    head, turn, last = flat.rpartition(TURN)
    fields, opened, text = last.partition(CONTENT)
    if not turn:
        return ""
    if not opened:
        return head + TURN
    end = max(text.rfind("\n") + 1, text.rfind(": ") + 1, text.rfind(PART) + 1)
    if len(text) - end > 200:
        end = text.rfind(" ") if " " in text[-200:] else len(text)
    if not end and json.loads(fields).get("role") != "system":
        return head + TURN
    return head + TURN + fields + CONTENT + text[:end]


def system_part(flat: str) -> str:
    """Up to where the first message that is not the application's own begins its text."""
    for turn in re.finditer(f"{TURN}([^{TURN}{CONTENT}]*){CONTENT}", flat):
        fields = json.loads(turn[1])
        if fields.get("role") not in ("system", "developer") and "options" not in fields:
            return flat[: turn.end()]
    return flat


def is_in_system_text(flat: str) -> bool:
    return flat.rpartition(TURN)[2].startswith('{"role": "system"}' + CONTENT)


def unflatten(flat: str) -> tuple[Body, str]:
    """The prompt and the adapter of a settled start, which ends in TURN if its last message is
    whole."""
    options, *turns = (flat.removesuffix(TURN) if flat.endswith(TURN) else flat + MARKER).split(
        TURN
    )
    body: Body = json.loads(options)
    messages = []
    for fields, _, text in (turn.partition(CONTENT) for turn in turns):
        if "options" in (message := json.loads(fields)):
            kwargs = body.get("chat_template_kwargs", {})
            body |= message["options"]
            body.get("chat_template_kwargs", {}).update(kwargs)
        else:
            messages.append(message | {"content": text})
    route, adapter = body.pop("route", None), body.pop("adapter", "")
    text = messages[0]["content"].removesuffix(MARKER) if messages else ""
    if route == "tokens":
        return {"prompt_token_ids": [*map(int, text.split())]}, adapter
    if route == Route.SCORE:
        return body | {"query": messages[0]["content"] if messages else MARKER}, adapter
    if route == Route.INPUT or (messages and "role" not in messages[0]):
        return {"input" if route else "prompt": text} | body, adapter
    for message in messages:
        if PART in message["content"]:
            kind = "input_text" if route == Route.RESPONSES else "text"
            message["content"] = [{"type": kind, "text": t} for t in message["content"].split(PART)]
    if route == Route.MESSAGES and messages and messages[0]["role"] == "system":
        return {"system": messages[0]["content"], "messages": messages[1:]} | body, adapter
    if route == Route.RESPONSES:
        return {"input": messages or [{"role": "user", "content": MARKER}]} | body, adapter
    return {"messages": messages} | body, adapter


def _options(body: Body, template: Template) -> tuple[Body, Body]:
    """Those that are written before the system text, and after it."""
    placed: dict[Place, Body] = {place: {} for place in Place}
    route = route_of(body)
    for name in LEADING_FIELDS[route]:
        if name in TEXT_FIELDS or body.get(name) in (None, [], {}):
            continue
        if route is Route.SCORE:
            placed[Place.BEFORE_SYSTEM] |= {name: body[name]} if name != "documents" else {}
        elif name == "chat_template_kwargs":
            for key, value in sorted(body[name].items()):
                placed[template.place(name, {key: value})].setdefault(name, {})[key] = value
        else:
            placed[template.place(name, body[name])][name] = body[name]
    return placed[Place.BEFORE_SYSTEM], placed[Place.AFTER_SYSTEM]


def _messages(body: Body, route: Route) -> Iterator[Body]:
    if route in (Route.COMPLETION, Route.INPUT, Route.SCORE):
        text = next((body[name] for name in ("prompt", "input", "query") if name in body), "")
        yield {"content": text}
        return
    lead = body.get("system") or body.get("instructions") or ""
    if not isinstance(lead, str):  # vLLM joins Anthropic's blocks with nothing between
        texts = (part["text"] for part in lead if is_text_part(part))
        lead = "".join(text for text in texts if not text.startswith(_BILLING))
    if lead:
        yield {"role": "system", "content": lead}
    for turn in body["input" if route is Route.RESPONSES else "messages"]:
        if "role" not in turn:
            return
        yield _without_billing(turn, route) if turn["role"] == "system" else turn


def _without_billing(turn: Body, route: Route) -> Body:
    """The Messages route drops the whole block, and the others only the line."""
    content = turn.get("content") or ""
    parts = [content] if isinstance(content, str) else content
    if not all(isinstance(part, str) or is_text_part(part) for part in parts):
        return turn
    texts = [part if isinstance(part, str) else part["text"] for part in parts]
    if route is Route.MESSAGES:
        texts = [text for text in texts if not text.startswith(_BILLING)]
    stripped = (text.partition("\n")[2] if text.startswith(_BILLING) else text for text in texts)
    return turn | {"content": [*filter(None, stripped)]}


def _joined(pieces: list[str]) -> bytes:
    # Half a surrogate pair can be neither tokenized nor saved.
    return "".join(pieces)[:MAX_CHARACTERS].encode(errors="replace")
