"""Which of vLLM's routes a request body is for, and what each of its fields does to its tokens."""

import re
from enum import StrEnum
from typing import Any

from prefixstore.common.errors import PrefixStoreError

Body = dict[str, Any]


class Route(StrEnum):
    CHAT = "/v1/chat/completions"
    COMPLETION = "/v1/completions"
    RESPONSES = "/v1/responses"
    MESSAGES = "/v1/messages"
    INPUT = "/pooling"
    """A bare `input`: classify or embeddings, or Responses on a model that generates."""
    SCORE = "/score"


# The names that score and rerank accept for their two texts.
QUERY_FIELDS = ("query", "queries", "text_1", "data_1")
DOCUMENT_FIELDS = ("documents", "items", "text_2", "data_2")

# The fields that decide a request's leading tokens, in the order that prompts store them.
LEADING_FIELDS = {
    Route.CHAT: (
        *("messages", "tools", "tool_choice", "documents", "chat_template_kwargs"),
        *("reasoning_effort", "response_format", "add_special_tokens"),
    ),
    Route.COMPLETION: ("prompt", "prompt_token_ids", "add_special_tokens"),
    Route.RESPONSES: (
        *("instructions", "input", "tools", "tool_choice", "chat_template_kwargs", "reasoning"),
    ),
    Route.MESSAGES: (
        *("system", "messages", "tools", "tool_choice", "chat_template_kwargs", "thinking"),
        "output_config",
    ),
    Route.INPUT: ("input", "add_special_tokens"),
    Route.SCORE: ("instruction", *QUERY_FIELDS, *DOCUMENT_FIELDS, "chat_template_kwargs"),
}
TEXT_FIELDS = ("messages", "system", "instructions", "input", "prompt", "prompt_token_ids", "query")
# These cut a long request short, or change its end. `explain` honours them; a prompt has no use for
# them.
TRUNCATING_FIELDS = (
    *("truncate_prompt_tokens", "truncation_side", "truncation"),
    *("max_tokens_per_query", "max_tokens_per_doc"),
)
ENDING_FIELDS = ("add_generation_prompt", "continue_final_message")
LENGTH_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
# These decide only the answer, so a prompt does not store them. A test checks them with vLLM.
_INERT_FIELDS = """
    allowed_token_ids audio background bad_words best_of cache_control cache_salt dimensions
    ec_transfer_params echo embed_dtype enable_response_messages encoding_format endianness
    frequency_penalty guided_choice guided_grammar guided_json guided_regex ignore_eos include
    include_reasoning include_stop_str_in_output kv_transfer_params length_penalty logit_bias
    logprob_token_ids logprobs max_tool_calls media_io_kwargs metadata min_p min_tokens mm_payload
    mm_processor_kwargs modalities model n parallel_tool_calls prediction presence_penalty priority
    prompt_cache_key prompt_cache_options prompt_cache_retention prompt_embeds prompt_logprobs
    repetition_detection repetition_penalty response_format return_documents return_mm_kwargs
    return_prompt_text return_token_ids return_token_offsets return_tokens_as_token_ids
    return_weight_versions routed_experts_prompt_start safety_identifier seed service_tier
    skip_special_tokens spaces_between_special_tokens stop stop_sequences stop_token_ids store
    stream stream_interval stream_options structured_outputs task temperature text
    thinking_token_budget top_k top_logprobs top_n top_p use_activation use_beam_search user
    verbosity vllm_xargs watermarking
"""
_UNDERSTOOD = {*_INERT_FIELDS.split(), *TRUNCATING_FIELDS, *ENDING_FIELDS, *LENGTH_FIELDS}
# What people add to a saved request for themselves.
_REMARK = re.compile(
    r"[_$#/].*|x[-_].*|.*_(id|at|by)|id|name|title|description|comments?|notes?|version|tags|"
    r"labels?|author|owner|created|date|time|timestamp|ts",
    re.IGNORECASE | re.DOTALL,
)
_SECRET = re.compile(r"keys?\Z|token\Z|secret|passw|credential|auth|header|cookie", re.IGNORECASE)
_KEYWORD = re.compile(r"[a-z]{1,16}(_[a-z0-9]{1,16})*")
_HISTORY_FIELDS = ("previous_response_id", "previous_input_messages")
_RESPONSES_SIGNS = {"max_output_tokens", "reasoning", "tools", "text", "truncation"}
_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "redacted_thinking", "image", "document")


def is_request(value: Any) -> bool:
    return isinstance(value, dict) and bool(
        value.keys() & {*TEXT_FIELDS, *QUERY_FIELDS, "prompt_embeds"}
    )


def route_of(body: Body) -> Route:
    if "messages" in body or "system" in body:
        return Route.MESSAGES if _is_anthropic(body) else Route.CHAT
    if "instructions" in body or objects_in(body.get("input")):
        return Route.RESPONSES
    if body.keys() & {"prompt", "prompt_token_ids", "prompt_embeds"}:
        return Route.COMPLETION
    if "input" in body:
        return Route.RESPONSES if body.keys() & _RESPONSES_SIGNS else Route.INPUT
    return Route.SCORE


def other_fields(body: Body) -> Body:
    """Those that we know nothing of. They go to the server, which ignores most of them."""
    known = _UNDERSTOOD.union(LEADING_FIELDS[route_of(body)])
    return {
        name: value
        for name, value in body.items()
        if not (name in known or _REMARK.fullmatch(name))
    }


def is_plain_option(name: str, value: Any) -> bool:
    """Whether a field holds only numbers, switches and keywords, under harmless names.

    Gateways add credentials and their users' details to a request, and a prompt may be pushed.
    """
    if _SECRET.search(name):
        return False
    if isinstance(value, dict):
        return all(is_plain_option(*each) for each in value.items())
    if isinstance(value, list):
        return all(is_plain_option(name, each) for each in value)
    return not isinstance(value, str) or bool(_KEYWORD.fullmatch(value))


def without_other_routes_texts(body: Body) -> Body:
    """The server ignores a chat request's "query", say, so it must not be read as a text."""
    texts = {*TEXT_FIELDS, "instruction", *QUERY_FIELDS, *DOCUMENT_FIELDS}
    ignored = texts.difference(LEADING_FIELDS[route_of(body)])
    return {name: value for name, value in body.items() if name not in ignored}


def check_fields(body: Body, where: str) -> None:
    """Refuse a field that takes the request's tokens from somewhere else."""
    has_template = bool(body.get("chat_template"))
    for outer in ("chat_template_kwargs", "kv_transfer_params"):
        if not isinstance(inner := body.get(outer) or {}, dict):
            raise PrefixStoreError(f'"{outer}" in {where} must be a JSON object.')
        if "prompt_token_ids" in inner:
            raise PrefixStoreError(f'{where} has its tokens in "{outer}". Give them as "prompt".')
        has_template = has_template or "chat_template" in inner
    if has_template:
        raise PrefixStoreError(
            f'{where} has its own "chat_template". Pass that to vLLM with --chat-template instead.'
        )
    for name in _HISTORY_FIELDS:
        if body.get(name) and route_of(body) in (Route.RESPONSES, Route.INPUT):
            raise PrefixStoreError(
                f'{where} has "{name}", so part of it is only in the server. Send the conversation '
                "itself in its place."
            )


def objects_in(value: Any) -> list[Body]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def _is_anthropic(body: Body) -> bool:
    messages, choice = objects_in(body.get("messages")), body.get("tool_choice")
    if body.get("system") is not None or any(
        "input_schema" in t for t in objects_in(body.get("tools"))
    ):
        return True
    if any(
        p.get("type") in _ANTHROPIC_BLOCKS for m in messages for p in objects_in(m.get("content"))
    ):
        return True
    could_be = all(m.get("role") in ("user", "assistant") for m in messages) and not body.get(
        "tools"
    )
    named = isinstance(choice, dict) and choice.get("type") in ("auto", "any", "tool", "none")
    return could_be and (named or bool(body.get("thinking") or body.get("output_config")))
