"""From a prompt to the states that it needs on one engine."""

import time
from dataclasses import dataclass

from prefixstore.build.capturing import Capturer
from prefixstore.build.frontend import renderer_digest
from prefixstore.errors import PrefixStoreError
from prefixstore.prompts.boundary import ends_with_fixed_user_turn, find_prefixes, holds_date
from prefixstore.prompts.prompt import MARKER, Body, Prompt
from prefixstore.store.bindings import Engine
from prefixstore.store.records import Binding, pack_tokens, state_id

# More than any template adds after the prefix, so a render this far over cannot fit.
_TEMPLATE_TAIL_TOKENS = 256


@dataclass(frozen=True)
class Plan:
    prompt: Prompt
    binding: Binding
    prefixes: dict[str, bytes]
    """The tokens of each of the binding's states."""
    warnings: tuple[str, ...]


class Planner:
    def __init__(self, capturer: Capturer) -> None:
        self._capturer, self._frontend = capturer, capturer.frontend
        self._fingerprint = capturer.facts.fingerprint
        self._max_model_len = capturer.facts.max_model_len
        self.renderer = renderer_digest(self._frontend)
        self.engine = Engine(self._fingerprint.id, self.renderer)

    def plan(self, prompt: Prompt) -> Plan:
        body, warnings = prompt.request(), []
        try:
            adapter = self._capturer.adapter_digest(prompt.adapter)
            prefixes = [self._fitted(each) for each in find_prefixes(prompt, self._render)]
            dated = "messages" in body and holds_date(self._frontend.decode(prefixes[0]), prompt)
        except PrefixStoreError as error:
            raise cannot_build(prompt, error) from None
        packed = {state_id(self._fingerprint.id, adapter, p): p for p in map(pack_tokens, prefixes)}
        binding = Binding(
            prompt.name,
            prompt.source,
            self._fingerprint.id,
            self.renderer,
            adapter,
            tuple(packed),
            dated,
            int(time.time()),
        )
        if dated:
            warnings.append(
                "The chat template writes today's date into the prefix, so this state stops "
                "matching tomorrow. Fix the date with chat_template_kwargs, or register daily."
            )
        if ends_with_fixed_user_turn(body):
            warnings.append(
                "Its last user message counts as fixed text. If that is the part that varies, "
                f"replace it with {MARKER}."
            )
        return Plan(prompt, binding, packed, tuple(warnings))

    def _render(self, body: Body) -> list[int]:
        try:
            tokens = self._frontend.render(body)
        except PrefixStoreError as error:
            raise (self._too_long() if "maximum context length" in str(error) else error) from None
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
        # At a block's end, vLLM may hold the attention blocks without the recurrent state, and
        # then leaves no token for us to supply. One token earlier, it always does.
        sizes = [group.block_size for group in self._fingerprint.groups if group.block_size]
        at_block_end = any(len(prefix) % size == 0 for size in sizes)
        return prefix[:-1] if self._fingerprint.recurrent and at_block_end else prefix

    def _too_long(self) -> PrefixStoreError:
        return PrefixStoreError(
            "It is too long: it leaves no room for a request within the model's limit of "
            f"{self._max_model_len:,} tokens. Shorten it, or raise --max-model-len."
        )


def cannot_build(prompt: Prompt, error: PrefixStoreError) -> PrefixStoreError:
    return PrefixStoreError(f"Cannot build {prompt.name!r}. {error}")
