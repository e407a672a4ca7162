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


def post(route: str, body: dict[str, Any]) -> Any:
    headers = {"Content-Type": "application/json"}
    if key := os.environ.get("VLLM_API_KEY"):
        headers["Authorization"] = f"Bearer {key}"
    try:
        with urlopen(Request(URL + route, json.dumps(body).encode(), headers)) as reply:
            return json.load(reply)
    except (OSError, ValueError) as error:
        sys.exit(f"{URL}{route} failed: {error}. Check the URL, and any key in VLLM_API_KEY.")


def ask(query: str) -> Any:
    system = {"role": "system", "content": (HERE / "intent.txt").read_text()}
    body = {"messages": [system, {"role": "user", "content": query}], "max_tokens": 1}
    return post("/v1/chat/completions", body)["usage"]


if __name__ == "__main__":
    usages = [ask(query) for query in (HERE / "queries.txt").read_text().splitlines()]
    sent = sum(each["prompt_tokens"] for each in usages)
    cached = sum((each["prompt_tokens_details"] or {}).get("cached_tokens", 0) for each in usages)
    print(f"{len(usages)} requests had {sent:,} prompt tokens, and {cached:,} of them were cached.")
