"""Building states that only an engine's memory holds: for a read-only store, and for a batch."""

from collections.abc import Iterable, Sequence

from prefixstore.client.building import service
from prefixstore.client.building.planning import BuildError, BuildPlanner
from prefixstore.client.frontends.frontend import Frontend
from prefixstore.client.frontends.live_engine import LiveEngine, checked
from prefixstore.common.errors import PrefixStoreError
from prefixstore.common.progress import Progress
from prefixstore.engine.learning.branches import Tree
from prefixstore.engine.learning.choosing import MIN_DEEPER, MIN_TOKENS, Candidate, choose
from prefixstore.prompts.passages import text_before_media
from prefixstore.prompts.requests import each_input, wants_prompt_logprobs
from prefixstore.prompts.routes import Body
from prefixstore.protocol import messages
from prefixstore.protocol.tickets import Ticket, ToMemory
from prefixstore.store.pages import shard_bytes
from prefixstore.store.records import TOKEN_BYTES, pack_tokens
from prefixstore.store.store import Store

MAX_BATCH_STATES = 64
_TREE_BYTES = 160 * 2**20


def build_prompts(
    store: Store, planner: BuildPlanner, names: Sequence[str], progress: Progress
) -> list[BuildError]:
    """For prompts in a store that cannot be written."""
    errors = []
    for prompt, _ in service.bound(store, names, planner.engine):
        to = ToMemory(prompt.name, prompt.source, planner.renderer)
        try:
            for tokens in planner.plan(prompt).prefixes.values():
                _build(planner.live, to, tokens, prompt.adapter)
        except PrefixStoreError as error:
            errors.append(error if isinstance(error, BuildError) else BuildError(prompt, error))
        else:
            progress.note(f"built {prompt.name!r} into memory, as the store is read-only.")
    return errors


def build_shared(
    engine: LiveEngine[Frontend], bodies: Iterable[Body], adapter: str, progress: Progress
) -> Sequence[int]:
    """The prefixes that these requests share, in place of the last batch's, by length."""
    tree, fingerprint = Tree(TOKEN_BYTES, _TREE_BYTES), engine.facts.fingerprint
    for body in bodies:
        if not (body.get("cache_salt") or wants_prompt_logprobs(body) or "prompt_embeds" in body):
            for whole in each_input(body):
                each = text_before_media(whole, "") or whole
                # The last token is never part of a state, so equal requests share all the others.
                tree.add(pack_tokens(engine.frontend.render(each)[:-1]))
    candidates, nodes = [], [tree.root]
    while nodes:
        node = nodes.pop()
        nodes += (each for each in node.children.values() if each.weight >= 2)
        if (length := fingerprint.fitted(node.end // TOKEN_BYTES)) >= MIN_TOKENS:
            candidates.append(Candidate(node, length, shard_bytes(fingerprint.groups, length)))
    # Requests that run in one step share nothing through vLLM's cache, so its blocks do not count.
    chosen = choose(candidates, 0, MAX_BATCH_STATES + 1, 2, MIN_DEEPER)
    chosen = [each for each in chosen if each.saved > each.tokens]
    if len(chosen) > MAX_BATCH_STATES:
        progress.warn(
            f"The batch shares over {MAX_BATCH_STATES} prefixes, and only the most worthwhile "
            f"{MAX_BATCH_STATES} are built. Split it by prefix, and prepare each part in turn."
        )
    engine.ask(messages.Release("(batch "))
    lengths: list[int] = []
    for best in chosen[:MAX_BATCH_STATES]:
        to = ToMemory(f"(batch {len(lengths) + 1})")
        try:
            _build(engine, to, best.node.data()[: best.tokens * TOKEN_BYTES], adapter)
        except PrefixStoreError as error:
            progress.warn(f"A shared prefix of {best.tokens:,} tokens was not built. {error}")
            break
        lengths.append(best.tokens)
    return lengths


def _build(engine: LiveEngine[Frontend], to: ToMemory, tokens: bytes, adapter: str) -> None:
    (answer,) = engine.prefill([Ticket(to, tokens)], [adapter])
    checked(answer)
