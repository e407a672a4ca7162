"""YAML and TOML, with limits on what their parsers are slow at."""

import json
import re
import tomllib
from typing import Any

MAX_YAML_CHARACTERS = 100_000
MAX_DOTS = 1000
MAX_VALUES = 1_000_000
_STRING_OR_COMMENT = re.compile(
    r'"""(?:[^"\\]++|\\.|"(?!""))*+"{0,5}|"(?:[^"\\\n]++|\\.)*+"?|#[^\n]*+|'
    r"'''(?:[^']++|'(?!''))*+'{0,5}|'[^'\n]*+'?",
    re.DOTALL,
)


def parse_yaml(text: str) -> Any:
    """As JSON values. Raises `ValueError`, which quotes no line, as one may hold a secret."""
    import yaml

    if len(text) > MAX_YAML_CHARACTERS:
        raise ValueError(f"it is over the limit of {MAX_YAML_CHARACTERS:,} characters")
    try:
        written = ""
        for piece in json.JSONEncoder(default=str).iterencode(yaml.safe_load(text)):
            written += piece
            if len(written) > 10 * MAX_YAML_CHARACTERS:
                raise ValueError("its aliases make it too large")
            if "\\u0000" in piece.replace("\\\\", ""):  # JSON doubles a backslash that is text
                raise ValueError(
                    "it holds a zero byte. To write \\u0000 as text, use single quotes around it"
                )
        return json.loads(written)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        remedy = "Put quotes around text that has a brace or a colon"
        raise ValueError(f"{error.problem} (line {line}). {remedy}") from None
    except Exception as error:  # PyYAML's constructors raise from several families
        raise ValueError(str(error)[:200]) from None


def parse_toml(text: str) -> dict[str, Any]:
    """Raises `ValueError`. tomllib's time and memory grow with the square of a dotted key's length,
    so the punctuation outside strings is counted first."""
    bare = _STRING_OR_COMMENT.sub("", text)
    if bare.count(".") > MAX_DOTS:
        raise ValueError(f"it has over {MAX_DOTS:,} dots outside strings. Put text in quotes")
    if sum(map(bare.count, "=,[")) > MAX_VALUES:
        raise ValueError(f"it has over the limit of {MAX_VALUES:,} keys and values")
    return tomllib.loads(text)
