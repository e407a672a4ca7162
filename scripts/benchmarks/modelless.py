"""vLLM's real scheduler and cache manager with our real scheduler half, and no model.

The worker only reports, so no state is copied. `oracle.py` adds one that checks every copy.
"""

import itertools
import tempfile
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from modelless_setup import (
    MAX_TOKENS,
    PAGE_BYTES,
    Setup,
    as_with_drafter,
    cache_layout,
    vllm_config,
)
from traces import images_in, with_placeholders
from vllm.distributed.kv_transfer.kv_connector.utils import get_kv_connector_cache_layout
from vllm.multimodal.inputs import MultiModalFeatureSpec, MultiModalKwargsItem, PlaceholderRange
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from prefixstore.connector.envelopes import FromWorkers, Handshake, ToWorkers
from prefixstore.engine.parts import Parts
from prefixstore.engine.states.listings import Listing, Stored, Update
from prefixstore.protocol.media import Media
from prefixstore.protocol.orders import Captured, Fetch, Loaded, Report, Slot, Started, Tier
from prefixstore.protocol.tickets import Ticket, ToSpool
from prefixstore.store.pages import shard_bytes
from prefixstore.store.records import digest, pack_tokens

__all__ = ["MAX_TOKENS", "PAGE_BYTES", "ModellessEngine", "Setup"]

# For a modelled time, by arithmetic. A step reads all the weights once, however little it computes.
TOKEN_SECONDS, PASS_SECONDS, STEP_SECONDS = 12e-6, 70e-6, 3e-3
_HASH = get_hash_fn_by_name("sha256")
kv_cache_utils.init_none_hash(_HASH)


class SwitchedOffError(Exception):
    """A part of prefixstore has given up. A real engine would go on, and so hide the fault."""


@dataclass
class Cost:
    """What one request took, up to its first token."""

    cached: int = 0
    computed: int = 0
    steps: int = 0
    seconds: float = 0
    """Modelled."""


@dataclass
class Live:
    request: Any
    text: list[int]
    """Its prompt, and all that will follow."""
    salt: str | None
    when_done: Callable[[], None] | None
    first_step: int
    arrived: float


class ModellessEngine:
    def __init__(self, setup: Setup, other_connector: dict[str, Any] | None = None) -> None:
        """With `setup.connector`, the other one runs beside ours."""
        self.setup, self._folder = setup, tempfile.TemporaryDirectory()
        self.fingerprint = setup.fingerprint()
        self.live: dict[str, Live] = {}
        self.costs: dict[str, Cost] = {}
        self.computed = self.passes = 0
        """Prompt tokens, and the steps in which each request computed some."""
        self.steps = self.bytes_over_bus = self.preemptions = 0
        self.now = 0.0
        """Modelled seconds, which prefixstore's clock shows too."""
        self.seconds = 0.0
        """The CPU time of the scheduler's thread."""
        self.watch: Callable[[Any], None] = lambda scheduled: None
        self._in_flight: deque[tuple[Any, Any]] = deque()
        self._on_disk: deque[tuple[int, Fetch | Slot]] = deque()
        """Reads under way, with the step in which each ends."""
        self._numbers = itertools.count()
        with as_with_drafter(setup):
            self._start_scheduler(other_connector)
            self.parts = self._shake_hands(other_connector) if setup.connector else None

    @property
    def modelled_seconds(self) -> float:
        """The GPU's, for the prompts."""
        bus = self.bytes_over_bus / self.setup.bus_bytes_a_second
        return self.computed * TOKEN_SECONDS + self.passes * PASS_SECONDS + bus

    @property
    def steps_taken(self) -> list[int]:
        """By each request in the order of their arrival, until its first token."""
        return [each.steps for each in self.costs.values()]

    def close(self) -> None:
        self.scheduler.shutdown()
        self._folder.cleanup()

    def register(
        self,
        name: str,
        tokens: Sequence[int],
        common: bool = False,
        is_loaded: bool = False,
        build: int = 1,
    ) -> None:
        """It `is_loaded` if it was registered before the server started. Each `build` of one text
        stands for other bytes."""
        assert self.parts is not None
        whole = self.fingerprint.fitted(len(tokens))
        states: dict[str, Stored | None] = {}
        for length in filter(None, (whole, self.parts.caching.on_grid(whole))):
            packed = pack_tokens(with_placeholders(tokens[:length]))
            size = shard_bytes(self.fingerprint.groups, length)
            states[digest(packed)] = stored = Stored(f"{digest(packed)}/{build}", packed, size)
            self._on_stored(stored, common)
        self.parts.catalog.apply(Update({name: Listing(tuple(states), common=common)}, states))
        if is_loaded:
            for slot in self.parts.residency.fill(self.parts.catalog.entries_of([name])):
                self.parts.residency.finish_load(slot.revision, ok=True)
                self._on_loaded(slot)

    def unregister(self, name: str) -> None:
        assert self.parts is not None
        self.parts.catalog.apply(Update({name: None}))

    def build(self, tokens: Sequence[int]) -> Ticket:
        """Send the request that builds a state. Only `register` makes the engine serve one."""
        assert self.parts is not None
        prefix = tokens[: self.fingerprint.fitted(len(tokens))]
        ticket = Ticket(ToSpool("build-0"), pack_tokens(prefix))
        self.parts.tickets.file(ticket)
        self.add(prefix, salt=ticket.salt)
        return ticket

    def add(
        self,
        prompt: Sequence[int],
        reply: Sequence[int] = (0,),
        salt: str | None = None,
        when_done: Callable[[], None] | None = None,
        priority: int = 0,
        is_streamed: bool = False,
        **sampling: Any,
    ) -> Any:
        """A request that `is_streamed` stays open after its reply, for `send_more` or `abort`."""
        name = str(next(self._numbers))
        options = {"cache_salt": salt, "priority": priority, "resumable": is_streamed}
        request = self._send(name, prompt, reply, sampling, options)
        self.live[name] = Live(request, [*prompt, *reply], salt, when_done, self.steps, self.now)
        self.costs[name] = Cost()
        return request

    def send_more(self, name: str, more: Sequence[int], reply: Sequence[int]) -> None:
        """The next input of a streamed request, which takes the place of its last token."""
        live = self.live[name]
        live.text[-1:] = [*more, *reply]
        self._send(name, more, reply, {}, {"cache_salt": live.salt, "resumable": True})

    def abort(self, name: str) -> None:
        self.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)
        del self.live[name]

    def reset_cache(self, with_connector: bool) -> None:
        """As /reset_prefix_cache does when told to reset the running requests too."""
        while self._in_flight:
            self._take_output(*self._in_flight.popleft())
        self.scheduler.reset_prefix_cache(True, with_connector)

    @property
    def is_idle(self) -> bool:
        return not (self.live or self._in_flight)

    def run(self) -> None:
        while not self.is_idle:
            self.step()

    def run_until(self, moment: float) -> None:
        """In modelled time. The last step may end later."""
        while self.now < moment and not self.is_idle:
            self.step()
        self.now = max(self.now, moment)

    def step(self) -> None:
        """Under asynchronous scheduling, a step is scheduled while the one before it runs."""
        if self.live:
            started = time.thread_time()
            scheduled = self.scheduler.schedule()
            self.seconds += time.thread_time() - started
            self.steps += 1
            self.preemptions += len(scheduled.preempted_req_ids or ())
            self.watch(scheduled)
            self._in_flight.append((scheduled, self._execute(scheduled)))
        depth = 2 if self.setup.is_async and self.live else 1
        if len(self._in_flight) >= depth:
            self._take_output(*self._in_flight.popleft())
        if self.parts is not None and (parts := self.parts.telemetry.parts_off()):
            raise SwitchedOffError(f"These have switched themselves off: {', '.join(parts)}")

    def worker_output(self, metadata: Any) -> Any:
        """What the connector's worker half would report of a step: all that it was told to do."""
        if not isinstance(metadata, ToWorkers):
            return None
        orders = metadata.orders
        self.bytes_over_bus += sum(slot.size for _, slot in orders.learn if slot.tier != "device")
        self.bytes_over_bus += sum(source.size for source, _ in orders.promote)
        self.bytes_over_bus += sum(PAGE_BYTES for each in orders.inject if each.tier != "device")
        ends = self.steps + self.setup.load_steps
        self._on_disk += [(ends, each) for each in orders.fetch]
        self._on_disk += [(ends, each) for each in orders.load]
        report = Report(weights_checked=int(orders.check_weights))
        report.captured = [Captured(each.request, 0) for each in orders.capture]
        while self._on_disk and self._on_disk[0][0] <= self.steps:
            _, read = self._on_disk.popleft()
            report.loaded.append(Loaded(read.revision))
            if isinstance(read, Slot):
                self._on_loaded(read)
        news = None if report == Report() else FromWorkers(report)
        return KVConnectorOutput(kv_connector_worker_meta=news)

    def _on_stored(self, state: Stored, common: bool) -> None:
        """For a subclass that follows what states hold."""

    def _on_loaded(self, slot: Slot) -> None:
        """Likewise."""

    def _start_scheduler(self, other_connector: dict[str, Any] | None) -> None:
        setup = self.setup
        config = vllm_config(setup, Path(self._folder.name), other_connector)
        layout = cache_layout(setup, config)
        block, hashed = kv_cache_utils.resolve_kv_cache_block_sizes(layout, config)
        get_kv_connector_cache_layout(config)  # as vLLM's engine does
        kind = config.scheduler_config.get_scheduler_cls()
        manager = StructuredOutputManager(config)
        self.scheduler = kind(config, layout, manager, block_size=block, hash_block_size=hashed)
        # vLLM would size these from the model, which here has no vision tower.
        self.scheduler.max_num_encoder_input_tokens = setup.encoder_tokens
        self.scheduler.encoder_cache_manager = EncoderCacheManager(setup.encoder_tokens)
        self._hasher = None
        if setup.caching or config.kv_transfer_config:  # as in vLLM's engine
            self._hasher = kv_cache_utils.get_request_block_hasher(hashed, _HASH, setup.lookahead)

    def _shake_hands(self, other_connector: dict[str, Any] | None) -> Parts:
        setup, connector = self.setup, self.scheduler.connector
        roles = () if other_connector is None else (other_connector["kv_role"],)
        if other_connector is not None:
            connector = connector._ours
        capacity: dict[Tier, int] = {"device": setup.device_budget, "host": setup.host_budget}
        capacity["learned"] = setup.learn_budget if setup.learn else 0
        tokens_per_byte = 1 / (setup.bus_bytes_a_second * TOKEN_SECONDS)
        started = Started(self.fingerprint, capacity, tokens_per_byte=tokens_per_byte)
        handshake = Handshake(started, "/no/alarm", other_roles=roles)
        with mock.patch("prefixstore.connector.scheduler_half.monotonic", lambda: self.now):
            connector.set_xfer_handshake_metadata_pp_aware({(0, 0): handshake})
        parts: Parts = connector.scheduler_half.parts
        return parts

    def _send(
        self,
        name: str,
        prompt: Sequence[int],
        reply: Sequence[int],
        sampling: dict[str, Any],
        options: dict[str, Any],
    ) -> Any:
        params = SamplingParams(max_tokens=len(reply), ignore_eos=True, **sampling)
        options |= {
            "block_hasher": self._hasher,
            "arrival_time": self.steps + len(self.costs) / 1e9,
        }
        images = images_in(prompt)
        tokens = with_placeholders(prompt) if images else list(prompt)
        options["mm_features"] = [*map(_as_feature, images)]
        started = time.thread_time()
        request = Request(name, tokens, params, None, **options)
        self.scheduler.add_request(request)
        self.seconds += time.thread_time() - started
        return request

    def _execute(self, scheduled: Any) -> Any:
        before, sampled, answered, decoded = self.modelled_seconds, [], [], 0
        for name, tokens in scheduled.num_scheduled_tokens.items():
            live, cost = self.live[name], self.costs[name]
            end, prompt = live.request.num_computed_tokens, live.request.num_prompt_tokens
            of_prompt = max(0, min(end, prompt) - (end - tokens))
            self.computed += of_prompt
            self.passes += of_prompt > 0
            decoded += tokens - of_prompt
            if not cost.steps:
                cost.cached = cost.cached if cost.computed else end - tokens
                cost.computed += of_prompt
                answered += [name] if end >= prompt else []
            next_token = live.text[min(end, len(live.text) - 1)]
            sampled.append([] if live.request.is_prefill_chunk else [next_token])
        told = self.worker_output(scheduled.kv_connector_metadata)
        self.now += STEP_SECONDS + self.modelled_seconds - before + decoded * TOKEN_SECONDS
        for name in answered:
            self.costs[name].steps = self.steps - self.live[name].first_step
            self.costs[name].seconds = self.now - self.live[name].arrived
        names = list(scheduled.num_scheduled_tokens)
        return ModelRunnerOutput(req_ids=names, sampled_token_ids=sampled, kv_connector_output=told)

    def _take_output(self, scheduled: Any, output: Any) -> None:
        started = time.thread_time()
        self.scheduler.update_from_output(scheduled, output)
        self.seconds += time.thread_time() - started
        for name in output.req_ids:
            if (live := self.live.get(name)) is not None and live.request.is_finished():
                del self.live[name]
                if live.when_done is not None:
                    live.when_done()


def _as_feature(image: Media) -> Any:
    place = PlaceholderRange(image.offset, image.length)
    # vLLM refuses to encode an item that has no data.
    return MultiModalFeatureSpec(MultiModalKwargsItem.dummy(), "image", image.identifier, place)
