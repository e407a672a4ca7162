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
# LaTeX: a command's arguments, a superscript, a one-letter name's subscript, and formulas.
_GROUP = r"\{(?:[^{}\n]|\{(?:[^{}\n]|\{[^{}\n]{0,80}\}){0,80}\}){0,200}\}"
_LATEX = re.compile(
    rf"(?:\\[A-Za-z]{{2,30}}\*?(?:\[[^\]\n]{{0,40}}\])?|(?<=[\w)])\^|\b[^\W_]_)(?:[_^]?{_GROUP})++|"
    r"\$\$[^$]{1,400}\$\$|\$(?!\w{3,}\$)[^\s$][^$\n]{0,200}(?<!\s)\$(?![\w{(])|"
    r"\\\([^\n]{1,200}?\\\)|\\\[[^\n]{1,200}?\\\]"
)
# Two braces that open a LaTeX argument are Python's escape for one. Any others are a template's.
_BRACES_IN_LATEX = re.compile(r"\{\{\{|(?<![A-Za-z*}\]^_])\{\{")
# In code, and in a quotation of code.
_EMPTY_BLOCK = re.compile(r"(?<=`)\{\}(?=`)|(?<=\) )\{\}|\{\}(?= ?\\?;)")
# These are ordinary inside a text, but as all of a turn they can only be placeholders.
_WHOLE_TURN = re.compile(
    r"<{1,2} ?[\w ]{1,40}>{1,2}|\[\[ ?\w{1,40} ?\]\]|\[[A-Z_ ]{2,40}\]|__\w{1,40}__|%\w{1,40}%|"
    r"\$[^\W\d]\w{0,40}\$?"
)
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
    plain = _without_look_alikes(text)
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
    is_first = (each.at == 0 and each.shown == text for each in first_placeholders(text))
    return bool(_WHOLE_TURN.fullmatch(text)) or any(is_first)


def before_placeholder(text: str) -> str | None:
    """The text ahead of its first one, or None if it has none."""
    if is_placeholder(text):
        return ""
    found = (each for each in first_placeholders(text) if each.shown)
    first = min(found, key=lambda each: each.at, default=None)
    return first.before if first else None


def _without_look_alikes(text: str) -> str:
    """With spaces in place of LaTeX and of code's empty braces, so that nothing else moves."""

    def blank(match: re.Match[str]) -> str:
        return match[0] if _BRACES_IN_LATEX.search(match[0]) else " " * len(match[0])

    return _EMPTY_BLOCK.sub(blank, _LATEX.sub(blank, text))


def _shown(text: str, at: int) -> str:
    bare = re.match(r"[$%]\w{1,40}", text[at : at + 41])
    match = bare or _SHOWN.match(text, at)
    return match[0] if match else ""
