"""Refusing a body that is for none of vLLM's routes, though it has a field of one."""

import re

from prefixstore.common.errors import PrefixStoreError
from prefixstore.prompts.routes import (
    DOCUMENT_FIELDS,
    TEXT_FIELDS,
    Body,
    Route,
    is_request,
    is_secret,
    other_fields,
    route_of,
)

# Only a path's end is compared, because gateways put their own words before it.
_KNOWN_PATH = re.compile(
    r"(\A|/)(completions|responses|messages|embeddings|v2/embed|classify|pooling|score|rerank|"
    r"generative_scoring|systemone|decisions|inference/v1/generate|v2/chat|tokenize|invocations)"
    r"(/(batch|render|count_tokens))?\Z"
)
# A body is for one of these if it has the first field and any of the others.
_SIGNS = {
    "Gemini's generateContent": ("contents", "contents"),
    "Bedrock's Converse": ("messages", "inferenceConfig toolConfig modelId"),
    "Ollama's /api/generate": ("prompt", "options keep_alive"),
    "Cohere's /v1/chat": ("message", "preamble chat_history"),
    "Hugging Face's inference servers": ("inputs", "inputs"),
    "Hugging Face's /rerank": ("query", "texts"),
    "SGLang's /generate": ("sampling_params", "text input_ids"),
    "Triton's /generate": ("text_input", "text_input"),
    "a route for infilling": ("input_prefix", "input_suffix"),
    "a route for speech": ("input", "voice"),
    "a route for transcripts": ("file", "prompt language"),
    "a route for making images": ("prompt", "size quality negative_prompt"),
}
# Without one of these, a request has only the start of what its route needs.
_ASKING_FIELDS = {
    Route.MESSAGES: ("messages",),
    Route.RESPONSES: ("input",),
    Route.SCORE: DOCUMENT_FIELDS,
}
_OTHER_TEXTS = {
    Route.MESSAGES: ("prompt", "user", "input", "query"),
    Route.RESPONSES: ("prompt", "query"),
}
_PROSE = re.compile(r"\w\s+\S+\s+\w|\{")
_REMEDY = "Give the request that vLLM gets, such as one with a list of messages."


def check_path(url: str, where: str) -> None:
    if url and not _KNOWN_PATH.search(url):
        raise _unknown(where, f"it was sent to …{url[-60:]}")


def check_shape(body: Body, where: str) -> None:
    for api, (first, others) in _SIGNS.items():
        found = [name for name in others.split() if name in body]
        # One field alone is no sign beside the fields of a request that we know.
        if first in body and found and not (found == [first] and is_request(body)):
            raise _unknown(where, f'with "{found[0]}", it looks like one for {api}')
    if not is_request(body):
        return
    needed = _ASKING_FIELDS.get(route_of(body), ())
    if needed and body.keys().isdisjoint(needed) and (name := _unread_text(body)):
        raise _unknown(where, f'it has a text in "{name[:40]}", but no "{needed[0]}"')


def _unread_text(body: Body) -> str | None:
    """A field whose words would be lost if the body were taken for its likeliest route's."""
    for name in _OTHER_TEXTS.get(route_of(body), ()):
        if isinstance(body.get(name), str):
            return name
    texts = (
        name
        for name, value in other_fields(body).items()
        if isinstance(value, str) and name not in TEXT_FIELDS and not is_secret(name)
    )
    return next((name for name in texts if _PROSE.search(body[name][:1000])), None)


def _unknown(where: str, sign: str) -> PrefixStoreError:
    return PrefixStoreError(
        f"{where} is a body of a route that prefixstore does not know: {sign}. {_REMEDY}"
    )
