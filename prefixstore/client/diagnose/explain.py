"""What a request would hit, or why it would not."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from prefixstore.client.diagnose import running
from prefixstore.client.diagnose.advice import advise
from prefixstore.client.diagnose.related import Nearby, find_nearby, likeness
from prefixstore.client.frontends.frontend import Frontend
from prefixstore.client.frontends.live_engine import AdapterInDoubtError, find_engine
from prefixstore.common import arguments
from prefixstore.common.errors import PrefixStoreError
from prefixstore.engine.eligibility import ADVICE, UNMATCHED, Adapter, Miss, Traits, bar, remedy
from prefixstore.engine.states.catalog import LEARNED, NEAR_TOKENS, Entry, schedulable
from prefixstore.prompts.boundary import PROBES
from prefixstore.prompts.passages import text_before_media
from prefixstore.prompts.requests import MAX_INPUTS, each_input, read_request, wants_prompt_logprobs
from prefixstore.prompts.routes import Body
from prefixstore.prompts.starts import common_length
from prefixstore.protocol.caching import NO_CACHING, Caching
from prefixstore.protocol.channel import engines_on
from prefixstore.protocol.media import Media
from prefixstore.protocol.tickets import EngineFacts
from prefixstore.store.records import pack_tokens, unpack_tokens
from prefixstore.store.store import Store
from prefixstore.store.transaction import Transaction

CONTEXT_TOKENS = 8
_STALE_NAMES = 5
_BY_VLLM = "(vLLM)"
_LEAVES_LEARNED = (
    "The request leaves a learned prefix. Send that text exactly. If the change is meant, the "
    "server learns the new text too, once two requests have had it."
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
    is_learned: bool = False
    """Whether that prefix was learned, and not registered."""


@dataclass(frozen=True)
class Explanation:
    """Of several inputs: the sums of their tokens, and otherwise the first that misses."""

    hit: bool
    request_tokens: int
    prompt: str | None = None
    """The prompt that is hit, or else the nearest one. None for a hit in vLLM's own cache."""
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
    model = str(body.get("model"))
    adapter = _adapter(store, view, frontend, model, absent_adapters)
    traits = Traits(
        salt=str(body.get("cache_salt") or ""),
        adapter=adapter,
        adapter_name="" if adapter is Adapter.NONE else model,
        embeddings="prompt_embeds" in body,
        prompt_logprobs=wants_prompt_logprobs(body),
        pools_every_token=frontend.pools_every_token
        or bool(facts and facts.pools_every_token)
        or str(body.get("task")).startswith("token_"),
    )
    learned = running.learned(store, traits)
    in_memory = [*(learned or ()), *running.prepared(store, traits)]
    caching = facts.caching if facts else NO_CACHING
    found = [
        _lookup(store, view, in_memory, caching, traits, tokens, media)
        for _, tokens, media in rendered
    ]
    if running.is_distrusted(store):
        found = [Miss.UNTESTED_VLLM] * len(found)
    first = next((n for n, each in enumerate(found) if isinstance(each, Miss)), 0)
    lengths = [each[0].length for each in found if not isinstance(each, Miss)]
    stock = 0
    if view.fingerprint is not None and _caches_prefixes(store, facts):
        stock = sum(map(view.fingerprint.stock_tokens, lengths))
    result = _explain_one(store, frontend, view, learned, found[first], *rendered[first])
    if learned is not None and any(media is not None for _, _, media in rendered):
        result = replace(result, note=_MEDIA_UNSEEN)
    return replace(
        result,
        request_tokens=sum(len(tokens) for _, tokens, _ in rendered),
        tokens_saved=sum(lengths) - stock,
        stock_tokens=stock,
    )


def _lookup(
    store: Store,
    view: Nearby,
    in_memory: Sequence[Entry],
    caching: Caching,
    traits: Traits,
    tokens: list[int],
    first_media_token: int | None,
) -> list[Entry] | Miss:
    """The states that one input may use, longest first, or why there is none."""
    if reason := bar(traits):
        return reason
    start = pack_tokens(tokens[:-1])
    if first_media_token is not None:
        start = pack_tokens(tokens[:first_media_token])
        traits = msgspec.structs.replace(traits, media=(Media(first_media_token, length=1),))
    stored = view.catalog.lookup(pack_tokens(tokens), len(tokens), traits)
    states = [each for each in in_memory if start.startswith(each.tokens)]
    states += [] if isinstance(stored, Miss) else stored
    if states:
        return schedulable(sorted(states, key=lambda each: -each.length), len(tokens), caching)
    if stored in UNMATCHED and (cached := running.cached_by_vllm(store, start, traits, caching)):
        return [Entry("", _BY_VLLM, pack_tokens(tokens[:cached]), cached, 0)]
    return stored


def _explain_one(
    store: Store,
    frontend: Frontend,
    view: Nearby,
    learned: Sequence[Entry] | None,
    found: Sequence[Entry] | Miss,
    body: Body,
    tokens: list[int],
    first_media_token: int | None,
) -> Explanation:
    """`learned` is None if no server learns."""
    learns, has_prompts = learned is not None, bool(store.names())
    nearest = _nearest_of_either_kind(view.catalog.by_priority(), learned or (), tokens)
    prefix = unpack_tokens(nearest.tokens) if nearest else []
    at = common_length(prefix, tokens)
    is_learned = nearest is not None and nearest.name.startswith(LEARNED)
    is_like_it = likeness([pack_tokens(tokens)])(pack_tokens(prefix)) > 0
    if found is Miss.NO_STATES and learns and (is_learned or not has_prompts):
        found = Miss.NO_MATCH
    if isinstance(found, Miss):
        differs = found in (Miss.NO_MATCH, Miss.NEAR_MISS)
        if prefix and differs and first_media_token is not None and at >= first_media_token:
            found, differs = Miss.MEDIA, False
        advice = ADVICE[found] if is_like_it else remedy(found, learns, has_prompts)
        if found is Miss.MEDIA and len(rest := prefix[at:]) <= _OPENING_TOKENS:
            advice = _MAY_OPEN_MEDIA.format(frontend.decode(rest))
        result = Explanation(False, 0, nearest.name if nearest else None, 0, found.value, advice)
    else:
        is_related = at >= found[0].length or (is_like_it and not is_learned)
        differs = is_related and at < len(prefix) > found[0].length + NEAR_TOKENS
        if found[0].name != _BY_VLLM:
            result = Explanation(True, 0, found[0].name)
        elif differs and nearest is not None and not is_learned:  # vLLM has only the prompt's start
            result = Explanation(False, 0, nearest.name, 0, "no_match", ADVICE[Miss.NO_MATCH])
        else:
            result, differs = Explanation(True, 0), False
    if nearest is not None and differs:
        pieces = (tokens[max(0, at - CONTEXT_TOKENS) : at], prefix[at:], tokens[at:])
        before, expected, got = (frontend.decode(each[:CONTEXT_TOKENS]) for each in pieces)
        advice = _LEAVES_LEARNED if is_learned else ""
        with store.read() as txn:
            prompt = None if is_learned else txn.intact_prompt(nearest.name)
        if prompt is not None:
            advice = advise(frontend, prompt, prefix, body, at, result.hit)
        if result.prompt != nearest.name:
            advice = f"The request is more like {nearest.name!r}. {advice}".strip()
        difference = Difference(at, before, expected, got, is_learned)
        result = replace(result, difference=difference, fix=advice or result.fix)
    if result.hit:
        return result
    fix = result.fix or ""
    if stale := [name for name in store.names() if name not in view.built][:_STALE_NAMES]:
        fix += f" Prompts with no state for this engine: {', '.join(stale)}."
    if view.difference:
        fix += f" Their states were made for an engine that differs in {view.difference}."
    return replace(result, fix=fix)


def _caches_prefixes(store: Store, facts: EngineFacts | None) -> bool:
    if facts is not None:
        return bool(facts.caching.block)
    return "--no-enable-prefix-caching" not in arguments.flags(store.settings().vllm_args)


def _nearest_of_either_kind(
    registered: Sequence[Entry], learned: Sequence[Entry], tokens: list[int]
) -> Entry | None:
    """There is more to advise about a registered prompt, so it wins a tie. A learned prefix may be
    a user's document, so it counts only if the request has much of its text, and then leaves it."""
    packed = pack_tokens(tokens)
    score, prompt = likeness([packed]), _nearest(registered, tokens)
    left = [
        each for each in learned if score(each.tokens) > 0 and not packed.startswith(each.tokens)
    ]
    if (prefix := _nearest(left, tokens)) is None:
        return prompt
    if prompt is None or score(prompt.tokens) <= 0:
        return prefix
    return max(prompt, prefix, key=lambda each: common_length(unpack_tokens(each.tokens), tokens))


def _nearest(entries: Sequence[Entry], tokens: list[int]) -> Entry | None:
    """Of the prompt that is most like the request all through, the state that agrees longest."""
    score = likeness([pack_tokens(tokens)])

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
