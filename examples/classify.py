"""Send each line of queries.txt to a vLLM server, behind the system prompt in intent.txt.

python examples/classify.py [URL]

If the server has an API key, set VLLM_API_KEY.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

HERE = Path(__file__).parent
URL = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000"


def ask(query: str) -> dict[str, Any]:
    system = {"role": "system", "content": (HERE / "intent.txt").read_text()}
    body = {"messages": [system, {"role": "user", "content": query}], "max_tokens": 1}
    headers = {"Content-Type": "application/json"}
    if key := os.environ.get("VLLM_API_KEY"):
        headers["Authorization"] = f"Bearer {key}"
    with urlopen(
        Request(f"{URL}/v1/chat/completions", json.dumps(body).encode(), headers)
    ) as reply:
        usage: dict[str, Any] = json.load(reply)["usage"]
    return usage


if __name__ == "__main__":
    try:
        usages = [ask(query) for query in (HERE / "queries.txt").read_text().splitlines()]
    except (OSError, ValueError) as error:
        sys.exit(f"{URL} gave no answer: {error}. Check the URL, and any key in VLLM_API_KEY.")
    sent = sum(each["prompt_tokens"] for each in usages)
    cached = sum((each["prompt_tokens_details"] or {}).get("cached_tokens", 0) for each in usages)
    print(f"{len(usages)} requests had {sent:,} prompt tokens, and {cached:,} of them were cached.")
