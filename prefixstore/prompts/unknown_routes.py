"""Refusing a body that is for none of vLLM's routes, though it has a field of one."""

import re

from prefixstore.common.errors import PrefixStoreError
from prefixstore.prompts.routes import Body, is_request

# A log may also hold a base URL or an application's own path, and those say nothing of the route.
_API_PATH = re.compile(r"(\A|//[^/]+)/(v\d\w*/|api/generate\Z)")
# Only a path's end is compared, because gateways put their own words before it.
_KNOWN_PATH = re.compile(
    r"(\A|/)(completions|responses|messages|embeddings|v2/embed|classify|pooling|score|rerank|"
    r"generative_scoring|systemone|decisions|inference/v1/generate|v2/chat|tokenize|invocations)"
    r"(/(batch|render|count_tokens))?\Z"
)
# A body is for one of these if it has the first field and any of the others.
_SIGNS = {
    "Gemini's generateContent": ("contents", "contents"),
    "Bedrock's Converse": ("messages", "inferenceConfig toolConfig"),
    "Ollama's /api/generate": ("prompt", "keep_alive"),
    "Cohere's /v1/chat": ("message", "preamble chat_history"),
    "Hugging Face's or Triton's inference servers": ("inputs", "inputs"),
    "Hugging Face's /rerank": ("query", "texts"),
    "SGLang's /generate": ("sampling_params", "text input_ids"),
    "Triton's /generate": ("text_input", "text_input"),
    "a route for infilling": ("input_prefix", "input_suffix"),
    "a route for speech": ("input", "voice"),
    "a route for making images": ("prompt", "negative_prompt"),
}
# Where each kind of system text has its turns.
_TURNS_FIELDS = {"system": "messages", "instructions": "input"}
_REMEDY = "Give the request that vLLM gets, such as one with a list of messages."


def check_path(url: str, body: Body, where: str) -> None:
    """A list of messages is a chat wherever it was sent."""
    if "messages" not in body and _API_PATH.search(url) and not _KNOWN_PATH.search(url):
        raise _unknown(where, f"it was sent to …{url[-60:]}")


def check_shape(body: Body, where: str) -> None:
    for api, (first, others) in _SIGNS.items():
        found = [name for name in others.split() if name in body]
        # One field alone is no sign beside the fields of a request that we know.
        if first in body and found and not (found == [first] and is_request(body)):
            fields = " and ".join(f'"{name}"' for name in dict.fromkeys([first, *found]))
            raise _unknown(where, f"with {fields}, it looks like one for {api}")
    turns = next((name for system, name in _TURNS_FIELDS.items() if system in body), None)
    if turns and body.keys().isdisjoint((turns, "messages")):
        for name in ("prompt", "input", "query"):
            if isinstance(body.get(name), str):
                raise _unknown(where, f'it has a text in "{name}", but no "{turns}"')


def _unknown(where: str, sign: str) -> PrefixStoreError:
    return PrefixStoreError(
        f"{where} is a body of a route that prefixstore does not know: {sign}. {_REMEDY}"
    )
