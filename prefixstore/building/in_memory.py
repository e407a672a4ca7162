"""Building states that only an engine's memory holds: for a read-only store, and for a batch."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from prefixstore.building import service
from prefixstore.building.planning import BuildError, Planner
from prefixstore.control import channel
from prefixstore.control.channel import Address
from prefixstore.control.tickets import EngineFacts
from prefixstore.errors import PrefixStoreError
from prefixstore.frontends.frontend import Frontend, Prefill
from prefixstore.progress import Progress
from prefixstore.prompts.passages import text_before_media
from prefixstore.prompts.requests import each_input, wants_prompt_logprobs
from prefixstore.prompts.routes import Body
from prefixstore.runtime.branches import Candidate, Tree, choose
from prefixstore.runtime.learner import MIN_DEEPER, MIN_TOKENS, TREE_BYTES
from prefixstore.store.records import TOKEN_BYTES, pack_tokens, unpack_tokens
from prefixstore.store.store import Store
from prefixstore.transfer.pages import shard_bytes

MAX_BATCH_STATES = 64


@dataclass(frozen=True)
class InMemory:
    engine: Address
    frontend: Frontend
    facts: EngineFacts

    @classmethod
    def of(cls, engine: Address, frontend: Frontend) -> "InMemory":
        return cls(engine, frontend, engine.ask(channel.Facts(), EngineFacts))

    def adapter_digest(self, name: str) -> str:
        """The engine labels each state itself."""
        if name and name not in self.frontend.adapters():
            raise PrefixStoreError(f"The engine has no adapter called {name!r}.")
        return ""

    def hold(self, hold: channel.Hold, prefixes: Iterable[bytes], adapter: str) -> str:
        """Returns why not all of them are held, if they are not."""
        error = ""
        try:
            for tokens in prefixes:
                hold.salts.append(self.engine.ask(channel.Expect(tokens), str))
                self.frontend.prefill([Prefill(unpack_tokens(tokens), hold.salts[-1], adapter)])
        except PrefixStoreError as fault:
            error = str(fault)
        return str(self.engine.ask(hold, str) or error)


def build_prompts(store: Store, memory: InMemory, progress: Progress) -> None:
    """Those that have no states for this engine in a store that cannot be written."""
    planner, held = Planner(memory), memory.engine.ask(channel.Held(), dict[str, str])
    for prompt, binding in service.bound(store, store.names(), planner.engine):
        if binding is None and held.get(prompt.name) != prompt.source:
            try:
                plan = planner.plan(prompt)
                hold = channel.Hold(prompt.name, prompt.source, [], planner.renderer)
                if error := memory.hold(hold, plan.prefixes.values(), prompt.adapter):
                    raise BuildError(prompt, error)
                progress.note(f"built {prompt.name!r} into memory, as the store is read-only.")
            except BuildError as error:
                progress.warn(str(error))


def build_shared(
    memory: InMemory, bodies: Iterable[Body], adapter: str, progress: Progress
) -> Sequence[int]:
    """The prefixes that these requests share, in place of the last batch's, by length."""
    tree, fingerprint = Tree(TOKEN_BYTES, 4 * TREE_BYTES), memory.facts.fingerprint
    for body in bodies:
        if not (body.get("cache_salt") or wants_prompt_logprobs(body) or "prompt_embeds" in body):
            for each in each_input(text_before_media(body, "") or body):
                # The last token is never part of a state, so equal requests share all the others.
                tree.count(tree.add(None, pack_tokens(memory.frontend.render(each)[:-1])))
    candidates, nodes = [], [tree.root]
    while nodes:
        node = nodes.pop()
        nodes += (each for each in node.children.values() if each.weight >= 2)
        if (length := fingerprint.fitted(node.end // TOKEN_BYTES)) >= MIN_TOKENS:
            candidates.append(Candidate(node, length, shard_bytes(fingerprint.groups, length)))
    # Requests that run in one step share nothing through vLLM's cache, so its blocks do not count.
    chosen = choose(tree, candidates, 0, MAX_BATCH_STATES, 2, MIN_DEEPER)
    memory.engine.ask(channel.Release("(batch "))
    lengths: list[int] = []
    for best in (each for each in chosen if each.saved > each.tokens):
        hold = channel.Hold(f"(batch {len(lengths) + 1})", "", [])
        if error := memory.hold(hold, [best.node.data()[: best.tokens * TOKEN_BYTES]], adapter):
            progress.warn(f"A shared prefix of {best.tokens:,} tokens was not built. {error}")
            break
        lengths.append(best.tokens)
    return lengths
