"""Why a request leaves a prompt's prefix, found by changing one thing and rendering it again."""

import json
from collections.abc import Callable
from contextlib import suppress

from prefixstore.client.frontends.frontend import Frontend
from prefixstore.common.errors import RefusedError
from prefixstore.prompts.boundary import PROBES, with_input
from prefixstore.prompts.passages import CACHE_MARKS, Passage, passages, up_to
from prefixstore.prompts.placeholders import first_placeholders
from prefixstore.prompts.prompt import MARKER, Prompt
from prefixstore.prompts.routes import (
    LEADING_FIELDS,
    TEXT_FIELDS,
    TRUNCATING_FIELDS,
    Body,
    objects_in,
    route_of,
)
from prefixstore.prompts.starts import common_length

_START_CHARACTERS = 60
_TOOLS = ["tools", "tool_choice"]
_REGISTER = f"Register this request as a .json file, with {MARKER} for what varies."


def advise(
    frontend: Frontend, prompt: Prompt, prefix: list[int], body: Body, at: int, hits: bool
) -> str:
    """`at` tokens agree, and `hits` says whether a shorter state serves. Empty if nothing helps."""

    def helps(changed: Body) -> bool:
        try:
            return common_length(prefix, frontend.render(changed)) > at
        except RefusedError as error:
            return error.is_too_long

    whole = {name: value for name, value in body.items() if name not in TRUNCATING_FIELDS}
    if whole != body and helps(whole):
        fields = " and ".join(sorted(body.keys() - whole.keys()))
        return (
            f"The request is too long for its {fields}, which cuts the fixed text. Shorten the "
            'rest, or keep the start with "truncation_side": "right".'
        )
    if prompt.is_token_ids:
        return ""
    fixed = prompt.request()
    options = [name for name in LEADING_FIELDS[route_of(body)] if name not in TEXT_FIELDS]
    # As text, because a template writes keys in the order that it is given them.
    differing = [n for n in options if json.dumps(body.get(n)) != json.dumps(fixed.get(n))]
    singly = [_TOOLS if name == "tools" else [name] for name in differing]
    together = [differing] if len(differing) > 1 else []
    for names in singly + together:
        rest = {name: value for name, value in body.items() if name not in names}
        if helps(rest | {name: fixed[name] for name in names if name in fixed}):
            return _about_options(names, fixed, body, hits)
    if route_of(fixed) is not route_of(body) and (names := _in_the_way(frontend, fixed, body, at)):
        return _about_options(names, fixed, body, hits)
    return _about_text(fixed, body, frontend.decode(prefix[:at]), helps)


def _in_the_way(frontend: Frontend, fixed: Body, body: Body, at: int) -> list[str]:
    """The prompt's option without which it agrees for longer. Another route cannot be sent it."""
    sent = frontend.render(body)
    for name in [each for each in fixed if each not in TEXT_FIELDS]:
        rest = {key: value for key, value in fixed.items() if key != name}
        with suppress(RefusedError):
            if common_length(frontend.render(with_input(rest, PROBES[0])), sent) > at:
                return [name]
    return []


def _about_options(names: list[str], fixed: Body, body: Body, hits: bool) -> str:
    if "documents" in names:  # which differ in every request, so that registering them is no use
        advice = (
            "The chat template writes the request's documents ahead of the fixed text. Put them "
            "in the user's message instead."
        )
        return "" if hits else advice
    if "tools" in names:
        return _about_tools(_tools(fixed), _tools(body))
    return (
        f"The request has another {' and '.join(names)} than the prompt, and the chat template "
        f"writes that option into the prefix. {_REGISTER}"
    )


def _tools(body: Body) -> list[Body]:
    """Without cache marks, which a client moves to whichever tool is last."""
    return [
        {name: value for name, value in tool.items() if name not in CACHE_MARKS}
        for tool in objects_in(body.get("tools"))
    ]


def _about_tools(ours: list[Body], theirs: list[Body]) -> str:
    if ours == theirs and ours and json.dumps(ours) != json.dumps(theirs):
        return (
            "The tools are the same, but they differ in key order, and the chat template writes "
            f"them as they are sent. Send the keys in the registered order. Or: {_REGISTER}"
        )
    added = [each for each in theirs if each not in ours]
    missing = [each for each in ours if each not in theirs]
    if ours and added and not missing:
        what = f"A tool was added ({_names(added)})"
    elif missing and not added:
        what = f"A tool was left out ({_names(missing)})"
    elif not added and ours != theirs:
        what = "The request lists the tools in another order"
    else:
        what = "The request has other tools than the prompt"
    return (
        f"{what}, and the chat template writes the tools into the prefix. {_REGISTER} If the tools "
        "keep changing, a server that learns finds those that requests share by itself."
    )


def _names(tools: list[Body]) -> str:
    functions = (each.get("function") for each in tools)
    inner = (f if isinstance(f, dict) else t for f, t in zip(functions, tools, strict=True))
    return ", ".join(str(each.get("name")) for each in inner)[:200]


def _about_role(theirs: Passage) -> str:
    if theirs.role == "prompt":
        return "The request sends the text as a completion's prompt. Register it with --raw."
    if theirs.role == "system":
        return "The request sends the text as a system text. Register it as a plain text file."
    example = json.dumps({"messages": [{"role": theirs.role, "content": f"TEXT{MARKER}"}]})
    return (
        f"The text is sent as a {theirs.role} turn, and was not registered as one. Register it in "
        f"a .json file, like this: {example}"
    )


def _about_text(fixed: Body, body: Body, agreed: str, helps: Callable[[Body], bool]) -> str:
    """`agreed` is the start of the request, as the server renders it, that matches the prompt."""
    sent = passages(body)
    for ours, theirs in zip(passages(fixed), sent, strict=False):
        text = ours.text.partition(MARKER)[0].rstrip()
        same = common_length(text, theirs.text)
        if ours.role != theirs.role and same >= min(len(text), _START_CHARACTERS) > 0:
            return _about_role(theirs)
        for found in first_placeholders(text):
            if found.shown and found.at - 1 <= same <= found.at + len(found.shown):
                return (
                    f"The request fills in the placeholder {found.shown}, so nothing after that "
                    "can be saved. Move it to the end of the text, and register the prompt again."
                )
        if same < len(text):
            start = text[:_START_CHARACTERS].strip()
            comes_later = any(each.text.find(start) >= (each is theirs) for each in sent)
            if comes_later and start not in agreed:
                return (
                    "Other text comes before the prompt's. Only a request's start can be saved, "
                    "so put what varies after the fixed text."
                )
            return ""
        if MARKER in ours.text:
            break
        if theirs.text[same:].strip():
            return (
                "More text follows the prompt's. Register the prompt again if `prefixstore show` "
                "lists no stop at the end of its text. If what follows is fixed too, add it."
            )
    questions = [each for each in sent if each.role == "user"]
    if len(questions) > 1 and passages(fixed) and helps(up_to(body, questions[0].path)):
        return (
            "The text is the same, but the chat template renders it differently in a longer "
            "conversation. Use a template that keeps it at the start."
        )
    return ""
