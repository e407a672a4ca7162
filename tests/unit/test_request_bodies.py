"""The one reader of requests."""

import pytest

from cases import CASES, SHOP, chat, parts, turn
from prefixstore.common.errors import PrefixStoreError
from prefixstore.prompts import routes
from prefixstore.prompts.files import read_prompts
from prefixstore.prompts.placeholders import first_placeholders
from prefixstore.prompts.prompt import make_prompt
from prefixstore.prompts.requests import read_request

LEFT_TO_THE_SERVER = {
    *("prompt", "chat_template", "suffix", "padding", "conversation", "add_special_tokens"),
    *routes._HISTORY_FIELDS,
}


def fixed(body):
    return make_prompt("p", body, "It").request()


@pytest.mark.parametrize("field", ["chat_template", "previous_response_id"])
def test_a_field_that_takes_the_tokens_from_elsewhere_is_refused_by_name(field):
    with pytest.raises(PrefixStoreError, match=field):
        read_request({"instructions": SHOP, field: "x"}, "It")


@pytest.mark.parametrize("body", [chat(SHOP), {"prompt": "x"}, {"system": "x"}, {"query": "q"}])
def test_an_unknown_field_is_kept_for_the_server_but_no_credential_is(body):
    added = {"context_management": {"edits": []}, "add_special_tokens": False}
    dropped = {"temperature": 0, "api_key": "k", "extra_headers": {"a": "b"}, "request_id": "1"}
    dropped |= {"extra_body": {"apiKeys": ["k"]}, "api_base": "https://u:pw@h", "jwt": "eyJh.b.c"}
    dropped |= {"litellm_metadata": [{"sent": "Bearer k"}], "customer": "ada@example.com"}
    assert fixed(body | added | dropped) == fixed(body) | added


@pytest.mark.parametrize("value", ["text", ["a", "b"], {"api-version": "1"}])
@pytest.mark.parametrize(
    ("body", "ignored"),
    [
        (chat(SHOP), ["prompt", "input", "query", "instruction", "instructions"]),
        ({"prompt": "x"}, ["input", "query", "instruction", "documents"]),
        ({"input": "x"}, ["query", "instruction", "items"]),
    ],
)
def test_another_routes_text_is_ignored_as_vllm_ignores_it(body, ignored, value):
    assert read_request(body | dict.fromkeys(ignored, value), "It") == body


@pytest.mark.parametrize("mark", ["cache_control", "prompt_cache_breakpoint"])
def test_a_cache_mark_ends_the_fixed_text(mark):
    blocks = parts(SHOP, "Account 7")
    blocks[0][mark] = {"type": "ephemeral"}
    found = fixed({"system": blocks, "messages": [turn("user", "Hi")]})
    assert [block["text"] for block in found["system"]] == [SHOP + "{{input}}"]
    assert found["messages"] == []


def test_of_several_inputs_what_they_share_is_fixed():
    assert fixed({"prompt": ["Q: one", "Q: two"]}) == {"prompt": "Q: {{input}}"}
    assert fixed({"input": [[1, 2, 3], [1, 2, 4]]}) == {"prompt_token_ids": [1, 2]}
    assert fixed({"text_1": "q", "text_2": ["a", "b"]}) == {"query": "q"}


def test_front_matter_is_refused_with_the_remedy():
    with pytest.raises(PrefixStoreError, match=r"front matter.*\.txt"):
        read_prompts([str(CASES / "prompts" / "front-matter.prompt")])


@pytest.mark.parametrize(
    "spelling",
    [
        "{{ a }}",
        "{{a.b}}",
        "{% if a %}",
        "{{#each a}}",
        "{a}",
        "{}",
        "{a!r:>5}",
        "$AB",
        "${a}",
        "%(a)s",
    ],
)
def test_a_placeholder_is_found_in_any_usual_spelling(spelling):
    assert min(each.at for each in first_placeholders(f"Cost $5, 9%. {spelling} end")) == 13


@pytest.mark.slow
def test_no_field_that_only_shapes_vllms_answer_is_stored_in_a_prompt():
    from vllm.entrypoints.pooling.embed.protocol import EmbeddingCompletionRequest
    from vllm.entrypoints.pooling.scoring.protocol import RerankRequest
    from vllm.entrypoints.scale_out.render import serving

    for kind, body in (
        (serving.ChatCompletionRequest, chat("x")),
        (serving.CompletionRequest, {"prompt": "x"}),
        (serving.ResponsesRequest, {"instructions": "x"}),
        (serving.AnthropicMessagesRequest, {"system": "x"}),
        (EmbeddingCompletionRequest, {"input": "x"}),
        (RerankRequest, {"query": "x"}),
    ):
        for name in kind.model_fields.keys() - LEFT_TO_THE_SERVER:
            assert not routes.other_fields({name: {}} | body), (kind, name)
