"""Where a template's text stops being fixed, under each syntax that it might be written in."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_NAME = r"[^\W\d][\w.\-\[\]]{0,80}"
# In a JSON schema, these are no placeholders: an empty object, a pattern's count, and $defs.
_NOT_JSON_BRACES = r"""(?!(?:(?<=["']:)|(?<=["']: )|(?<=\[))\{\}|(?<=[\])\w])\{\d|(?<=\\p)\{)"""
_NOT_JSON_NAME = r"""(?!\$(?:defs|ref|schema)\b|(?<=["'])\$\w+\\?["']\s*:)"""
_FIELD = re.compile(
    rf"{_NOT_JSON_BRACES}(?<!\{{)[#%]?\{{(?:{_NAME}|\d{{0,2}})(?:![rsa])?(?::[^{{}}\n]{{0,40}})?\}}"
)
_SYNTAXES = {
    # Jinja, Handlebars, Mustache, Go and ERB. Two braces before a quote are Python's escaped JSON.
    "braces": re.compile(r"""\$?\{\{(?!\s{0,80}["'][^\n]{0,80}["']\s*:)|\{[%#]|<%"""),
    "format": _FIELD,
    "shell": re.compile(_NOT_JSON_NAME + r"\$(?:\{[^\W\d]|\(\w|[A-Za-z_]\w)"),
    "percent": re.compile(r"%(?:\(\w{1,80}\)[-.\d]{0,8}[sdrf]|[sd]\b)"),
}
# Only the usual commands and superscripts, since a missed placeholder is worse than a spare stop.
_LATEX_COMMAND = r"\\(?:boxed|[dt]?frac|sqrt|text[a-z]{0,2}|math[a-z]{2,4}|begin|end|sum|prod|int)"
_GROUP = r"\{(?:[^{}\n]|\{(?:[^{}\n]|\{[^{}\n]{0,80}\}){0,80}\}){0,200}\}"
_LATEX = re.compile(rf"(?:{_LATEX_COMMAND}(?:\[\w\])?|(?<=[\w)])\^)(?:[_^]?{_GROUP})++")
# Even inside LaTeX, two braces around anything may be a template's.
_FILLED_BRACES = re.compile(r"\{\{(?!\})")
_NAME_IN_BRACES = re.compile(rf"\$?\{{\{{ *{_NAME} *\}}\}}|\$?\{{{_NAME}\}}")
_ESCAPED = re.compile(r"(?:[^{}]++|\{\{|\}\})*+")
_SHOWN = re.compile(r"[^\n]{0,40}?(?:\}+|%>|\))|\S{1,40}")


class Placeholder(NamedTuple):
    syntax: str
    at: int
    before: str
    """The text ahead of it, as a client would send that."""
    shown: str


def first_placeholders(text: str) -> Iterator[Placeholder]:
    """The first of each syntax, since the others' look-alikes may be meant literally."""
    plain = _without_latex(text)
    found = {name: match for name, each in _SYNTAXES.items() if (match := each.search(plain))}
    # Python's format halves doubled braces, even in a text with no field.
    escaped = _ESCAPED.match(text)
    end = escaped.end() if escaped else 0
    is_format = _FIELD.match(plain, end) or (end == len(text) and "braces" not in found)
    if is_format and "{{" in text[:end]:
        found.pop("format", None)
        sent = text[:end].replace("{{", "{").replace("}}", "}")
        yield Placeholder("format", end, sent, _shown(text, end))
    for name, match in found.items():
        yield Placeholder(name, match.start(), text[: match.start()], _shown(text, match.start()))


def is_placeholder(text: str) -> bool:
    """Whether it is one, and nothing else."""
    text = text.strip()
    return any(each.at == 0 and each.shown == text for each in first_placeholders(text))


def is_name_in_braces(text: str) -> bool:
    """Such as `{{ answer }}` or `{answer}`, which no example would have as its whole text."""
    return bool(_NAME_IN_BRACES.fullmatch(text.strip()))


def _without_latex(text: str) -> str:
    """With spaces in its place, so that nothing else moves."""

    def blank(match: re.Match[str]) -> str:
        return match[0] if _FILLED_BRACES.search(match[0]) else " " * len(match[0])

    return _LATEX.sub(blank, text)


def _shown(text: str, at: int) -> str:
    bare = re.match(r"[$%]\w{1,40}", text[at : at + 41])
    match = bare or _SHOWN.match(text, at)
    return match[0] if match else ""
