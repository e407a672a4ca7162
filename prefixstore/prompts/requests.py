"""The one reader of request bodies, for every command and every route."""

from collections.abc import Callable
from typing import Any, TypeVar

from prefixstore.common.errors import PrefixStoreError, RefusedError
from prefixstore.prompts.equivalents import ORIGINAL, each_original, equivalent, unusual_route
from prefixstore.prompts.routes import (
    DOCUMENT_FIELDS,
    ENDING_FIELDS,
    LEADING_FIELDS,
    LENGTH_FIELDS,
    QUERY_FIELDS,
    TRUNCATING_FIELDS,
    Body,
    Route,
    check_fields,
    is_request,
    objects_in,
    other_fields,
    route_of,
    without_other_routes_texts,
)
from prefixstore.prompts.unknown_routes import check_path, check_shape

MAX_TOKEN_ID = 2**31 - 1
# The most that `explain` and `verify` take.
MAX_INPUTS = 1000
# Where a batch's line has its request: in OpenAI's format, Anthropic's and Bedrock's.
_WRAPPERS = ("body", "params", "modelInput")

T = TypeVar("T")


def read_request(value: Any, where: str) -> Body:
    """A checked body, from itself, a list of its messages, or a line of a batch.

    That of an unusual route becomes its equivalent.
    """
    url, value = unwrapped(value)
    if objects_in(value):
        value = {"messages": value}
    body = _without_nulls(value)
    body.pop(ORIGINAL, None)
    check_path(url, body, where)
    body = equivalent(body, where, url)
    check_shape(body, where)
    return checked_request(body, where, url)


def checked_request(value: Any, where: str, url: str = "") -> Body:
    """A body of a usual route, in the one spelling that the rest of the package expects.

    No field is taken for a sign of another route, since a stored prompt may have any of them.
    """
    body = _without_nulls(value)
    if not is_request(body):
        raise PrefixStoreError(
            f'{where} is not a request. Give a JSON object with "messages", "prompt", "input", '
            '"query" or "prompt_token_ids".'
        )
    body = without_other_routes_texts(body)
    route = route_of(body)
    if route is Route.RESPONSES or (route is Route.INPUT and url.endswith(Route.RESPONSES)):
        given = body.get("input", [])
        body["input"] = [{"role": "user", "content": given}] if isinstance(given, str) else given
        _check_turns(body, "input", where)
    elif route in (Route.CHAT, Route.MESSAGES):
        body.setdefault("messages", [])
        for each in each_input(body):
            _check_turns(each, "messages", where)
    elif route is Route.SCORE:
        _check_pairs(body, where)
    elif "prompt_embeds" not in body:
        _check_texts(body, where)
    check_fields(body, where)
    return body


def unwrapped(value: Any) -> tuple[str, Any]:
    """The path that it was sent to, if a record says so, and the body as it was sent."""
    if not isinstance(value, dict):
        return "", value
    if isinstance(value.get(ORIGINAL), dict):
        return "", value[ORIGINAL]
    for name in _WRAPPERS[:1] if has_request_fields(value) else _WRAPPERS:
        if isinstance(value.get(name), dict):
            url = str(value.get("url") or value.get("path") or "")
            return url.partition("?")[0].rstrip("/"), value[name]
    return "", value


def has_request_fields(value: Any) -> bool:
    """Of any route that is read."""
    return is_request(value) or (isinstance(value, dict) and unusual_route(value) is not None)


def each_input(body: Body) -> list[Body]:
    """One body for each sequence that the engine will see. Pairs become a query and a document."""
    if route_of(body) is Route.SCORE:
        queries, documents = _pairs(body)
        rest = {k: v for k, v in body.items() if k not in (*QUERY_FIELDS, *DOCUMENT_FIELDS)}
        if not documents:
            return [rest | {"query": query} for query in queries]
        pairs = zip(
            queries * len(documents) if len(queries) == 1 else queries, documents, strict=False
        )
        return [rest | {"query": query, "documents": [document]} for query, document in pairs]
    for name, kinds in (("prompt", str | list), ("input", str | list), ("messages", list)):
        if isinstance(many := body.get(name), list) and many and isinstance(many[0], kinds):
            inputs = [body | {name: each} for each in many]
            if ORIGINAL in body:
                for each, original in zip(inputs, each_original(body[ORIGINAL]), strict=True):
                    each[ORIGINAL] = original
            return inputs
    return [body]


def token_ids(body: Body) -> list[int] | None:
    """The tokens of one input that gives them itself."""
    given = body.get("prompt_token_ids", body.get("prompt", body.get("input")))
    is_tokens = isinstance(given, list) and given and all(map(_is_token, given))
    return given if is_tokens else None


def wants_prompt_logprobs(body: Body) -> bool:
    echoed = body.get("echo") and (route_of(body) is Route.CHAT or "logprobs" in body)
    return bool(echoed) or "prompt_logprobs" in body


def rendered_fields(body: Body) -> Body:
    """Those that may decide one input's tokens. The answer's length does if the input is cut."""
    names = (*LEADING_FIELDS[route_of(body)], *TRUNCATING_FIELDS, *ENDING_FIELDS)
    kept = {name: value for name, value in body.items() if name in names} | other_fields(body)
    if kept.get("truncation") == "disabled":
        del kept["truncation"]
    if not kept.keys().isdisjoint(TRUNCATING_FIELDS):
        kept |= {name: body[name] for name in LENGTH_FIELDS if name in body}
    return kept


def as_sent(body: Body, generates: bool) -> tuple[Route, Body]:
    """One input as a model that generates, or one that pools, takes it. Unless the body gives a
    length or is cut to fit, the answer has one token."""
    route, sent = route_of(body), dict(body)
    if "prompt_token_ids" in sent:
        sent["prompt"] = sent.pop("prompt_token_ids")
    if route is Route.SCORE:
        if generates:
            raise RefusedError("This model generates, and cannot score or rerank.")
        sent["queries"] = sent.pop("query")
        return route, {"documents": [" "]} | sent
    if not generates:
        if route is Route.MESSAGES or "instructions" in body:
            raise RefusedError(f"This model does not generate, so it has no {route} route.")
        if route is not Route.CHAT:
            given = sent.pop("prompt", None) or sent.pop("input")
            sent["messages" if objects_in(given) else "input"] = given
        return Route.INPUT, sent
    route = Route.RESPONSES if route is Route.INPUT else route
    if route is Route.MESSAGES or sent.keys().isdisjoint((*LENGTH_FIELDS, *TRUNCATING_FIELDS)):
        sent.setdefault("max_output_tokens" if route is Route.RESPONSES else "max_tokens", 1)
    return route, sent


def template_options(chat: Body) -> Body:
    """A chat request's options, as /tokenize and `LLM.chat` take them."""
    more: Body = {name: chat[name] for name in ("documents", "reasoning_effort") if name in chat}
    given = chat.get("chat_template_kwargs") or {}
    if "reasoning_effort" in chat and "enable_thinking" not in given:
        more["enable_thinking"] = chat["reasoning_effort"] != "none"
    options = {name: chat[name] for name in ("tools", *ENDING_FIELDS) if name in chat}
    return options | ({"chat_template_kwargs": given | more} if given or more else {})


def send_with_usable_tool_choice(send: Callable[[Body], T], body: Body) -> T:
    """A server with no tool parser takes tools only with the choice "none", so try that too."""
    try:
        return send(body)
    except RefusedError as error:
        if not error.is_for_want_of_a_tool_parser:
            raise
        no_tool = {"type": "none"} if route_of(body) is Route.MESSAGES else "none"
        return send(body | {"tool_choice": no_tool})


def _without_nulls(value: Any) -> Body:
    return {k: v for k, v in value.items() if v is not None} if isinstance(value, dict) else {}


def _is_token(value: Any) -> bool:
    return type(value) is int and 0 <= value <= MAX_TOKEN_ID


def _pairs(body: Body) -> tuple[list[Any], list[Any]]:
    def listed(names: tuple[str, ...]) -> list[Any]:
        given: Any = next((body[name] for name in names if name in body), [])
        return given if isinstance(given, list) else [given]

    return listed(QUERY_FIELDS), listed(DOCUMENT_FIELDS)


def _check_pairs(body: Body, where: str) -> None:
    queries, documents = _pairs(body)
    texts = (*queries, *documents, body.get("instruction", ""))
    if not queries or not all(isinstance(each, str) for each in texts):
        raise PrefixStoreError(f"{where} needs plain text as its query and in its documents.")


def _check_texts(body: Body, where: str) -> None:
    name = "prompt" if route_of(body) is Route.COMPLETION else "input"
    for each in each_input(body):
        is_text = "prompt_token_ids" not in each and each[name] and isinstance(each[name], str)
        if not (is_text or token_ids(each) or objects_in(each.get("input"))):
            raise PrefixStoreError(
                f'{where} needs text in "{name}", or a list of whole numbers from 0 to '
                f'{MAX_TOKEN_ID} in "prompt_token_ids".'
            )


def _check_turns(body: Body, name: str, where: str) -> None:
    turns, lead = body[name], body.get("system", body.get("instructions"))
    if not isinstance(turns, list) or not (turns or lead or body.get("tools")):
        raise PrefixStoreError(f'{where} needs a list of messages in "{name}".')
    if not _is_content(lead):
        raise PrefixStoreError(f"The system text of {where} must be text, or a list of parts.")
    for number, turn in enumerate(turns, 1):
        kind = (
            turn.get("role", turn.get("type") if name == "input" else 0)
            if isinstance(turn, dict)
            else 0
        )
        if not (kind and isinstance(kind, str)):
            raise PrefixStoreError(f'Message {number} of {where} needs a "role".')
        if not _is_content(turn.get("content")):
            raise PrefixStoreError(f"Message {number} of {where} needs text, or a list of parts.")


def _is_content(value: Any) -> bool:
    parts = isinstance(value, list) and all(isinstance(part, str | dict) for part in value)
    return parts or isinstance(value, str | None)
