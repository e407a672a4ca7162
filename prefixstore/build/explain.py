"""What a request would hit, or why it would not."""

from dataclasses import dataclass
from typing import Any

from prefixstore import arguments
from prefixstore.build.frontend import Frontend
from prefixstore.build.nearby import Nearby, find_nearby
from prefixstore.prompts.boundary import PROBES, common_length
from prefixstore.prompts.prompt import Body, fixed_fields
from prefixstore.prompts.requests import text_before_media, unwrap
from prefixstore.runtime.eligibility import ADVICE, Adapter, Miss, Traits
from prefixstore.store.records import pack_tokens, unpack_tokens
from prefixstore.store.store import Store
from prefixstore.store.transaction import Transaction

CONTEXT_TOKENS = 8
_STALE_NAMES = 5


@dataclass(frozen=True)
class Difference:
    """Where a request leaves the nearest prefix."""

    token: int
    """How many tokens agree."""
    before: str
    expected: str
    got: str


@dataclass(frozen=True)
class Explanation:
    hit: bool
    request_tokens: int
    prompt: str | None = None
    """The prompt that is hit, or else the nearest one."""
    tokens_saved: int = 0
    reason: str | None = None
    fix: str | None = None
    difference: Difference | None = None


def explain(store: Store, frontend: Frontend, request: Any, where: str) -> Explanation:
    body = unwrap(request, where)
    tokens, first_media_token = _render(frontend, body, where)
    view = find_nearby(store, [pack_tokens(tokens)])
    catalog = view.catalog
    traits = Traits(
        salt=str(body.get("cache_salt") or ""),
        adapter=_adapter(store, view, body.get("model"), frontend.adapters()),
        embeddings=body.get("prompt_embeds") is not None,
        first_media_token=first_media_token,
        prompt_logprobs=body.get("prompt_logprobs") is not None
        or bool(body.get("echo") and body.get("logprobs") not in (None, False)),
    )
    found = catalog.lookup(tokens, len(tokens), traits)
    if not isinstance(found, Miss):
        return Explanation(True, len(tokens), found[0].name, found[0].length)

    nearby = [(entry.name, unpack_tokens(entry.tokens)) for entry in catalog.nearest(tokens)]
    name, prefix = max(nearby, key=lambda each: common_length(each[1], tokens), default=(None, []))
    difference = None
    if prefix and found in (Miss.NO_MATCH, Miss.NEAR_MISS):
        at = common_length(prefix, tokens)
        if first_media_token is not None and at >= first_media_token:
            found = Miss.MEDIA
        else:
            difference = Difference(
                at,
                frontend.decode(tokens[max(0, at - CONTEXT_TOKENS) : at]),
                frontend.decode(prefix[at : at + CONTEXT_TOKENS]),
                frontend.decode(tokens[at : at + CONTEXT_TOKENS]),
            )
    fix = ADVICE[found]
    if stale := [name for name in store.names() if name not in view.built][:_STALE_NAMES]:
        fix += f" Prompts with no state for this engine: {', '.join(stale)}."
    if view.difference:
        fix += f" Their states were made for an engine that differs in {view.difference}."
    return Explanation(False, len(tokens), name, 0, found.value, fix, difference)


def _render(frontend: Frontend, body: Body, where: str) -> tuple[list[int], int | None]:
    """The request's tokens and where its media starts. Media is never fetched."""
    if body.get("prompt_embeds") is not None:
        return [], None
    renders = []
    for probe in PROBES[:2]:
        text_only, has_media = text_before_media(body, probe)
        fields = fixed_fields(text_only, where)
        renders.append(fields.get("prompt_token_ids") or frontend.render(fields))
        if not has_media:
            return renders[0], None
    return renders[0], common_length(*renders)


def _adapter(store: Store, view: Nearby, model: object, offered: list[str]) -> str | Adapter:
    for prompts in store.in_batches(list(view.adapters), Transaction.prompts):
        for prompt in prompts:
            if prompt.adapter == model:
                return view.adapters[prompt.name]
    modules = arguments.values(store.settings().vllm_args, "--lora-modules") or []
    is_adapter = model in offered + [module.partition("=")[0] for module in modules]
    return Adapter.WITHOUT_STATES if is_adapter else Adapter.NONE
