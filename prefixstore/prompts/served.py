"""Which requests a prompt will serve, in words that a user can check against their client."""

from dataclasses import dataclass

from prefixstore.common.display import count
from prefixstore.prompts.equivalents import COHERE_EMBED, EMBEDDING_TYPES, GENERATE, LABELS, SCORING
from prefixstore.prompts.passages import passages, turns_field
from prefixstore.prompts.prompt import MARKER, Prompt
from prefixstore.prompts.routes import TEXT_FIELDS, Body, Route, objects_in, route_of

_CHAT_ROUTES = (Route.CHAT.value, Route.RESPONSES.value, Route.MESSAGES.value)
_POOLING_ROUTES = ("/classify", "/v1/embeddings", COHERE_EMBED)
_PLAIN_TEXT = "the start of a plain text"


@dataclass(frozen=True)
class Served:
    routes: tuple[str, ...]
    """The usual ones. Any other route that makes the same tokens hits too."""
    turn: str
    """Where in such a request the fixed text is, and where the input begins."""


def served_by(prompt: Prompt) -> Served:
    body = prompt.request()
    route = route_of(body)
    if prompt.is_token_ids:
        return Served((route.value, GENERATE), "any request that starts with these tokens")
    if route is Route.SCORE:
        is_open = MARKER in body["query"]
        return Served(
            (route.value, "/rerank"), f"input in the {'query' if is_open else 'document'}"
        )
    if route is Route.COMPLETION and LABELS in body:
        return Served((SCORING,), "the query, then input in each item")
    if route in (Route.COMPLETION, Route.CHAT) and EMBEDDING_TYPES in body:
        turn = _turns(body) if route is Route.CHAT else _PLAIN_TEXT
        return Served((COHERE_EMBED, "/v1/embeddings"), turn)
    if route is Route.COMPLETION:
        routes = (route.value, SCORING, *_POOLING_ROUTES[:2])
        return Served(routes, f'{_PLAIN_TEXT}. For a chat, give it as a turn in "messages"')
    if route is Route.INPUT:
        return Served((*_POOLING_ROUTES, Route.RESPONSES.value), f'{_PLAIN_TEXT} in "input"')
    # Tools and options are spelt differently on each route, so they may not carry over.
    has_only_texts = body.keys() <= {*TEXT_FIELDS, "chat_template_kwargs"}
    return Served(_CHAT_ROUTES if has_only_texts else (route.value,), _turns(body))


def _turns(body: Body) -> str:
    """Such as "system text, then input in user turn 1"."""
    found = passages(body)
    turns = objects_in(body.get(turns_field(body)))
    spoken = [(n, t["role"]) for n, t in enumerate(turns) if t.get("role") in ("user", "assistant")]
    marked = next((each for each in found if MARKER in each.text), None)
    is_in_a_turn = marked is not None and marked.path[0] == turns_field(body)
    at = int(marked.path[1]) if marked and is_in_a_turn else len(turns)
    role = marked.role if marked else "user"
    if role == "system":
        return "input inside the system text"
    fixed = ["tools"] if body.get("tools") else []
    fixed += ["system text"] if any(each.role == "system" for each in found) else []
    earlier = [each for number, each in spoken if number < at]
    fixed += [count(len(earlier), "fixed turn")] if earlier else []
    fixed += ["fixed words"] if marked and marked.text.partition(MARKER)[0].strip() else []
    start = f"{' and '.join(fixed)}, then " if fixed else ""
    is_reply = marked and spoken and spoken[-1][1] == "assistant" != role
    ending = ", in a chat that ends with the assistant's reply" if is_reply else ""
    return f"{start}input in {role[:20]} turn {earlier.count(role) + 1}{ending}"
