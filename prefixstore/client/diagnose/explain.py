"""What a request would hit, or why it would not."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from prefixstore.client.diagnose.advice import advise
from prefixstore.client.diagnose.related import Nearby, find_nearby, likeness
from prefixstore.client.frontends.frontend import Frontend
from prefixstore.client.frontends.live_engine import AdapterInDoubtError, find_engine
from prefixstore.client.learned_prefixes import learned_states
from prefixstore.common import arguments
from prefixstore.common.errors import PrefixStoreError
from prefixstore.engine.eligibility import ADVICE, Adapter, Miss, Traits, bar, refusal
from prefixstore.engine.learning.choosing import MIN_TOKENS
from prefixstore.engine.states.catalog import NEAR_TOKENS, Entry, schedulable
from prefixstore.prompts.boundary import PROBES
from prefixstore.prompts.passages import text_before_media
from prefixstore.prompts.requests import MAX_INPUTS, each_input, read_request, wants_prompt_logprobs
from prefixstore.prompts.routes import Body
from prefixstore.prompts.starts import common_length
from prefixstore.protocol.caching import NO_CACHING
from prefixstore.protocol.channel import engines_on, sockets_on
from prefixstore.protocol.media import Media
from prefixstore.protocol.messages import GetStatus, ListPrepared, Prepared, Status
from prefixstore.protocol.tickets import EngineFacts
from prefixstore.store.records import TOKEN_BYTES, digest, pack_tokens, unpack_tokens
from prefixstore.store.store import Store
from prefixstore.store.transaction import Transaction

CONTEXT_TOKENS = 8
_STALE_NAMES = 5
_NOT_LEARNED = (
    "The server has learned no start of this request yet. It learns one of at least "
    f"{MIN_TOKENS} tokens when two requests begin with it."
)
# A template writes at most about this many before an image's own tokens.
_OPENING_TOKENS = 2
_MAY_OPEN_MEDIA = (
    "The request agrees with the prompt up to its image, and the prompt goes on with {!r}. If the "
    "model's template opens an image with that, the request hits after all. `explain` cannot tell, "
    "as it fetches no media."
)
_MEDIA_UNSEEN = (
    "This covers only the text before the request's first image or other media, as `explain` "
    "fetches none. The server may also have learned a longer prefix that holds the image. To see, "
    "send the request and read its cached_tokens."
)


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
    """Of several inputs: the sums of their tokens, and otherwise the first that misses."""

    hit: bool
    request_tokens: int
    prompt: str | None = None
    """The prompt that is hit, or else the nearest one."""
    tokens_saved: int = 0
    """Beyond `stock_tokens`."""
    reason: str | None = None
    fix: str | None = None
    difference: Difference | None = None
    """Also given for a hit that ends well short of its prompt."""
    stock_tokens: int = 0
    """The hit's tokens that vLLM's own blocks could hold without us."""
    note: str | None = None
    """What could not be known."""


def explain(
    store: Store,
    frontend: Frontend,
    request: Any,
    where: str,
    absent_adapters: Mapping[str, str] | None = None,
) -> Explanation:
    """A frontend with no engine needs `absent_adapters`: the digests, where known, of those that
    an engine would have."""
    body = read_request(request, where)
    if len(inputs := each_input(body)) > MAX_INPUTS:
        raise PrefixStoreError(f"{where} has over {MAX_INPUTS:,} inputs. Give some of them.")
    rendered = [_render(frontend, each) for each in inputs]
    facts = next((each.facts for each in engines_on(store.folder).values()), None)
    queries = [pack_tokens(tokens) for _, tokens, _ in rendered]
    view = find_nearby(store, queries, facts.fingerprint if facts else None)
    traits = Traits(
        salt=str(body.get("cache_salt") or ""),
        adapter=_adapter(store, view, frontend, str(body.get("model")), absent_adapters),
        embeddings="prompt_embeds" in body,
        prompt_logprobs=wants_prompt_logprobs(body),
        pools_every_token=frontend.pools_every_token
        or bool(facts and facts.pools_every_token)
        or str(body.get("task")).startswith("token_"),
    )
    learned = _learned(store, traits, str(body.get("model")))
    in_memory = [] if bar(traits) else [*(learned or ()), *_prepared(store, traits)]
    found: list[list[Entry] | Miss] = []
    for _, tokens, media in rendered:
        with_media = msgspec.structs.replace(
            traits, media=() if media is None else (Media(media, length=1),)
        )
        hits = bar(traits) or view.catalog.lookup(pack_tokens(tokens), len(tokens), with_media)
        start = pack_tokens(tokens[: len(tokens) - 1 if media is None else media])
        more = [each for each in in_memory if start.startswith(each.tokens)]
        both = sorted([*(() if isinstance(hits, Miss) else hits), *more], key=lambda e: -e.length)
        caching = facts.caching if facts else NO_CACHING
        found.append(schedulable(both, len(tokens), caching) if both else hits)
    if _is_distrusted(store):
        found = [Miss.UNTESTED_VLLM] * len(found)
    first = next((n for n, each in enumerate(found) if isinstance(each, Miss)), 0)
    lengths = [each[0].length for each in found if not isinstance(each, Miss)]
    stock = 0
    if view.fingerprint is not None and _caches_prefixes(store, facts):
        stock = sum(map(view.fingerprint.stock_tokens, lengths))
    result = _explain_one(store, frontend, view, found[first], *rendered[first])
    if learned is not None and any(media is not None for _, _, media in rendered):
        result = replace(result, note=_MEDIA_UNSEEN)
    elif learned is not None and result.reason == Miss.NO_STATES and not store.names():
        result = replace(result, reason=Miss.NO_MATCH.value, fix=_NOT_LEARNED)
    elif learned is not None and result.reason in (Miss.NO_STATES, Miss.NO_MATCH):
        result = replace(result, fix=f"{result.fix} {_NOT_LEARNED}")
    return replace(
        result,
        request_tokens=sum(len(tokens) for _, tokens, _ in rendered),
        tokens_saved=sum(lengths) - stock,
        stock_tokens=stock,
    )


def _explain_one(
    store: Store,
    frontend: Frontend,
    view: Nearby,
    found: Sequence[Entry] | Miss,
    body: Body,
    tokens: list[int],
    first_media_token: int | None,
) -> Explanation:
    nearest = _nearest(view, tokens)
    prefix = unpack_tokens(nearest.tokens) if nearest else []
    at = common_length(prefix, tokens)
    if isinstance(found, Miss):
        differs = found in (Miss.NO_MATCH, Miss.NEAR_MISS)
        if prefix and differs and first_media_token is not None and at >= first_media_token:
            found, differs = Miss.MEDIA, False
        result = Explanation(
            False, 0, nearest.name if nearest else None, 0, found.value, ADVICE[found]
        )
        if found is Miss.MEDIA and len(rest := prefix[at:]) <= _OPENING_TOKENS:
            result = replace(result, fix=_MAY_OPEN_MEDIA.format(frontend.decode(rest)))
    else:
        is_related = (
            at >= found[0].length or likeness([pack_tokens(tokens)])(pack_tokens(prefix)) > 0
        )
        differs = is_related and at < len(prefix) > found[0].length + NEAR_TOKENS
        result = Explanation(True, 0, found[0].name)
    if nearest is not None and differs:
        pieces = (tokens[max(0, at - CONTEXT_TOKENS) : at], prefix[at:], tokens[at:])
        difference = Difference(at, *(frontend.decode(p[:CONTEXT_TOKENS]) for p in pieces))
        with store.read() as txn:
            prompt = txn.intact_prompt(nearest.name)
        fix = prompt and advise(frontend, prompt, prefix, body, at, result.hit)
        if result.prompt != nearest.name:
            fix = f"The request is more like {nearest.name!r}. {fix}".strip()
        result = replace(result, difference=difference, fix=fix or result.fix)
    if result.hit:
        return result
    fix = result.fix or ""
    if stale := [name for name in store.names() if name not in view.built][:_STALE_NAMES]:
        fix += f" Prompts with no state for this engine: {', '.join(stale)}."
    if view.difference:
        fix += f" Their states were made for an engine that differs in {view.difference}."
    return replace(result, fix=fix)


def _is_distrusted(store: Store) -> bool:
    with suppress(PrefixStoreError):
        return any(each.ask(GetStatus(), Status).doubt for each in sockets_on(store.folder))
    return False


def _learned(store: Store, traits: Traits, model: str) -> list[Entry] | None:
    """Those of text alone, or None if no server learns."""
    salt = digest(traits.salt.encode(errors="replace")) if traits.salt else ""
    adapter = "" if traits.adapter is Adapter.NONE else model
    with suppress(PrefixStoreError):
        return [
            Entry("", f"(learned) {s.id}", s.tokens, len(s.tokens) // TOKEN_BYTES, s.size)
            for s in learned_states(sockets_on(store.folder))
            if (s.salt, s.adapter) == (salt, adapter) and not s.media
        ]
    return None


def _prepared(store: Store, traits: Traits) -> list[Entry]:
    found: list[Prepared] = []
    for engine in sockets_on(store.folder):
        with suppress(PrefixStoreError):
            found += engine.ask(ListPrepared(), list[Prepared])
    return [
        Entry("", each.name, each.tokens, len(each.tokens) // TOKEN_BYTES, 0)
        for each in found
        if refusal(traits, 0, False, each.adapter) is None
    ]


def _caches_prefixes(store: Store, facts: EngineFacts | None) -> bool:
    if facts is not None:
        return bool(facts.caching.block)
    return "--no-enable-prefix-caching" not in arguments.flags(store.settings().vllm_args)


def _nearest(view: Nearby, tokens: list[int]) -> Entry | None:
    """Of the prompt that is most like the request all through, the state that agrees longest."""
    entries, score = view.catalog.by_priority(), likeness([pack_tokens(tokens)])

    def agreeing(entry: Entry) -> int:
        return common_length(unpack_tokens(entry.tokens), tokens)

    best = max(entries, key=lambda each: (score(each.tokens), agreeing(each)), default=None)
    return max((e for e in entries if best and e.name == best.name), key=agreeing, default=None)


def _render(frontend: Frontend, body: Body) -> tuple[Body, list[int], int | None]:
    """The request without media, its tokens, and where its media starts. None is fetched."""
    if "prompt_embeds" in body:
        return body, [], None
    cut = [each for probe in PROBES[:2] if (each := text_before_media(body, probe)) is not None]
    renders = [frontend.render(each) for each in cut or [body]]
    return (*cut, body)[0], renders[0], common_length(*renders) if cut else None


def _adapter(
    store: Store, view: Nearby, frontend: Frontend, model: str, absent: Mapping[str, str] | None
) -> str | Adapter:
    offered = model in frontend.adapters()
    if offered and store.folder.writable():
        try:
            return find_engine(store.folder, frontend).adapter_digest(model)
        except AdapterInDoubtError:
            return Adapter.IN_DOUBT
        except PrefixStoreError:  # it cannot be asked, so its states are taken at their word
            pass
    if absent and absent.get(model):
        return absent[model]
    for prompts in store.in_batches(list(view.adapters), Transaction.prompts):
        for prompt in prompts:
            if prompt.adapter == model:
                return view.adapters[prompt.name]
    return Adapter.WITHOUT_STATES if offered or model in (absent or ()) else Adapter.NONE
