"""Made-up prompts, requests and logs, in the shapes that real clients use."""

import json
from pathlib import Path

from miniatures import TEMPLATE

CASES = Path(__file__).parent / "fixtures" / "cases"
SHOP = (CASES / "prompts" / "shop.txt").read_text().rstrip()
QUESTION = "Can I come in on Tuesday?"
SCHEMA = {"type": "object", "properties": {"ticket": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "find_job", "parameters": SCHEMA}}]
# Like Qwen3.8's, it writes the reasoning effort ahead of the system text.
THINKING_FIRST = "{% if enable_thinking is not false %}Effort: high.\n{% endif %}" + TEMPLATE
TOOLS_AFTER = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% if loop.first and tools %}\nTools: {{ tools | tojson }}{% endif %}"
    "{% if loop.first and thinking %}\nThink first.{% endif %}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)


def request(name):
    return json.loads((CASES / "requests" / f"{name}.json").read_text())


def turn(role, content):
    return {"role": role, "content": content}


def parts(*texts, kind="text"):
    return [{"type": kind, "text": text} for text in texts]


def chat(system, user=QUESTION, **fields):
    return {"messages": [turn("system", system), turn("user", user)]} | fields
