"""An offline `vllm.LLM` as a frontend."""

from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError
from vllm import PoolingParams, SamplingParams
from vllm.exceptions import VLLMError
from vllm.v1.engine.core_client import InprocClient

from prefixstore.build.frontend import Prefill
from prefixstore.compat.rendering import pools_every_token, render_offline
from prefixstore.errors import RefusedError
from prefixstore.prompts.requests import rendered_fields
from prefixstore.prompts.routes import Body


class OfflineFrontend:
    def __init__(self, llm: Any, lora_requests: Sequence[Any] = ()) -> None:
        self._llm = llm
        self._loras = {request.lora_name: request for request in lora_requests}

    @property
    def pools_every_token(self) -> bool:
        return pools_every_token(self._llm.model_config)

    def render(self, body: Body) -> list[int]:
        try:
            return render_offline(self._llm, rendered_fields(body))
        except (ValueError, VLLMError, TemplateError) as error:
            raise RefusedError(str(error)) from None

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
            raise RefusedError(str(error)) from None
        # States are saved during later steps, and an engine in our process takes none by itself.
        engine = self._llm.llm_engine
        if isinstance(engine.engine_core, InprocClient):
            while engine.engine_core.engine_core.scheduler.has_finished_requests():
                engine.step()

    def adapters(self) -> list[str]:
        return list(self._loras)
