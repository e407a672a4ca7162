"""An offline `vllm.LLM` as a frontend."""

from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError
from vllm import PoolingParams, SamplingParams
from vllm.exceptions import VLLMError
from vllm.v1.engine.core_client import InprocClient

from prefixstore.build.frontend import Prefill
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

    def prefill(self, prefills: Sequence[Prefill]) -> None:
        prompts = [{"prompt_token_ids": each.tokens, "cache_salt": each.salt} for each in prefills]
        loras = [self._loras.get(each.adapter) for each in prefills]
        options = {"use_tqdm": False, "lora_request": loras if any(loras) else None}
        try:
            if self._llm.runner_type == "generate":
                self._llm.generate(prompts, SamplingParams(max_tokens=1, temperature=0), **options)
            else:
                task = self._llm.model_config.get_pooling_task(self._llm.supported_tasks)
                self._llm.encode(prompts, PoolingParams(), pooling_task=task, **options)
        except (ValueError, VLLMError) as error:
            raise PrefixStoreError(f"vLLM refused the request: {error}") from None
        # States are saved during later steps, and an engine in our process takes none by itself.
        engine = self._llm.llm_engine
        if isinstance(engine.engine_core, InprocClient):
            while engine.engine_core.engine_core.scheduler.has_finished_requests():
                engine.step()

    def adapters(self) -> list[str]:
        return list(self._loras)
