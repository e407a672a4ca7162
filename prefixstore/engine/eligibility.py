"""Whether a request may use a stored state at all, and every reason for a miss."""

from enum import Enum, StrEnum, auto

import msgspec

from prefixstore.protocol.media import Media
from prefixstore.protocol.tickets import is_our_salt


class Miss(StrEnum):
    NO_MATCH = "no_match"
    NEAR_MISS = "near_miss"
    NO_STATES = "no_states"
    NO_NEW_TOKEN = "no_new_token"
    SALTED = "salted"
    ADAPTER = "adapter"
    ADAPTER_CHANGED = "adapter_changed"
    EMBEDDINGS = "embeddings"
    MEDIA = "media"
    PROMPT_LOGPROBS = "prompt_logprobs"
    POOLING = "pooling"
    OPTED_OUT = "opted_out"
    DAMAGED = "damaged"
    OVER_BUDGET = "over_budget"
    LOAD_TIMEOUT = "load_timeout"
    OTHER_CONNECTOR = "other_connector"
    BLOCKS_EVICTED = "blocks_evicted"
    EXTRA_PASS = "extra_pass"
    UNSCHEDULABLE = "unschedulable"
    WEIGHTS_CHANGED = "weights_changed"
    UNTESTED_VLLM = "untested_vllm"


UNMATCHED = (Miss.NO_MATCH, Miss.NEAR_MISS, Miss.NO_STATES)

ADVICE = {
    Miss.NO_MATCH: "The request starts with no registered prefix. Send the registered text "
    "exactly, or register the text that is sent.",
    Miss.NEAR_MISS: "The request leaves a registered prefix just short of its end. Compare the "
    "last words and whitespace, or register the text that is sent.",
    Miss.NO_STATES: "No prompt has a state for this engine. Start it with `prefixstore serve`, or "
    "run `prefixstore register` with the same model and vLLM arguments.",
    Miss.NO_NEW_TOKEN: "The request is the prefix and nothing more, and one token must be left to "
    "compute. Register a shorter prefix.",
    Miss.SALTED: "The request has a cache_salt. If every tenant may share the prompt, register it "
    "with --common.",
    Miss.ADAPTER: "The request's LoRA adapter has no state for this prefix. Register the prompt "
    "with --adapter.",
    Miss.ADAPTER_CHANGED: "The adapter's files are not local, or changed after the engine "
    "started, so its weights are in doubt. Restart the server with the adapter in a local folder.",
    Miss.EMBEDDINGS: "The request has prompt embeddings, which tokens cannot identify. Send text.",
    Miss.MEDIA: "An image, audio or video comes before the end of the registered prefix, which can "
    "hold only text. Put it after the fixed text.",
    Miss.PROMPT_LOGPROBS: "A request that asks for prompt log-probabilities cannot hit, as every "
    "prompt token must be computed. Leave out prompt_logprobs and echo, if you can.",
    Miss.POOLING: "This pooling needs every token's hidden state. Only last-token pooling can hit.",
    Miss.OPTED_OUT: "The request asks not to read any cache.",
    Miss.DAMAGED: "The stored state is damaged. Register the prompt again, or restart "
    "`prefixstore serve`.",
    Miss.OVER_BUDGET: "The state does not fit in memory beside the pinned ones. Raise the host or "
    "device budget.",
    Miss.LOAD_TIMEOUT: "The state was not in memory in time. Raise the host budget or "
    "load_timeout, or pin the prompt.",
    Miss.OTHER_CONNECTOR: "Another connector offers more, or has the request's remote prefill.",
    Miss.BLOCKS_EVICTED: "A learned state needs vLLM's own cache to hold the prefix's first "
    "blocks, and vLLM has evicted them. `prefixstore keep` stores the whole state.",
    Miss.EXTRA_PASS: "The hit would cost a forward pass, and save less than one "
    "--prefix-match-unit. Without that flag, the request hits.",
    Miss.UNSCHEDULABLE: "vLLM could not schedule the rest of the request after the hit. Under "
    "VLLM_BATCH_INVARIANT, that is so if the request ends one token past the state, or one token "
    "past the state's block. With several MTP modules, it is so if the request ends a few tokens "
    "past that block. On any vLLM, a hit is given up if it keeps the request out of four steps in "
    "a row, as when the cache is so full that the request fits only without it.",
    Miss.WEIGHTS_CHANGED: "The weights changed while the engine ran. Restart it on the new ones.",
    Miss.UNTESTED_VLLM: "This vLLM version is untested, and nothing has shown that hits are right "
    "on it. `prefixstore serve` and `attach` check that at start-up, and log the result. Setting "
    "untested_vllm to allow skips the check.",
}
_UNMATCHED_THOUGH_LEARNING = (
    "The request starts with nothing registered or learned. The server learns a start once two "
    "requests have had it. If that does not help, put the fixed text first, and what varies last."
)
_NOTHING_REGISTERED = "No prompt is registered. `prefixstore register` adds one."


def remedy(reason: Miss, learns: bool, has_prompts: bool) -> str:
    """`ADVICE`, as it applies to a server with these settings."""
    if reason is Miss.NO_MATCH and learns:
        return _UNMATCHED_THOUGH_LEARNING
    if reason is Miss.NO_STATES and not has_prompts:
        return _NOTHING_REGISTERED
    return ADVICE[reason]


def is_enough_from_vllm(cached_tokens: int, shared_tokens: int) -> bool:
    """Whether vLLM's own cache supplies most of what a request shares with earlier ones."""
    return cached_tokens > 0 and cached_tokens >= 0.75 * shared_tokens


class Wait(Enum):
    """Why a request is to be asked about again in the next step."""

    LOAD = auto()
    ADAPTER = auto()
    """Its adapter's files are still being hashed."""
    WEIGHTS = auto()
    """The workers are checking that the weights are unchanged."""
    LESSON = auto()
    """A running request is about to pause at the end of its prefix."""
    SIBLING = auto()
    """A running request is about to compute blocks that it shares."""
    UNSHARED = auto()
    """It was given attention blocks that reach past its state, and must give them back."""
    FLUSH = auto()
    """The engine's own cache must be emptied, as it may hold what came from a replaced state."""


class Adapter(Enum):
    """What is known of a request's LoRA adapter, where that is not the digest of its files."""

    NONE = auto()
    WITHOUT_STATES = auto()
    BEING_READ = auto()
    IN_DOUBT = auto()


class Traits(msgspec.Struct, frozen=True, gc=False):
    """What matters about a request besides its tokens."""

    salt: str | None = None
    adapter: str | Adapter = Adapter.NONE
    embeddings: bool = False
    media: tuple[Media, ...] = ()
    """In the order of their offsets."""
    prompt_logprobs: bool = False
    pools_every_token: bool = False
    skips_cache: bool = False
    adapter_name: str = ""
    is_remote_prefill: bool = False

    @property
    def adapter_digest(self) -> str:
        return self.adapter if isinstance(self.adapter, str) else ""

    @property
    def scope(self) -> tuple[str, str, str]:
        """Requests share cached tokens only if they have the same salt and the same adapter."""
        return self.salt or "", self.adapter_name, self.adapter_digest


def bar(traits: Traits) -> Miss | None:
    """Why a request may use no state at all, if it may not."""
    if traits.embeddings:
        return Miss.EMBEDDINGS
    if traits.prompt_logprobs:
        return Miss.PROMPT_LOGPROBS
    if traits.pools_every_token:
        return Miss.POOLING
    if traits.skips_cache or is_our_salt(traits.salt):
        return Miss.OPTED_OUT
    if traits.is_remote_prefill:
        return Miss.OTHER_CONNECTOR
    if traits.adapter is Adapter.IN_DOUBT:
        return Miss.ADAPTER_CHANGED
    return None


def refusal(traits: Traits, tokens: int, common: bool, adapter: str) -> Miss | None:
    """Why a request that is not barred may not use a stored state of its first `tokens` tokens."""
    if traits.adapter != (adapter or Adapter.NONE):
        return Miss.ADAPTER
    if traits.salt and not common:
        return Miss.SALTED
    if traits.media and traits.media[0].offset < tokens:
        return Miss.MEDIA
    return None
