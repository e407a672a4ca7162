"""What a request would hit, or why it would not."""

from dataclasses import dataclass, field
from typing import Any

from prefixstore import arguments
from prefixstore.build.frontend import Frontend
from prefixstore.control import presence
from prefixstore.prompts.boundary import PROBES, common_length
from prefixstore.prompts.prompt import Body, fixed_fields
from prefixstore.prompts.requests import text_before_media, unwrap
from prefixstore.runtime.catalog import Catalog, nearest_difference
from prefixstore.runtime.eligibility import ADVICE, Adapter, Miss, Traits
from prefixstore.runtime.listings import Reader, Update
from prefixstore.store.bindings import Engine, ranked_bindings
from prefixstore.store.records import Fingerprint, pack_tokens, unpack_tokens
from prefixstore.store.store import Store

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


@dataclass
class _View:
    """As much of an engine's catalog as bears on one request."""

    engine: Engine
    catalog: Catalog = field(default_factory=Catalog)
    stale: list[str] = field(default_factory=list)
    difference: str = ""
    has_adapters: bool = False


def explain(store: Store, frontend: Frontend, request: Any, where: str) -> Explanation:
    body = unwrap(request, where)
    tokens, first_media_token = _render(frontend, body, where)
    view = _view(store, pack_tokens(tokens))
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
    if view.stale:
        fix += f" Prompts with no state for this engine: {', '.join(view.stale)}."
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


def _view(store: Store, query: bytes) -> _View:
    with store.read() as txn:
        known = txn.fingerprints()
    if (fingerprint := _fingerprint(store, known)) is None:
        return _View(Engine(""))
    reader, others = Reader(store, fingerprint), set[str]()
    view = _View(reader.engine)
    for update in reader.updates(store.names()):
        for name, listing in update.listings.items():
            if listing is not None and not listing.states:
                view.stale += [name][: _STALE_NAMES - len(view.stale)]
                others.update(listing.other_engines)
        view.has_adapters |= any(state and state.adapter for state in update.states.values())
        view.catalog.apply(_bearing_on(query, update))
    view.difference = nearest_difference(fingerprint, (known[f] for f in others if f in known))
    return view


def _bearing_on(query: bytes, update: Update) -> Update:
    """Only the prompts with a prefix of the query, or with one that sorts next to it."""
    tokens = {state: stored.tokens for state, stored in update.states.items() if stored}
    before = max((each for each in tokens.values() if each <= query), default=None)
    after = min((each for each in tokens.values() if each > query), default=None)
    near = {s for s, each in tokens.items() if query.startswith(each) or each in (before, after)}
    kept = {name: each for name, each in update.listings.items() if each and near & {*each.states}}
    return Update({**kept}, update.states)


def _fingerprint(store: Store, known: dict[str, Fingerprint]) -> Fingerprint | None:
    """That of a running server, or else of the last build, or else of the newest state."""
    for server in presence.servers(store.folder):
        if server.fingerprint is not None:
            return server.fingerprint
    if (last := store.settings().fingerprint) in known or len(known) < 2:
        return known.get(last) or next(iter(known.values()), None)
    with store.long_read() as txn:
        newest = max(txn.bindings(), key=lambda binding: binding.created, default=None)
    return None if newest is None else known.get(newest.fingerprint)


def _adapter(store: Store, view: _View, model: object, offered: list[str]) -> str | Adapter:
    for prompt in store.prompts() if view.has_adapters else ():
        if prompt.adapter and prompt.adapter == model:
            with store.read() as txn:
                for ranked in ranked_bindings(txn, prompt, view.engine):
                    return ranked.binding.adapter
    modules = arguments.values(store.settings().vllm_args, "--lora-modules") or []
    is_adapter = model in offered + [module.partition("=")[0] for module in modules]
    return Adapter.WITHOUT_STATES if is_adapter else Adapter.NONE
