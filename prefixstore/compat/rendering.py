"""Turning a request body into tokens with vLLM's own code, in an API server."""

import inspect
from types import SimpleNamespace
from typing import Any

from pydantic import TypeAdapter

from prefixstore.common.errors import RefusedError
from prefixstore.compat.config import pools_every_token
from prefixstore.prompts.requests import as_sent
from prefixstore.prompts.routes import Body, Route

_RENDER_METHODS = {
    Route.CHAT: "render_chat_request",
    Route.COMPLETION: "render_completion_request",
    Route.MESSAGES: "render_messages_request",
    Route.RESPONSES: "render_responses_request",
}


class ServerRenderer:
    """The first steps of the server's own routes, which stop short of the engine."""

    def __init__(self, state: Any) -> None:
        self._state, self._model = state, state.vllm_config.model_config
        self.generates = self._model.runner_type == "generate"
        self.pools_every_token = pools_every_token(self._model)
        if not self.generates and state.engine_client is None:
            self._add_pooling()

    async def render(self, body: Body) -> list[int]:
        """Of the first sequence that the engine would get."""
        route, sent = as_sent(body, self.generates)
        if not self.generates:
            return await self._render_pooling(route, sent)
        method = getattr(self._state.serving_render, _RENDER_METHODS[route])
        kind = inspect.signature(method).parameters["request"].annotation
        result = await method(kind(**sent, model=self._state.openai_serving_models.model_name()))
        if error := getattr(result, "error", None):
            raise RefusedError(error.message, error.code, error.param)
        return list((result[0] if isinstance(result, list) else result).token_ids)

    async def _render_pooling(self, route: Route, sent: Body) -> list[int]:
        from vllm.entrypoints.pooling.classify.protocol import ClassificationRequest
        from vllm.entrypoints.pooling.embed.protocol import EmbeddingRequest
        from vllm.entrypoints.pooling.pooling.protocol import PoolingRequest
        from vllm.entrypoints.pooling.scoring.protocol import ScoreRequest

        state = self._state
        choices = [
            (state.serving_classification, ClassificationRequest),
            (state.serving_embedding, EmbeddingRequest),
            (state.serving_pooling, PoolingRequest),
        ]
        for serving, kind in (
            [(state.serving_scores, ScoreRequest)] if route is Route.SCORE else choices
        ):
            if serving is not None:
                request = TypeAdapter(kind).validate_python(sent)
                processor = serving.get_io_processor(request)
                context = await serving._init_ctx(processor, request)
                await serving._preprocessing(processor, context)
                return list(context.engine_inputs[0]["prompts"]["prompt_token_ids"])
        raise RefusedError(f"This model has no {route} route.")

    def _add_pooling(self) -> None:
        """`vllm launch render` has no engine, and so sets up no pooling routes."""
        from vllm.entrypoints.pooling.factories import init_pooling_state

        model, state = self._model, self._state
        classifies = model.convert_type == "classify" or "Classification" in model.architecture
        task = model.pooler_config.task or ("classify" if classifies else "embed")
        no_engine = SimpleNamespace(
            model_config=model,
            vllm_config=state.vllm_config,
            renderer=state.online_renderer.renderer,
        )
        init_pooling_state(no_engine, state, state.args, None, (task,))


def as_chat(body: Body) -> Body:
    """The chat request that vLLM makes of one for the Responses or the Messages route."""
    route, sent = as_sent(body, generates=True)
    if route is Route.CHAT:
        return body
    from vllm.entrypoints.scale_out.render import serving
    from vllm.renderers import online_renderer

    try:
        if route is Route.MESSAGES:
            request = serving.AnthropicMessagesRequest(**sent, model="model")
            chat = serving.AnthropicServingMessages.to_chat_completion_request(request)
            fields = {"messages", "tools", "chat_template_kwargs", "reasoning_effort"}
            converted = chat.model_dump(mode="json", include=fields)
        else:
            request = serving.ResponsesRequest(**sent)
            converted = {
                "messages": online_renderer.construct_input_messages(
                    request_instructions=request.instructions, request_input=request.input
                ),
                "tools": online_renderer.construct_tool_dicts(request.tools, request.tool_choice),
                "chat_template_kwargs": request.chat_template_kwargs,
                "reasoning_effort": request.reasoning and request.reasoning.effort,
            }
    except ValueError as error:
        raise RefusedError(" ".join(str(error).split())) from None
    return {name: value for name, value in converted.items() if value is not None}
