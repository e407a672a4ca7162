"""Bodies of vLLM's less usual routes, as the chat or completion that starts with the same tokens.

So the rest of the package deals only with the routes in `Route`.
"""

import json
from typing import Any

from prefixstore.common.errors import PrefixStoreError
from prefixstore.prompts.routes import Body, objects_in

SCORING, SYSTEM_ONE, DECISIONS = "/generative_scoring", "/v1/systemone", "/v1/decisions"
GENERATE, COHERE_EMBED, COHERE_CHAT = "/inference/v1/generate", "/v2/embed", "/cohere/v2/chat"
ORIGINAL = "_original"
"""The field that keeps a scoring or decision body, since no other route gives its answer."""
LABELS, EMBEDDING_TYPES = "label_token_ids", "embedding_types"
"""These change no token. A prompt keeps them so that it can say which route it is for."""

_MAX_CHARACTERS = 64 * 2**20
_CARRIED_FIELDS = ("model", "cache_salt")
_COHERE_CHAT_SIGNS = {"safety_mode", "citation_options"}
_COHERE_ANSWER_OPTIONS = ("k", "p", "strict_tools")
_COHERE_TEMPLATE_OPTIONS = ("documents", "safety_mode", "citation_options", "thinking")


def unusual_route(body: Body, url: str = "") -> str | None:
    """By the fields that only this route has."""
    if "messages" in body:
        has_sign = body.keys() & _COHERE_CHAT_SIGNS
        is_cohere = has_sign or body.get("tool_choice") in ("REQUIRED", "NONE")
        return COHERE_CHAT if is_cohere or url.endswith(COHERE_CHAT) else None
    if {"query", LABELS} <= body.keys():
        return SCORING
    if {"questions", "state"} <= body.keys():
        return SYSTEM_ONE
    if {"questions", "input"} <= body.keys():
        return DECISIONS
    if body.keys() & {"prompt", "input", "query"}:
        return None
    if "token_ids" in body:
        return GENERATE
    has_contents = any("content" in each for each in objects_in(body.get("inputs")))
    return COHERE_EMBED if "texts" in body or has_contents else None


def equivalent(body: Body, where: str, url: str = "") -> Body:
    """The body itself, if it is for a usual route."""
    route = unusual_route(body, url)
    if route is None:
        return body
    convert = {
        SCORING: _from_scoring,
        SYSTEM_ONE: _from_decision,
        DECISIONS: _from_decision,
        GENERATE: _from_generate,
        COHERE_EMBED: _from_cohere_embed,
        COHERE_CHAT: _from_cohere_chat,
    }[route]
    try:
        return _only(body, *_CARRIED_FIELDS) | convert(body)
    except ValueError as error:
        raise PrefixStoreError(f"{where} is a body of {route}, but {error}.") from None


def each_original(original: Body) -> list[Body]:
    """One body for each item or question, in the order of the equivalent's inputs."""
    name = "items" if unusual_route(original) == SCORING else "questions"
    if isinstance(many := original[name], dict):
        return [original | {name: {key: value}} for key, value in many.items()]
    return [original | {name: [each]} for each in many]


def fixed_part(original: Body, marker: str) -> Body:
    """The equivalent of what stays the same: the query and not its items, or the instructions and
    not the state that is asked about. A `marker` in either of those keeps the text before it."""
    if unusual_route(original) == SCORING:
        query, first = original["query"], original["items"][0]
        if not isinstance(query, str):
            return {"prompt": marker if original.get("item_first") else query}
        scored = _from_scoring(original | {"items": [first if marker in first else marker]})
        return _only(scored, "prompt", "add_special_tokens") | _only(original, LABELS)
    state = _state(original)
    varies = original.get("instructions") and marker not in state
    return _decision_options(original) | {"messages": _turns(original, marker if varies else state)}


def _from_scoring(body: Body) -> Body:
    query, items = body["query"], body.get("items")
    if not (
        isinstance(query, str | list)
        and isinstance(items, list)
        and {type(each) for each in items} == {type(query)}
    ):
        raise ValueError('"query" and its "items" must be all text, or all token ids')
    _check_size(len(query), len(items), "items")
    texts = [item + query if body.get("item_first") else query + item for item in items]
    return _only(body, "add_special_tokens") | {"prompt": texts, ORIGINAL: body}


def _from_decision(body: Body) -> Body:
    """vLLM writes each question's options last. They are left out, as no prefix reaches them."""
    given = body["questions"]
    questions = [*given.values()] if isinstance(given, dict) else given
    if not questions or questions != objects_in(questions):
        raise ValueError('"questions" must hold one object for each question')
    state, instructions = _state(body), body.get("instructions", "")
    if not isinstance(instructions, str):
        raise ValueError('"instructions" must be text')
    _check_size(len(state) + len(instructions), len(questions), "questions")
    has_media = any(body.get(name) for name in ("images", "audio", "videos"))
    conversations = []
    for question in questions:
        text = f"{state}\n\nQuestion: {question.get('instructions') or ''}"
        parts = [{"type": "image_url"}, {"type": "text", "text": text}]
        conversations.append(_turns(body, parts if has_media else text))
    return _decision_options(body) | {"messages": conversations, ORIGINAL: body}


def _state(decision: Body) -> str:
    """The text that a decision's questions are about."""
    state = decision.get("state", decision.get("input"))
    if "state" not in decision and (turns := objects_in(state)):
        return "\n\n".join(_joined(turn.get("content"), "\n") for turn in turns)
    return state if isinstance(state, str) else json.dumps(state, ensure_ascii=False)


def _turns(decision: Body, content: Any) -> list[Body]:
    instructions = decision.get("instructions")
    system = [{"role": "system", "content": instructions}] if instructions else []
    return [*system, {"role": "user", "content": content}]


def _decision_options(decision: Body) -> Body:
    given = _object(decision, "chat_template_kwargs")
    return {"chat_template_kwargs": {"enable_thinking": False} | given}


def _from_generate(body: Body) -> Body:
    if body.get("features") or body.get("content_parts"):
        raise ValueError("it holds media. Give the request that its tokens were made from")
    sampling = {k: v for k, v in _object(body, "sampling_params").items() if v is not None}
    return sampling | {"prompt_token_ids": body["token_ids"]}


def _from_cohere_embed(body: Body) -> Body:
    if "input_type" in body:
        raise ValueError(
            'its "input_type" has the server add a text from the model\'s configuration. Give a '
            '/v1/embeddings body instead, with that text at the start of "input"'
        )
    options: Body = {}
    if body.get("truncate") == "START":
        options = {"truncate_prompt_tokens": body.get("max_tokens", -1), "truncation_side": "left"}
    elif body.get("truncate") != "NONE" and "max_tokens" in body:
        options = {"truncate_prompt_tokens": body["max_tokens"]}
    options[EMBEDDING_TYPES] = ["float"]
    if "texts" in body:
        return options | {"prompt": body["texts"]}
    contents = (each.get("content") for each in objects_in(body["inputs"]))
    return options | {"messages": [[{"role": "user", "content": each}] for each in contents]}


def _from_cohere_chat(body: Body) -> Body:
    options = _only(body, *_COHERE_TEMPLATE_OPTIONS)
    if "safety_mode" in options:
        options["safety_mode"] = str(options["safety_mode"]).lower()
    options |= _object(body, "chat_template_kwargs")
    cohere_only = (*_COHERE_TEMPLATE_OPTIONS, *_COHERE_ANSWER_OPTIONS)
    chat = {name: value for name, value in body.items() if name not in cohere_only}
    form = _object(body, "response_format")
    if form.get("type") == "json_object" and form.get("json_schema"):
        schema = {"name": "cohere_v2_json_schema", "schema": form["json_schema"]}
        chat["response_format"] = {"type": "json_schema", "json_schema": schema}
    if "tool_choice" in body:
        chat["tool_choice"] = str(body["tool_choice"]).lower()
    return chat | ({"chat_template_kwargs": options} if options else {})


def _joined(content: Any, separator: str) -> str:
    if isinstance(content, str):
        return content
    return separator.join(str(part.get("text", "")) for part in objects_in(content))


def _only(body: Body, *names: str) -> Body:
    return {name: body[name] for name in names if name in body}


def _object(body: Body, name: str) -> Body:
    if not isinstance(value := body.get(name, {}), dict):
        raise ValueError(f'"{name}" must be a JSON object')
    return value


def _check_size(repeated: int, times: int, name: str) -> None:
    if repeated * times > _MAX_CHARACTERS:
        raise ValueError(f'it is too large with its text written out for each. Give fewer "{name}"')
