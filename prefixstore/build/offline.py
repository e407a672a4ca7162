"""An offline `vllm.LLM` as a frontend."""

from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError
from vllm import PoolingParams, SamplingParams
from vllm.exceptions import VLLMError

from prefixstore.control.tickets import cold_salt
from prefixstore.errors import PrefixStoreError
from prefixstore.prompts.prompt import Body

_CHAT_OPTIONS = ("tools", "chat_template_kwargs")


class OfflineFrontend:
    def __init__(self, llm: Any, lora_requests: Sequence[Any] = ()) -> None:
        self._llm = llm
        self._loras = {request.lora_name: request for request in lora_requests}

    def render(self, body: Body) -> list[int]:
        # These are the first steps of `LLM.chat` and `LLM.generate`, which have no public name.
        try:
            if "messages" in body:
                options = {key: body[key] for key in _CHAT_OPTIONS if key in body}
                (rendered,) = self._llm._preprocess_chat([body["messages"]], **options)
            else:
                (rendered,) = self._llm._preprocess_cmpl([body["prompt"]])
        except (ValueError, VLLMError, TemplateError) as error:
            raise PrefixStoreError(f"vLLM refused the request: {error}") from None
        return [int(token) for token in rendered["prompt_token_ids"]]

    def decode(self, tokens: list[int]) -> str:
        return str(self._llm.get_tokenizer().decode(tokens))

    def prefill(self, tokens: list[int], salt: str, adapter: str) -> None:
        self._run(tokens, salt, adapter)
        if self._llm.llm_engine.vllm_config.speculative_config is not None:
            # With a drafter, a step's report leaves with the next step, so there must be one.
            self._run(tokens[:1], cold_salt(), adapter)

    def adapters(self) -> list[str]:
        return list(self._loras)

    def _run(self, tokens: list[int], salt: str, adapter: str) -> None:
        prompt = {"prompt_token_ids": tokens, "cache_salt": salt}
        options = {"use_tqdm": False, "lora_request": self._loras.get(adapter)}
        try:
            if self._llm.runner_type == "generate":
                self._llm.generate(prompt, SamplingParams(max_tokens=1, temperature=0), **options)
            else:
                task = self._llm.model_config.get_pooling_task(self._llm.supported_tasks)
                self._llm.encode(prompt, PoolingParams(), pooling_task=task, **options)
        except (ValueError, VLLMError) as error:
            raise PrefixStoreError(f"vLLM refused the request: {error}") from None
