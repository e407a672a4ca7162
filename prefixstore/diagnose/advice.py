"""Why a request leaves a prompt's prefix, found by changing one thing and rendering it again."""

from prefixstore.errors import RefusedError
from prefixstore.frontends.frontend import Frontend
from prefixstore.prompts.passages import passages, turns_field
from prefixstore.prompts.placeholders import first_placeholders
from prefixstore.prompts.prompt import MARKER, Prompt
from prefixstore.prompts.routes import (
    LEADING_FIELDS,
    TEXT_FIELDS,
    TRUNCATING_FIELDS,
    Body,
    route_of,
)
from prefixstore.prompts.starts import common_length

_START_CHARACTERS = 60
_TOOLS = ["tools", "tool_choice"]


def advise(frontend: Frontend, prompt: Prompt, prefix: list[int], body: Body, at: int) -> str:
    """`at` tokens agree. Empty if the texts simply differ."""

    def helps(changed: Body) -> bool:
        try:
            return common_length(prefix, frontend.render(changed)) > at
        except RefusedError as error:
            return "maximum context length" in str(error)

    whole = {name: value for name, value in body.items() if name not in TRUNCATING_FIELDS}
    if whole != body and helps(whole):
        fields = " and ".join(sorted(body.keys() - whole.keys()))
        return (
            f"The request is too long for its {fields}, which cuts the fixed text. Shorten the "
            'rest, or keep the start with "truncation_side": "right".'
        )
    fixed = prompt.request()
    options = [name for name in LEADING_FIELDS[route_of(body)] if name not in TEXT_FIELDS]
    differing = [name for name in options if body.get(name) != fixed.get(name)]
    singly = [_TOOLS if name == "tools" else [name] for name in differing]
    together = [differing] if len(differing) > 1 else []
    for names in singly + together:
        rest = {name: value for name, value in body.items() if name not in names}
        if helps(rest | {name: fixed[name] for name in names if name in fixed}):
            what = "other tools than" if "tools" in names else f"another {' and '.join(names)} than"
            kind = "them" if "tools" in names else "that option"
            return (
                f"The request has {what} the prompt, and the chat template writes {kind} into the "
                f"prefix. Register this request as a .json file, with {MARKER} for what varies."
            )
    return _about_text(fixed, body)


def _about_text(fixed: Body, body: Body) -> str:
    sent = passages(body)
    for ours, theirs in zip(passages(fixed), sent, strict=False):
        text = ours.text.partition(MARKER)[0].rstrip()
        same = common_length(text, theirs.text)
        for found in first_placeholders(text):
            if found.shown and found.at - 1 <= same <= found.at + len(found.shown):
                return (
                    f"The request fills in the placeholder {found.shown}, so nothing after that "
                    "can be saved. Move it to the end of the text, and register the prompt again."
                )
        if same < len(text):
            start = text[:_START_CHARACTERS].strip()
            if any(each.text.find(start) >= (each is theirs) for each in sent):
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
    if sum(each.role == "user" for each in sent) > 1 and len(body[turns_field(body)]) > 2:
        return (
            "The text is the same, but the chat template renders it differently in a longer "
            "conversation. Use a template that keeps it at the start."
        )
    return ""
