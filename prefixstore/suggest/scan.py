"""Streaming a log into a tree of the starts that its requests share."""

import json
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from prefixstore.errors import PrefixStoreError
from prefixstore.learning.branches import Tree
from prefixstore.prompts.logs import logged_requests
from prefixstore.prompts.passages import passages
from prefixstore.prompts.requests import each_input, token_ids, wants_prompt_logprobs
from prefixstore.prompts.routes import Body, objects_in, other_fields
from prefixstore.prompts.text import label
from prefixstore.suggest.costs import TOKENS_PER_TURN
from prefixstore.suggest.flat import flatten
from prefixstore.suggest.template import Template

# A file whose first lines hold no request at all is not a log.
_PATIENCE_LINES = 10_000
_FIELDS_NAMED, _TOOL_SETS = 20, 10_000
TREE_BYTES = 256 * 2**20


@dataclass
class Scanned:
    tree: Tree = field(default_factory=lambda: Tree(1, TREE_BYTES))
    requests: int = 0
    skipped: int = 0
    first_problem: str = ""
    ignored_fields: set[str] = field(default_factory=set)
    left_out: Counter[str] = field(default_factory=Counter)
    """Inputs that no prompt could serve, by what they have."""
    reordered_tools: int = 0
    """Requests that have an earlier one's tools, in another order."""
    _tool_orders: dict[int, int] = field(default_factory=dict)

    def note_fields(self, body: Body) -> None:
        if len(self.ignored_fields) < _FIELDS_NAMED:
            self.ignored_fields.update(other_fields(body))
        if tools := objects_in(body.get("tools")):
            unordered = hash(frozenset(json.dumps(each, sort_keys=True) for each in tools))
            order = hash(json.dumps(tools))
            if len(self._tool_orders) >= _TOOL_SETS:
                self._tool_orders.clear()
            self.reordered_tools += self._tool_orders.setdefault(unordered, order) != order


@dataclass(frozen=True)
class Scanner:
    template: Template
    count_tokens: Callable[[str], int]
    adapters: Collection[str]
    common: bool

    def scan(self, path: str) -> Scanned:
        scanned = Scanned()
        for body in logged_requests(path):
            if isinstance(body, PrefixStoreError):
                scanned.skipped += 1
                scanned.first_problem = scanned.first_problem or str(body)
                if not scanned.requests and scanned.skipped >= _PATIENCE_LINES:
                    break
                continue
            scanned.requests += 1
            scanned.note_fields(body)
            adapter = str(body["model"]) if str(body.get("model")) in self.adapters else ""
            # One query with many documents is no sign that the query will come again.
            for each in {e.get("query", n): e for n, e in enumerate(each_input(body))}.values():
                if obstacle := self._obstacle(each):
                    scanned.left_out[obstacle] += 1
                else:
                    flat = flatten(each, adapter, self.template)
                    scanned.tree.add(flat)
        if not scanned.requests:
            raise PrefixStoreError(
                f"{label(path)} holds no requests in a format that is read. Those are request "
                "bodies, OpenAI batch lines, and the records of LiteLLM and Langfuse, as JSON "
                f"Lines or a JSON array. {scanned.first_problem}"
            )
        return scanned

    def _obstacle(self, body: Body) -> str | None:
        if body.get("cache_salt") and not self.common:
            return "a cache_salt (add --common if all tenants may share their prompts)"
        if wants_prompt_logprobs(body) or "prompt_embeds" in body:
            return "prompt log-probabilities or embeddings"
        if self.template.moves_system_text and sum(p.role == "user" for p in passages(body)) > 1:
            return "several turns, in which this chat template moves the system text"
        limit = body.get("truncate_prompt_tokens")
        if isinstance(limit, int) and limit > 0 and body.get("truncation_side") != "right":
            texts = [each.text for each in passages(body)]
            length = sum(self.count_tokens(text) + 2 * TOKENS_PER_TURN for text in texts)
            if max(length, len(token_ids(body) or ())) > limit:
                return "a truncate_prompt_tokens that cuts off their start"
        return None
