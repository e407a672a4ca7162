"""The parts of an offline `LLM` that have no public name."""

from typing import Any

from prefixstore.common.errors import RefusedError
from prefixstore.compat.rendering import as_chat
from prefixstore.prompts.requests import template_options
from prefixstore.prompts.routes import Body, Route, route_of


def render_offline(llm: Any, body: Body) -> list[int]:
    """The first steps of `LLM.chat`, `generate`, `encode` and `score`, which are private."""
    route, generates = route_of(body), llm.runner_type == "generate"
    names = ("truncate_prompt_tokens", "truncation_side", "add_special_tokens")
    cutting: Body = {name: body[name] for name in names if name in body}
    if route is Route.SCORE:
        rendered = _render_pair(llm, body, cutting)
    elif route is Route.COMPLETION or (route is Route.INPUT and not generates):
        given = body.get("prompt_token_ids") or body.get("prompt") or body["input"]
        prompt = given if isinstance(given, str) else {"prompt_token_ids": given}
        (rendered,) = llm._preprocess_cmpl([prompt], cutting)
    else:
        chat = as_chat(body)
        (rendered,) = llm._preprocess_chat(
            [chat["messages"]], tokenization_kwargs=cutting, **template_options(chat)
        )
    return [int(token) for token in rendered["prompt_token_ids"]]


def _render_pair(llm: Any, body: Body, cutting: Body) -> Any:
    from vllm import PoolingParams
    from vllm.entrypoints.pooling.offline import OfflineScoringInputsContext

    processors = getattr(llm, "pooling_io_processors", {})
    if (processor := processors.get("cross-encoder") or processors.get("bi-encoder")) is None:
        raise RefusedError("This model cannot score or rerank.")
    options = body.get("chat_template_kwargs") or {}
    options = options | {k: body[k] for k in ("instruction",) if k in body}
    context = OfflineScoringInputsContext(
        pooling_task=processor.pooling_task,
        scoring_data=processor.valid_inputs(body["query"], body.get("documents") or [" "]),
        pooling_params=PoolingParams(
            task=processor.pooling_task, extra_kwargs={"chat_template_kwargs": options}
        ),
        tokenization_kwargs=cutting,
        lora_request=None,
        chat_template=llm.chat_template,
        priorities=None,
    )
    requests, _ = processor.get_request_factory_offline(context)
    return processor.render(next(requests()))["prompts"]


def finish_saving(llm: Any) -> None:
    """Saves are reported in later steps, and an engine in our process takes none by itself."""
    engine = llm.llm_engine
    if (core := getattr(engine.engine_core, "engine_core", None)) is not None:
        while core.scheduler.has_requests() and not core.scheduler.has_unfinished_requests():
            engine.step()
