"""From a prompt to the states that it needs on one engine."""

import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, starmap

from prefixstore.client.frontends.frontend import Frontend, renderer_digest
from prefixstore.client.frontends.live_engine import LiveEngine
from prefixstore.common.display import count, format_size
from prefixstore.common.errors import PrefixStoreError, RefusedError
from prefixstore.engine.eligibility import ADVICE, Miss
from prefixstore.prompts.boundary import find_prefixes, holds_date
from prefixstore.prompts.prompt import Prompt, require_text
from prefixstore.prompts.routes import Body, Route, route_of
from prefixstore.prompts.stops import find_stops
from prefixstore.prompts.warnings import warnings_for
from prefixstore.protocol.orders import footprint
from prefixstore.store.bindings import Engine
from prefixstore.store.pages import shard_bytes
from prefixstore.store.records import MAX_STATES, Binding, Stop, pack_tokens, state_id
from prefixstore.store.transaction import Transaction

# More than any template adds after the prefix, so a render this far over cannot fit.
_TEMPLATE_TAIL_TOKENS = 256
_ENDING_TOKENS = 8


@dataclass(frozen=True)
class Plan:
    prompt: Prompt
    binding: Binding
    prefixes: dict[str, bytes]
    """The tokens of each of the binding's states."""
    warnings: tuple[str, ...]


class BuildPlanner:
    def __init__(self, live: LiveEngine[Frontend]) -> None:
        self.live, self._frontend = live, live.frontend
        self._fingerprint = live.facts.fingerprint
        self._max_model_len = live.facts.max_model_len
        self._caching = live.facts.caching
        self._adapters: dict[str, str] = {}
        self.room = live.facts.room
        self.renderer = renderer_digest(self._frontend)
        self.engine = Engine.of(self._fingerprint, self.renderer)

    def adapter_digest(self, name: str) -> str:
        if name not in self._adapters:
            self._adapters[name] = self.live.adapter_digest(name)
        return self._adapters[name]

    def lacks_grid_states(self, txn: Transaction, binding: Binding) -> bool:
        """Whether it was built without the --prefix-match-unit that this engine has."""
        if not self._caching.unit or len(binding.states) == MAX_STATES:
            return False
        lengths = {state.length for each in binding.states if (state := txn.state(each))}
        starts = {self._caching.on_grid(length) for length in lengths} - {None, 0}
        return not starts <= lengths

    def plan(self, prompt: Prompt) -> Plan:
        body = prompt.request()
        try:
            require_text(body, "It")
            adapter = self.adapter_digest(prompt.adapter)
            kinds, warnings = self._prefixes(prompt)
            chat = route_of(body) not in (Route.COMPLETION, Route.INPUT)
            dated = chat and holds_date(self._frontend.decode([*next(iter(kinds))]), prompt)
            stops = () if prompt.is_token_ids else tuple(starmap(self._stop, kinds.items()))
        except PrefixStoreError as error:
            raise BuildError(prompt, error) from None
        packed = {state_id(self._fingerprint.id, adapter, p): p for p in map(pack_tokens, kinds)}
        binding = Binding(
            prompt.name,
            prompt.source,
            self._fingerprint.id,
            self.renderer,
            adapter,
            tuple(packed),
            dated,
            int(time.time()),
            stops,
        )
        size = shard_bytes(self._fingerprint.groups, len(next(iter(kinds))))
        if 0 < self.room < footprint(size):
            warnings.append(
                f"Its state of {format_size(size)} fits in no tier, so its requests will miss. "
                "Restart the server, with a higher --host-budget if you gave one."
            )
        if self.live.facts.pools_every_token:
            warnings.append(ADVICE[Miss.POOLING])
        if dated:
            warnings.append(
                "The chat template writes today's date into the prefix, so this state stops "
                "matching tomorrow. Fix the date with chat_template_kwargs, or register daily."
            )
        return Plan(prompt, binding, packed, tuple(warnings))

    def _prefixes(self, prompt: Prompt) -> tuple[dict[tuple[int, ...], str], list[str]]:
        """The tokens and the kind of each state, the whole prompt first, and any warnings."""
        wholes = find_prefixes(prompt, self._render)
        kinds = {tuple(self._fitted(wholes[0])): "the whole prompt"}
        for each in wholes[1:]:
            kinds.setdefault(tuple(self._fitted(each)), "the whole prompt, spelt another way")
        warnings: list[str] = []
        if not prompt.is_token_ids:
            stops = find_stops(prompt.request(), wholes, self._frontend.render)
            warnings += warnings_for(prompt.request(), wholes, stops, self._frontend.render)
            for tokens, kind in stops.found:
                with suppress(PrefixStoreError):  # too long with another option, or too short
                    kinds.setdefault(tuple(self._fitted(tokens)), kind)
        for prefix in list(kinds):
            if start := self._caching.on_grid(len(prefix)):
                kinds.setdefault(prefix[:start], "on the grid of --prefix-match-unit")
        return dict(islice(kinds.items(), MAX_STATES)), warnings

    def _stop(self, tokens: tuple[int, ...], kind: str) -> Stop:
        return Stop(kind, self._frontend.decode([*tokens[-_ENDING_TOKENS:]])[-60:])

    def _render(self, body: Body) -> list[int]:
        try:
            tokens = self._frontend.render(body)
        except RefusedError as error:
            raise (self._too_long() if error.is_too_long else error) from None
        if len(tokens) > self._max_model_len + _TEMPLATE_TAIL_TOKENS:
            raise self._too_long()
        return tokens

    def _fitted(self, prefix: list[int]) -> list[int]:
        if len(prefix) + 2 > self._max_model_len:  # one new token, and one to generate
            raise self._too_long()
        device = self._fingerprint.fields.get("device", "").split()
        if len(prefix) == 1 and self._fingerprint.recurrent and {"bf16", "aarch64"} & set(device):
            raise PrefixStoreError(
                "It has one fixed token, and on this CPU a prompt of one token can stop vLLM. It "
                "would save next to nothing, so leave it out."
            )
        if not (length := self._fingerprint.fitted(len(prefix))):
            raise PrefixStoreError(
                f"It has {count(len(prefix), 'fixed token')}. Under VLLM_BATCH_INVARIANT a state "
                f"must end on a multiple of {self._fingerprint.chunk_alignment} tokens, inside a "
                "block. Leave it out, or serve without that variable."
            )
        return prefix[:length]

    def _too_long(self) -> PrefixStoreError:
        return PrefixStoreError(
            "It is too long: it leaves no room for a request within the model's limit of "
            f"{self._max_model_len:,} tokens. Shorten it, or raise --max-model-len."
        )


class BuildError(PrefixStoreError):
    def __init__(self, prompt: Prompt, cause: object) -> None:
        super().__init__(f"Cannot build {prompt.name!r}. {cause}")
        self.name = prompt.name
