"""Reading a model's own chat template in the engine, which is not told of the front end's."""

from typing import Any

from prefixstore.common.log import log
from prefixstore.prompts.user_header import Message, user_header


def find_user_header(model_config: Any) -> list[int]:
    """The tokens that come just before a user's words, or none if they cannot be told."""
    try:
        header = _from_template(model_config)
    except Exception:  # no tokenizer, no template, or a template that refuses these turns
        header = []
    if not header:
        log.info(
            "prefixstore: the model's chat template does not show where a user's turn begins, so "
            "learned prefixes end on multiples of 16 tokens."
        )
    return header


def _from_template(model_config: Any) -> list[int]:
    from vllm.tokenizers import cached_tokenizer_from_config

    tokenizer = cached_tokenizer_from_config(model_config)

    def render(messages: list[Message]) -> list[int]:
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": False}
        return list(tokenizer.apply_chat_template(messages, **options))

    return user_header(render, {*tokenizer.all_special_ids, *tokenizer.get_added_vocab().values()})
