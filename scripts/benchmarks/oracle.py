"""A modelless engine that checks, in every step, what prefixstore promises.

- Each request runs on exactly its own prefix, and only on states that its salt may use.
- A learned hit ends at a place that the request's own tokens allow, and never inside an image.
- A request that we make wait keeps its slot.
- Requests go on finishing.
- Once all have finished, no block or record is left over.

Like every modelless engine, it also raises if a part of prefixstore switches itself off.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from modelless import ModellessEngine, Setup
from symbolic_worker import Chunk, Origin, SymbolicWorker, marks_of
from traces import images_in

from prefixstore.connector.envelopes import ToWorkers
from prefixstore.engine.states.listings import Stored
from prefixstore.protocol.orders import Orders, Slot
from prefixstore.store.records import revised_state, unpack_tokens

# What the manual promises, and so not taken from the code that it checks.
GRID = 16
# With no request finished or added for this many steps, the engine is stuck.
PATIENCE_STEPS = 4000


class OtherSaltError(Exception):
    """A request got a state that its salt may not use."""


class ForbiddenPlaceError(Exception):
    """The length of a hit depends on another client's text."""


class LostSlotError(Exception):
    """A later request took the slot of one that we made wait."""


class StuckError(Exception):
    """Requests have stopped finishing."""


class LeftOverError(Exception):
    """Something outlasts the request that it was for."""


class Oracle(ModellessEngine):
    def __init__(self, setup: Setup, user_header: Sequence[int] = ()) -> None:
        """`user_header` is what the template of `setup.tokenizer` writes before a user's words."""
        super().__init__(setup)
        self.counts: Counter[str] = Counter()
        """What it has had the chance to check."""
        self._user_header, self._worker = list(user_header), SymbolicWorker(setup)
        self._stored: dict[str, list[int]] = {}
        self._common: set[str] = set()
        """The stored states that have ever been registered for all salts, with whatever bytes."""
        self._marks: dict[str, list[int]] = {}
        self._made_to_wait: set[str] = set()
        self._progress, self._progress_step = (0, 0), 0
        if setup.connector:
            self._watch_for_waits()

    def check_nothing_is_left(self) -> None:
        """Call when the engine is idle."""
        scheduler = self.scheduler
        about_to_be_freed = sum(len(blocks) for _, blocks in scheduler.deferred_frees)
        free = scheduler.kv_cache_manager.block_pool.get_num_free_blocks() + about_to_be_freed
        left: dict[str, object] = {"blocks": self.setup.pages - 1 - free}  # less the null block
        if self.parts is not None:
            half = scheduler.connector.scheduler_half
            left["requests"] = [*half.scheduler._requests, *half._allocated, *half._running]
            left["claims"] = self.parts.loads._claims
        if left := {name: found for name, found in left.items() if found}:
            raise LeftOverError(str(left))

    def _watch_for_waits(self) -> None:
        connector = self.scheduler.connector
        ask = connector.get_num_new_matched_tokens

        def watched(request: Any, local: int) -> Any:
            offer, is_async = ask(request, local)
            if offer is None:
                self._made_to_wait.add(request.request_id)
            return offer, is_async

        connector.get_num_new_matched_tokens = watched

    def _on_stored(self, state: Stored, common: bool) -> None:
        self._stored[state.revision] = unpack_tokens(state.tokens)
        if common:
            self._common.add(revised_state(state.revision))

    def _on_loaded(self, slot: Slot) -> None:
        self._worker.load(slot, self._stored[slot.revision])

    def _execute(self, scheduled: Any) -> Any:
        metadata = scheduled.kv_connector_metadata
        orders = metadata.orders if isinstance(metadata, ToWorkers) else Orders()
        chunks = self._chunks(scheduled)
        hits = self._worker.run(scheduled, chunks, orders)
        for chunk in chunks:
            if chunk.name in hits:
                self._check_hit(chunk, hits[chunk.name])
        self._check_slots(scheduled)
        self._check_progress()
        self.counts["states learned"] += len(orders.learn)
        return super()._execute(scheduled)

    def _chunks(self, scheduled: Any) -> list[Chunk]:
        admitted = {each.req_id for each in scheduled.scheduled_new_reqs}
        admitted |= set(getattr(scheduled.scheduled_cached_reqs, "resumed_req_ids", ()))
        for name in scheduled.finished_req_ids:
            self._marks.pop(name, None)
        chunks = []
        for name, tokens in scheduled.num_scheduled_tokens.items():
            live = self.live[name]
            if name in admitted:
                self._marks[name] = marks_of(live.text)
            salt, end = live.salt, live.request.num_computed_tokens
            chunks.append(Chunk(name, self._marks[name], salt, end - tokens, end, name in admitted))
        return chunks

    def _check_hit(self, chunk: Chunk, origin: Origin) -> None:
        self.counts["learned hits" if origin.is_learned else "stored hits"] += 1
        if chunk.salt != origin.salt and revised_state(origin.revision) not in self._common:
            raise OtherSaltError(f"Request {chunk.name}, of salt {chunk.salt}, got {origin}.")
        if origin.is_learned:
            self._check_place(chunk.name, chunk.start)

    def _check_place(self, name: str, hit: int) -> None:
        text, header = self.live[name].text, self._user_header
        images = images_in(text)
        self.counts["hits past an image"] += any(each.end <= hit for each in images)
        is_at_a_turn = bool(header) and text[:hit][-len(header) :] == header
        self.counts["hits at a user's turn"] += is_at_a_turn
        lead = 0 if self.setup.splits_images else self.setup.lookahead  # as a drafter reads ahead
        is_at_an_edge = any(hit in (each.offset - lead, each.end) for each in images)
        is_inside = any(each.offset < hit < each.end for each in images)
        if is_inside or not (hit % GRID == 0 or is_at_a_turn or is_at_an_edge):
            raise ForbiddenPlaceError(f"Request {name} hit {hit} tokens.")

    def _check_slots(self, scheduled: Any) -> None:
        # vLLM admits a request that skips caches, whatever a connector says.
        waiting = self._made_to_wait - scheduled.num_scheduled_tokens.keys()
        self._made_to_wait = set()
        self.counts["waits"] += len(waiting)
        taken = len(self.scheduler.running) + self.scheduler.num_waiting_for_streaming_input
        if waiting and taken + len(waiting) > self.setup.slots:
            raise LostSlotError(
                f"{len(waiting)} requests wait for us, and {taken} of {self.setup.slots} slots are "
                "taken."
            )

    def _check_progress(self) -> None:
        if (progress := (len(self.costs), len(self.live))) != self._progress:
            self._progress, self._progress_step = progress, self.steps
        elif self.steps > self._progress_step + PATIENCE_STEPS:
            first = next(iter(self.live.values())).request
            raise StuckError(
                f"Request {first.request_id} is {first.status.name} at token "
                f"{first.num_computed_tokens} of {first.num_tokens}."
            )
