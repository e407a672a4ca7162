"""From prompts to committed states, through any frontend."""

import functools
import json
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from msgspec.structs import replace

from prefixstore.arguments import without_secrets
from prefixstore.build.frontend import CANARIES, Frontend
from prefixstore.control import presence, tickets
from prefixstore.errors import PrefixStoreError
from prefixstore.progress import SILENT, Progress
from prefixstore.prompts.boundary import ends_with_fixed_user_turn, find_prefixes, holds_date
from prefixstore.prompts.prompt import MARKER, Body, Prompt
from prefixstore.store.folder import Folder
from prefixstore.store.garbage import tidy
from prefixstore.store.records import (
    Binding,
    Settings,
    digest,
    pack_tokens,
    state_id,
    unpack_tokens,
)
from prefixstore.store.store import Store
from prefixstore.store.summary import Registered, describe

_ATTEMPTS = 4
# More than any template adds after the prefix, so a render this far over cannot fit.
_TEMPLATE_TAIL_TOKENS = 256


@dataclass(frozen=True)
class _Plan:
    prompt: Prompt
    binding: Binding
    prefixes: dict[str, bytes]
    warnings: list[str] = field(default_factory=list)


class Builder:
    def __init__(
        self,
        store: Store,
        frontend: Frontend,
        progress: Progress = SILENT,
        desk: Folder | None = None,
    ) -> None:
        """`desk` is where the engine looks for tickets, if that is not the store."""
        self._store, self._frontend, self._progress = store, frontend, progress
        self._desk = desk or store.folder
        self._desk.require_writable()
        self._adapters = {"": ""}
        self._engine = self._ask([0], capture=False, adapter="")[0]
        self.fingerprint = self._engine.fingerprint

    @functools.cached_property
    def renderer(self) -> str:
        renders: list[list[int]] = []
        for body in CANARIES:
            try:
                renders.append(self._frontend.render(body))
            except PrefixStoreError:  # a base model has no chat template
                renders.append([])
        return digest(json.dumps(renders).encode())

    def register(
        self, prompts: Sequence[Prompt], settings: Settings, inputs: str = ""
    ) -> list[Registered]:
        """Add or replace prompts. All are rendered and checked before any is committed.

        `inputs` is the digest of `settings`, if this engine is known to come from them.
        """
        plans = [self._plan(each) for each in self._progress.over("Finding boundaries", prompts)]
        engine = {"fingerprint": self.fingerprint.id, "renderer": self.renderer}
        if not inputs and replace(settings, **engine) == settings:
            inputs = settings.inputs
        settings = replace(without_secrets(settings), inputs=inputs, **engine)
        results = [
            self._build(plan, settings, only_if_present=False)
            for plan in self._progress.over("Building states", plans)
        ]
        tidy(self._store)
        return results

    def missing(self) -> list[Prompt]:
        """The store's prompts that have no sound state on this engine."""
        suspects = presence.suspects(self._store.folder)
        with self._store.read() as txn:
            sound = {
                (binding.name, binding.source): binding.adapter
                for binding in txn.bindings()
                if (binding.fingerprint, binding.renderer) == (self.fingerprint.id, self.renderer)
                and all(txn.is_whole(each, deep=each in suspects) for each in binding.states)
            }
            prompts = txn.prompts()
        offered = ["", *self._frontend.adapters()]
        return [
            p
            for p in prompts
            if p.adapter not in offered or sound.get((p.name, p.source)) != self._adapter(p.adapter)
        ]

    def rebuild(self, prompt: Prompt) -> Registered:
        return self._build(self._plan(prompt), None, only_if_present=True)

    def _plan(self, prompt: Prompt) -> _Plan:
        with _about(prompt):
            adapter = self._adapter(prompt.adapter)
            prefixes = [self._fitted(each) for each in find_prefixes(prompt, self._render)]
            body = prompt.request()
            dated = "messages" in body and holds_date(self._frontend.decode(prefixes[0]), prompt)
        packed = {state_id(self.fingerprint.id, adapter, p): p for p in map(pack_tokens, prefixes)}
        binding = Binding(
            prompt.name,
            prompt.source,
            self.fingerprint.id,
            self.renderer,
            adapter,
            tuple(packed),
            dated,
            int(time.time()),
        )
        plan = _Plan(prompt, binding, packed)
        if dated:
            plan.warnings.append(
                "The chat template writes today's date into the prefix, so this state stops "
                "matching tomorrow. Fix the date with chat_template_kwargs, or register daily."
            )
        if ends_with_fixed_user_turn(body):
            plan.warnings.append(
                "Its last user message counts as fixed text. If that is the part that varies, "
                f"replace it with {MARKER}."
            )
        return plan

    def _render(self, body: Body) -> list[int]:
        try:
            tokens = self._frontend.render(body)
        except PrefixStoreError as error:
            raise (self._too_long() if "maximum context length" in str(error) else error) from None
        if len(tokens) > self._engine.max_model_len + _TEMPLATE_TAIL_TOKENS:
            raise self._too_long()
        return tokens

    def _fitted(self, prefix: list[int]) -> list[int]:
        if len(prefix) + 2 > self._engine.max_model_len:  # one new token, and one to generate
            raise self._too_long()
        # At a block's end, vLLM may hold the attention blocks without the recurrent state, and
        # then leaves no token for us to supply. One token earlier, it always does.
        sizes = [group.block_size for group in self.fingerprint.groups if group.block_size]
        at_block_end = any(len(prefix) % size == 0 for size in sizes)
        return prefix[:-1] if self.fingerprint.recurrent and at_block_end else prefix

    def _too_long(self) -> PrefixStoreError:
        return PrefixStoreError(
            "It is too long: it leaves no room for a request within the model's limit of "
            f"{self._engine.max_model_len:,} tokens. Shorten it, or raise --max-model-len."
        )

    def _build(self, plan: _Plan, settings: Settings | None, only_if_present: bool) -> Registered:
        prompt, binding = plan.prompt, plan.binding
        with self._store.read() as txn:
            absent = [each for each in binding.states if not txn.is_whole(each, deep=True)]
            same = [
                b
                for b in txn.bindings(prompt.name)
                if replace(b, created=binding.created) == binding
            ]
        if same:
            binding = same[0]
        with _about(prompt):
            captured = {
                plan.prefixes[each]: self._ask(
                    unpack_tokens(plan.prefixes[each]), True, prompt.adapter
                )[1]
                for each in absent
            }
        self._store.commit(prompt, binding, self.fingerprint, captured, settings, only_if_present)
        for each in binding.states:
            presence.clear_suspect(self._store.folder, each)
        with self._store.read() as txn:
            info = describe(txn, prompt, binding, {self.fingerprint.id: self.fingerprint})
        return Registered(info, bool(absent or not same), tuple(plan.warnings))

    def _adapter(self, name: str) -> str:
        if name not in self._adapters:
            if name not in self._frontend.adapters():
                raise PrefixStoreError(
                    f"The engine has no adapter called {name!r}. Add the vLLM arguments "
                    "--enable-lora --lora-modules NAME=PATH, or pass its LoRARequest."
                )
            self._adapters[name] = self._ask([0], capture=False, adapter=name)[0].adapter
        return self._adapters[name]

    def _ask(
        self, tokens: list[int], capture: bool, adapter: str
    ) -> tuple[tickets.Answer, list[memoryview]]:
        for _ in range(_ATTEMPTS):
            salt = tickets.file_ticket(self._desk, tickets.Ticket(pack_tokens(tokens), capture))
            try:
                self._frontend.prefill(tokens, salt, adapter)
                answer, shards = tickets.await_answer(self._desk, salt)
            finally:
                tickets.withdraw(self._desk, salt)
            if not answer.retry:
                break
        if answer.error:
            advice = " Try again when the server is less busy." if answer.retry else ""
            raise PrefixStoreError(answer.error + advice)
        expected = (self.fingerprint.id, self._adapters[adapter]) if capture else None
        if expected not in (None, (answer.fingerprint.id, answer.adapter)):
            raise PrefixStoreError("The engine changed during the build. Run the command again.")
        return answer, shards


@contextmanager
def _about(prompt: Prompt) -> Iterator[None]:
    try:
        yield
    except PrefixStoreError as error:
        raise PrefixStoreError(f"Cannot build {prompt.name!r}. {error}") from None
