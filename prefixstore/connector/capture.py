"""Answering builders' tickets: following a ticketed request and delivering its state."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from prefixstore.connector.messages import Orders
from prefixstore.control import tickets
from prefixstore.errors import PrefixStoreError
from prefixstore.runtime.eligibility import ADVICE, Miss, Traits
from prefixstore.store.folder import Folder
from prefixstore.store.records import pack_tokens
from prefixstore.transfer.plan import NULL_BLOCK, Planner


@dataclass
class _Job:
    request: Any
    capture: bool
    begun: bool = False
    adapter: str = ""
    table_lengths: list[int] | None = None
    ordered: bool = False
    shards: dict[int, bytes] = field(default_factory=dict)


class Captures:
    def __init__(self, folder: Folder, planner: Planner, engine: tickets.Answer) -> None:
        self._folder, self._planner, self._engine = folder, planner, engine
        self._jobs: dict[str, _Job] = {}
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="prefixstore-capture")

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._jobs

    def notice(self, request: Any) -> bool:
        """Whether this new request has a ticket."""
        salt = request.cache_salt or ""
        plain = request.prompt_embeds is None and not request.mm_features
        if not (salt.startswith(tickets.SALT_PREFIX) and plain):
            return False
        ticket = tickets.take_ticket(self._folder, salt, pack_tokens(request.prompt_token_ids))
        if ticket is not None:
            self._jobs[request.request_id] = _Job(request, ticket.capture)
        return ticket is not None

    def begin(self, request_id: str, traits: Traits) -> None:
        job = self._jobs[request_id]
        job.begun, job.adapter = True, traits.adapter or ""
        if traits.adapter is None:
            self._answer(request_id, error=ADVICE[Miss.ADAPTER_CHANGED])
        elif not job.capture:
            self._answer(request_id)

    def order(self, scheduler_output: Any, orders: Orders) -> None:
        for request_id, job in list(self._jobs.items()):
            scheduled = scheduler_output.num_scheduled_tokens.get(request_id)
            if job.ordered or scheduled is None:
                continue
            request = job.request
            resumed = job.table_lengths is None and request.num_computed_tokens
            if request.num_preemptions or resumed or not job.begun:
                self._answer(request_id, error="The prefill was interrupted.", retry=True)
                continue
            tables = scheduler_output.kv_connector_block_state.get_block_ids(request_id)
            # New blocks still hold other requests' data, and only whole pages can be copied.
            orders.zero += self._planner.fresh_blocks(tables, job.table_lengths)
            job.table_lengths = [len(table) for table in tables]
            if request.num_computed_tokens + scheduled >= request.num_prompt_tokens:
                pages = self._planner.capture(request.num_prompt_tokens, tables)
                exact = request.num_computed_tokens + scheduled == request.num_prompt_tokens
                if not exact or any(block == NULL_BLOCK for _, block in pages):
                    self._answer(request_id, error="vLLM did not keep the prefix's state whole.")
                else:
                    orders.capture[request_id] = pages
                    job.ordered = True

    def receive(self, request_id: str, rank: int, shard: bytes) -> None:
        if (job := self._jobs.get(request_id)) is not None:
            job.shards[rank] = shard
            if len(job.shards) == self._engine.fingerprint.ranks:
                self._answer(request_id)

    def finish(self, request_id: str) -> None:
        """vLLM ends a request before it hands over the last step's report, so ordered jobs stay."""
        if request_id in self._jobs and not self._jobs[request_id].ordered:
            self._answer(request_id, error="The request ended before its prefill.", retry=True)

    def refuse_all(self, why: str) -> None:
        for request_id in list(self._jobs):
            self._answer(request_id, error=why)

    def close(self) -> None:
        self._thread.shutdown()

    def _answer(self, request_id: str, error: str = "", retry: bool = False) -> None:
        job = self._jobs.pop(request_id)
        answer = replace(self._engine, adapter=job.adapter, error=error, retry=retry)
        shards = [] if error else [job.shards[rank] for rank in sorted(job.shards)]
        self._thread.submit(self._deliver, job.request.cache_salt, answer, shards)

    def _deliver(self, salt: str, answer: tickets.Answer, shards: list[bytes]) -> None:
        try:
            tickets.file_answer(self._folder, salt, answer, shards)
        except PrefixStoreError as error:
            with suppress(PrefixStoreError):
                tickets.file_answer(self._folder, salt, replace(answer, error=str(error)))
