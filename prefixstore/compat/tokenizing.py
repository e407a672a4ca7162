"""vLLM's Hugging Face renderer, but reusing the tokens of text that recurs."""

from contextlib import suppress
from contextvars import ContextVar
from typing import Any

import tokenizers
from vllm.renderers.hf import HfRenderer

from prefixstore.compat.config import connector_options
from prefixstore.prompts.segments import Segments

# vLLM adds the salt to a prompt only after tokenising. Where it is not known, nothing is reused.
_SALT: ContextVar[str | None] = ContextVar("prefixstore_salt", default=None)
_SALT_KEY = "prefixstore_salt"
_PLAIN_MODULES = ("transformers.tokenization_utils", "vllm.tokenizers.hf")


class Reuse:
    """What `tokenizer(text, ...)["input_ids"]` gives, wherever that can be shown."""

    def __init__(self, tokenizer: Any) -> None:
        self._segments: Segments | None = None
        backend: Any = getattr(tokenizer, "backend_tokenizer", None)
        own_code = (
            not kind.__module__.startswith(_PLAIN_MODULES)
            for kind in type(tokenizer).__mro__
            if {"__call__", "_encode_plus"} & vars(kind).keys()
        )
        if type(backend) is not tokenizers.Tokenizer or any(own_code):
            return
        added = backend.get_added_tokens_decoder().values()
        markers = [t.content for t in added if t.special and not (t.normalized or t.single_word)]
        if markers and not getattr(backend.model, "dropout", None):

            def encode(text: str) -> list[int]:
                return list(tokenizer(text, add_special_tokens=False)["input_ids"])

            inner, whole = encode("a 1"), tokenizer("a 1")["input_ids"]
            starts = [at for at in range(len(whole)) if whole[at : at + len(inner)] == inner]
            # With split_special_tokens, for one, a marker is ordinary text and splits nothing.
            markers = [each for each in markers if encode(each) == [backend.token_to_id(each)]]
            if markers and len(starts) == 1:
                self._around = whole[: starts[0]], whole[starts[0] + len(inner) :]
                self._segments = Segments(markers, [each.content for each in added], encode)

    def tokens(self, text: str, salt: str, options: dict[str, Any]) -> list[int] | None:
        known = options.keys() <= {"add_special_tokens", "truncation", "max_length"}
        if not (known and self._segments and (ids := self._segments.tokens(text, salt))):
            return None
        if options.get("add_special_tokens", True):
            ids[:0] = self._around[0]
            ids += self._around[1]
        is_cut = options.get("truncation") and len(ids) > (options.get("max_length") or 0)
        return None if is_cut else ids


class ReusingRenderer(HfRenderer):
    def __init__(self, config: Any, tokenizer: Any) -> None:
        super().__init__(config, tokenizer)
        self._reuse = Reuse(self.tokenizer if connector_options(config) else None)

    def render_chat(self, *args: Any, **kwargs: Any) -> Any:
        with _Salted(kwargs):
            return super().render_chat(*args, **kwargs)

    def render_cmpl(self, *args: Any, **kwargs: Any) -> Any:
        with _Salted(kwargs):
            return super().render_cmpl(*args, **kwargs)

    async def render_chat_async(self, *args: Any, **kwargs: Any) -> Any:
        with _Salted(kwargs):
            return await super().render_chat_async(*args, **kwargs)

    async def render_cmpl_async(self, *args: Any, **kwargs: Any) -> Any:
        with _Salted(kwargs):
            return await super().render_cmpl_async(*args, **kwargs)

    async def _tokenize_singleton_prompt_async(self, prompt: Any, params: Any) -> Any:
        """The work is done on another thread, which has no context."""
        if "prompt_token_ids" not in prompt and "prompt_embeds" not in prompt:
            prompt = prompt | {_SALT_KEY: _SALT.get()}
        return await super()._tokenize_singleton_prompt_async(prompt, params)

    def _tokenize_prompt(self, prompt: Any, params: Any) -> Any:
        salt = prompt.pop(_SALT_KEY, _SALT.get())
        # With either of these, vLLM wants more of the tokenizer than ids.
        if not (
            salt is None
            or params.needs_detokenization
            or getattr(params, "return_token_offsets", False)
        ):
            text, options = prompt["prompt"], params.get_encode_kwargs()
            if ids := self._reuse.tokens(text, prompt.get("cache_salt") or salt, options):
                return prompt | {"prompt_token_ids": ids}
        return super()._tokenize_prompt(prompt, params)


class _Salted:
    def __init__(self, arguments: dict[str, Any]) -> None:
        self._salt = (arguments.get("prompt_extras") or {}).get("cache_salt") or ""

    def __enter__(self) -> None:
        self._token = _SALT.set(self._salt)

    def __exit__(self, *exception: object) -> None:
        with suppress(ValueError):  # a cancelled request may be finalised in another context
            _SALT.reset(self._token)
