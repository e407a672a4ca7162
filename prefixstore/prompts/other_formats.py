"""Signs that a file which is read as plain text is not the text that clients send."""

import json
import re
from pathlib import Path

from prefixstore.prompts.text import label

FRONT_MATTER = re.compile(r"\A\s*+---[ \t]*\r?\n(?:[^\n]*+\n){0,1000}?---[ \t]*(?:\r?\n|\Z)")
_OTHER_SUFFIXES = {
    *(".json", ".json5", ".jsonc", ".jsonl", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".env"),
    *(".py", ".ipynb", ".js", ".ts", ".go", ".java", ".rb", ".sh", ".http", ".csv", ".tsv"),
    *(".baml", ".poml", ".prompty", ".xml", ".html", ".rtf"),
}
_EXAMINED_CHARACTERS = 100_000
_COMMENTS = r"\A(?:[ \t]*+(?:(?:#|//|;)[^\n]*+)?\n){0,200}+[ \t]*+"
_MODELFILE = "an Ollama Modelfile"
_SOURCES = {
    _MODELFILE: _COMMENTS + r"FROM +\S(?s:.)*?^(?:SYSTEM|PARAMETER|TEMPLATE|MESSAGE) ",
    "a chat template": r"\{%-? *for +\w+ +in +messages\b",
    "a template with role marks": (
        r"\{\{~? *(?:role +[\"']|#(?:system|user)\b|_\.role\()|\{%-? *(?:chat|message) +role\b|"
        r"<message +role *=|<poml\b|^ *</system>\s*<user>"
    ),
    "YAML": (
        _COMMENTS + r"(?:---\n)?(?:- +)?[\w-]+:(?s:.)*?"
        r"(?:^ *(?:- +)?role: *[\"']?(?:system|user)\b|^(?:_type|input_variables|messages):)|"
        + _COMMENTS
        + r"(?:---\n)?(?:- +role:|(?=[\w-]+:)(?s:.)*?^ *[\w-]+: +[|>][-+]? *\n +\S)"
    ),
    "a file of settings or source code": (
        r"\A(?:#!/|\+\+\+\n)|" + _COMMENTS + r"(?:\[[\w.\[\]-]+\]\s+[\w-]+ *=|"
        r"(?:(?:export|const|let|var) +){0,2}[\w.]+(?:: *\w+)? *= *[rf(\s]{0,20}[\"'`]|"
        r"import +[\w.]+$|import .* from [\"']|from +[\w.]+ +import )"
    ),
    "a saved HTTP request": _COMMENTS + r"(?:curl +(?:-|[\"']?http)|POST +(?:/|http))",
    "a formatted document": r"(?i)\A\s*+(?:\{\\rtf|%PDF-|<!DOCTYPE html|<html\b|<\?xml\b)",
    "a Git LFS pointer": r"\Aversion https://git-lfs",
}
# These are in order in a text for /v1/completions, but a chat has its turns apart.
_TURNS = {
    "a text with a chat template's own tokens": (
        r"\A\s*+(?:<s>|<bos>)?\s*+(?:<\|\w+\|>|\[INST\]|<<SYS>>|<start_of_turn>)"
    ),
    # Both turns are marked alike. Under a heading, a line with "User:" is only an example.
    "a conversation of several turns": (
        r"(?i)\A\s*+(?:#+ *system:?$(?s:.)*?^#+ *(?:user|human):?$|"
        r"system:(?s:.)*?^(?:user|human):|\[system\](?s:.)*?^\[user\]|<system>(?s:.)*?^<user>)"
    ),
}


def doubt_about(file: str, text: str, raw: bool) -> str | None:
    """A warning, if its name or its content says that it is more than plain text."""
    if kind := _kind_of_content(text, raw):
        sign = f"it looks like {kind}"
    elif kind := _kind_of_name(file):
        sign = f"its name suggests {kind}"
    else:
        return None
    return (
        f"All of {label(file)} was taken as {'plain' if raw else 'a system'} text, but {sign}. "
        "Only requests that start with exactly that will hit. If clients send something else, "
        "register that text alone in a .txt file, or one request in a .json file."
    )


def _kind_of_content(text: str, raw: bool) -> str | None:
    if _is_json(text):
        return "JSON"
    # A prompt gets a stop for its text without the front matter.
    start = "\n".join(FRONT_MATTER.sub("", text)[:_EXAMINED_CHARACTERS].splitlines())
    signs = _SOURCES if raw else _SOURCES | _TURNS
    return next((kind for kind, sign in signs.items() if re.search(sign, start, re.M)), None)


def _is_json(text: str) -> bool:
    """One string, object or list, or the first of several objects."""
    text = text.strip()
    try:
        value, end = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError):
        return bool(re.match(r'\[?\s*\{\s*"(?:messages|model|role)"\s*:', text))
    if isinstance(value, str):
        return end == len(text)
    return isinstance(value, dict | list) and text[end:].lstrip()[:1] in ("", "{")


def _kind_of_name(file: str) -> str | None:
    """Any of its suffixes may tell, as in chat.yaml.j2, unless the last says that it is text."""
    path = Path(file.lower().removesuffix(".gz"))
    if path.suffix in (".txt", ".md"):
        return None
    if "modelfile" in path.name.split("."):
        return _MODELFILE
    return next((f"a {each} file" for each in path.suffixes if each in _OTHER_SUFFIXES), None)
