"""An offline `vllm.LLM` as a frontend."""

from collections.abc import Sequence
from typing import Any, Self

from jinja2 import TemplateError
from vllm import PoolingParams, SamplingParams
from vllm.exceptions import VLLMError

from prefixstore.client.frontends.frontend import TOP_TOKENS, Prefill, Scores, pooled_scores
from prefixstore.common.errors import RefusedError
from prefixstore.compat.config import pools_every_token
from prefixstore.compat.llm import finish_saving, render_offline
from prefixstore.prompts.requests import rendered_fields
from prefixstore.prompts.routes import Body


class OfflineFrontend:
    is_rust = False

    def __init__(self, llm: Any, lora_requests: Sequence[Any] = ()) -> None:
        self._llm = llm
        self._loras = {request.lora_name: request for request in lora_requests}

    @property
    def pools_every_token(self) -> bool:
        return pools_every_token(self._llm.model_config)

    def aimed_at(self, rank: int) -> Self:
        """An `LLM` has one engine."""
        return self

    def render(self, body: Body) -> list[int]:
        try:
            return render_offline(self._llm, rendered_fields(body))
        except (ValueError, VLLMError, TemplateError) as error:
            raise RefusedError(str(error), parameter=getattr(error, "parameter", None)) from None

    def decode(self, tokens: list[int]) -> str:
        return str(self._llm.get_tokenizer().decode(tokens))

    def prefill(self, prefills: Sequence[Prefill]) -> None:
        self._run(prefills, None)

    def scores(self, prefills: Sequence[Prefill]) -> list[Scores]:
        outputs = self._run(prefills, TOP_TOKENS)
        if self._llm.runner_type != "generate":
            return [pooled_scores(each.outputs.data.flatten().tolist()) for each in outputs]
        steps = (each.outputs[0].logprobs[0] for each in outputs)
        return [{str(token): found.logprob for token, found in step.items()} for step in steps]

    def _run(self, prefills: Sequence[Prefill], logprobs: int | None) -> Any:
        prompts = [{"prompt_token_ids": each.tokens, "cache_salt": each.salt} for each in prefills]
        loras = [self._loras.get(each.adapter) for each in prefills]
        options = {"use_tqdm": False, "lora_request": loras if any(loras) else None}
        try:
            if self._llm.runner_type == "generate":
                sampling = SamplingParams(max_tokens=1, temperature=0, logprobs=logprobs)
                outputs = self._llm.generate(prompts, sampling, **options)
            else:
                pooling = PoolingParams(use_activation=False) if logprobs else PoolingParams()
                task = self._llm.model_config.get_pooling_task(self._llm.supported_tasks)
                outputs = self._llm.encode(prompts, pooling, pooling_task=task, **options)
        except (ValueError, VLLMError) as error:
            raise RefusedError(str(error)) from None
        finish_saving(self._llm)
        return outputs

    def adapters(self) -> list[str]:
        return list(self._loras)
