"""Deciding what becomes of each request. This class alone writes a request's record.

vLLM owns the loop, and calls these in each step, in this order:

    begin_step   once
    share        for a waiting request whose attention blocks it holds with no recurrent state
    decide       for each waiting request that it considers: a hit, a miss or a wait
    cut          for each chunk, which it may shorten
    admit        for each waiting request that it takes
    end_step     once, for the workers' orders

It cuts the running requests' chunks before it considers any waiting one. It may ask about a request
in many steps and drop any answer, so no hit or miss is counted before `end_step`. The other
parts are given frozen views, and give values back.
"""

from collections.abc import Iterator

from prefixstore.engine.admission import Admission, Decision
from prefixstore.engine.eligibility import ADVICE, Adapter, Miss, Wait, bar
from prefixstore.engine.held_up import is_held_up_by_us, most_steps_held_up
from prefixstore.engine.learning.lessons import Lesson, Teacher
from prefixstore.engine.learning.request_history import HistoryEntry
from prefixstore.engine.mixed_steps import WHY_NO_STATE
from prefixstore.engine.parts import Parts
from prefixstore.engine.request import Phase, Request, Running, Waiting
from prefixstore.engine.sharing import tokens_to_share
from prefixstore.engine.states.candidates import Candidates, find_candidates
from prefixstore.engine.states.catalog import Entry
from prefixstore.engine.states.copy_plan import Step
from prefixstore.engine.step_plan import Chunk, Reservation, SharedBlocks, StepPlan
from prefixstore.engine.view import RequestView
from prefixstore.protocol.orders import Orders, Report

# Or nested prefixes would make a request wait for one lesson after another.
MOST_LESSON_WAITS = 2


class Scheduler:
    def __init__(self, parts: Parts) -> None:
        self.parts = parts
        self.plan = StepPlan()
        self._requests: dict[str, Request] = {}

    def view_of(self, request_id: str) -> RequestView | None:
        """As of the request's last lookup, if it has had one."""
        request = self._requests.get(request_id)
        return None if request is None else request.view

    # One step

    def begin_step(self) -> None:
        """Take in what other threads have changed. Nothing is promised to vLLM at this moment."""
        if self.plan.has_begun:
            return
        self.plan.has_begun, parts = True, self.parts
        parts.telemetry.begin_step()
        parts.tickets.expire()
        parts.loads.follow_catalog()
        parts.loads.place_fetched()
        if parts.learner is not None and (dropped := parts.learner.drop_unwanted()):
            for request in self._requests.values():
                lesson = request.phase.lesson
                if lesson is not None and any(map(lesson.state.starts_with, dropped)):
                    _set_lesson(request.phase, None)

    def share(self, view: RequestView, others_can_share: bool, is_alone: bool) -> int:
        """How many of `view.local_tokens` the request keeps."""
        request, waiting = self._as_waiting(view)
        view, parts = request.view, self.parts
        is_unread = view.traits.adapter is Adapter.BEING_READ
        if is_unread or not waiting.may_share_blocks or self._doubts_cache(view):
            return 0
        candidates = self._candidates(view)
        tokens = tokens_to_share(
            view, candidates, parts.residency, parts.block, others_can_share, is_alone
        )
        self.plan.shared_blocks[view.id] = SharedBlocks(tokens, candidates)
        return tokens

    def decide(self, view: RequestView) -> Decision:
        """A hit, a miss or a wait. `_obstacle` has the reasons that do not depend on the request's
        tokens, and `_hit` has the others."""
        request, waiting = self._as_waiting(view)
        view = request.view
        self.plan.last_looked_up = view.id
        # Its pause is chosen anew at each lookup.
        waiting.lesson, waiting.pause = None, 0
        if not waiting.is_as_on_stock:
            if view.is_internal:
                waiting.pause = self.parts.trials.pause_for(view)
            elif self.parts.learner is not None:
                waiting.may_teach = self._may_teach(view)
        decision = self._obstacle(view, waiting) or self._hit(request, waiting)
        waiting.decision = decision
        if isinstance(decision, Wait):
            self._keep_place(view, view.local_tokens)
        elif waiting.pause or _hit_length(waiting) > view.local_tokens:
            self.plan.with_hit_or_pause.append(view.id)
        if request.history_entry is not None and (checkpoint := request.history_entry.checkpoint):
            self.plan.checkpoints[view.id] = checkpoint
        return decision

    def stop_sharing(self, request_id: str, local_tokens: int) -> None:
        """The request waits a step, and is then looked up without the blocks that `share` gave."""
        request = self._requests[request_id]
        assert isinstance(request.phase, Waiting)
        request.phase.may_share_blocks, request.is_delayed = False, True
        self._keep_place(request.view, local_tokens)

    def cut(self, request_id: str, start: int, end: int, is_running: bool) -> int:
        """Where the chunk from `start` is to end, which vLLM would end at `end`."""
        request = self._requests.get(request_id)
        if request is None or (end >= request.view.length and not request.phase.pause):
            return end
        view, phase, plan, chunking = request.view, request.phase, self.plan, self.parts.chunking
        # vLLM starts some chunks inside a block by itself, too.
        our_stops = _our_stops(phase)
        is_shortened = start in our_stops and chunking.is_inside_block(start)
        if start < phase.pause < end:
            end, is_shortened = chunking.towards_pause(view, start, phase.pause), True
        is_shortened |= end in (phase.pause, _checkpoint(request))

        plan.chunks[request_id] = Chunk(start, end, is_shortened, is_running)
        if (block := chunking.next_block(view, end)) is not None:
            plan.by_next_block[block] = request_id
        is_off_the_blocks_by_us = chunking.is_inside_block(start) and any(our_stops)
        if is_running and (is_shortened or is_off_the_blocks_by_us):
            plan.with_hit_or_pause.append(request_id)
        if phase.lesson is not None and end <= phase.pause:
            plan.lessons[request_id] = phase.lesson
        if end > start and (is_shortened or request.is_delayed):
            plan.reservations.append(Reservation(request_id, chunking.spared_blocks(view, start)))
            plan.extra_blocks += chunking.extra_blocks(view, end) if is_shortened else 0
        return end

    def admit(self, view: RequestView, external_tokens: int) -> None:
        """vLLM has given the request blocks, and takes so many tokens from us. It does so again
        after another connector's load, and for each further input of a streamed request."""
        request = self._requests.get(view.id) or self._as_waiting(view)[0]
        before = request.phase
        if external_tokens and _hit_length(before) != view.local_tokens + external_tokens:
            raise RuntimeError("vLLM took part of a state, which is valid only as a whole.")
        request.phase = Running(
            before.decision,
            before.pause,
            before.lesson,
            before.may_teach,
            external_tokens=external_tokens,
        )
        if self.plan.is_latest_waiter(view.id):  # vLLM lets no request wait that skips caches
            self.plan.waiters.pop()
        if view.is_internal:
            self.parts.captures.admit(view.id)

    def end_step(self, step: Step) -> Orders:
        """vLLM has settled what runs. Count it, order its copies and captures, and begin a plan."""
        self.begin_step()
        parts, plan = self.parts, self.plan
        orders = self._take_in(step)
        restarts = self._guard_progress(step)
        if parts.mixed_steps is not None:
            self._distrust_mixed_step(step)
        parts.captures.order(step, orders)
        if parts.learner is not None:
            parts.learner.end_step()
        for request_id, chunk in plan.chunks.items():
            if request_id in step.tokens:
                self._follow_chunk(self._requests[request_id], chunk, step, orders)
        # Only once a request is looked up: until then a sleeping engine's weights may be unmapped.
        orders.check_weights = plan.last_looked_up is not None and parts.weights.take_check()
        self.plan = StepPlan(restarts)
        return orders

    # Between steps

    def report(self, report: Report) -> None:
        """What the workers did in a step. Later steps may have been ordered since."""
        parts = self.parts
        parts.weights.note_answers(report.weights_checked)
        if report.weights_changed:
            self.stop_hits()
        for loaded in report.loaded:
            parts.loads.acknowledge(loaded)
        for captured in report.captured:
            parts.captures.receive(captured)
        parts.telemetry.timings(report)

    def finish(self, request_id: str) -> None:
        request, parts = self._requests.pop(request_id, None), self.parts
        parts.loads.release(request_id)
        if request is None or request.view.is_internal:
            parts.trials.finish(request_id)
            parts.captures.finish(request_id)

    def reset(self) -> None:
        """Forget all that came from clients' requests. Callers reset caches after changing weights,
        but also to sleep, so stored states hit again once the weights have been looked at."""
        self.parts.weights.doubt()
        self.parts.history.clear_all()
        self._forget_learned()

    def forget_media(self) -> None:
        """vLLM's own cache has been emptied, so a client's `uuid` may now name another image."""
        if self.parts.learner is not None:
            self.parts.learner.forget_media()

    def stop_hits(self) -> None:
        self.parts.weights.note_change()
        self.parts.captures.refuse_all(ADVICE[Miss.WEIGHTS_CHANGED])

    # Deciding

    def _as_waiting(self, view: RequestView) -> tuple[Request, Waiting]:
        """The request's record, with this view. A running one has been preempted."""
        if view.is_internal:
            view = self.parts.trials.as_asked(view)
        if (request := self._requests.get(view.id)) is None:
            request = self._requests[view.id] = Request(view, Waiting())
        request.view = view
        if not isinstance(request.phase, Waiting):
            request.phase = Waiting()
        return request, request.phase

    def _obstacle(self, view: RequestView, waiting: Waiting) -> Miss | Wait | None:
        """Why the request cannot hit now, whatever its tokens are."""
        parts = self.parts
        if view.traits.adapter is Adapter.BEING_READ:
            return Wait.ADAPTER
        if parts.trust.doubt and not view.is_internal:
            return parts.trust.refusal()
        if parts.weights.have_changed:
            self.stop_hits()  # for the builds that have arrived since
            return Miss.WEIGHTS_CHANGED
        if view.is_internal and view.id in parts.captures:
            parts.captures.begin(view.id, view.traits)
            return Miss.OPTED_OUT  # a capture checks the weights itself
        if parts.weights.are_in_doubt and not view.traits.skips_cache:
            return Wait.WEIGHTS
        if waiting.is_as_on_stock:
            parts.loads.release(view.id)
            return Miss.UNSCHEDULABLE
        return bar(view.traits)

    def _hit(self, request: Request, waiting: Waiting) -> Decision:
        """The longest state that the request can have, unless waiting would give it more."""
        view, parts = request.view, self.parts
        shared = self.plan.shared_blocks.get(view.id)
        candidates = self._candidates(view) if shared is None else shared.candidates
        if parts.injections.has_replaced_bytes(candidates.stored):
            parts.injections.note_cache_is_empty()
            self._forget_learned()
            return Wait.FLUSH
        if not view.is_internal and request.history_entry is None:
            request.history_entry = self._add_to_history(view, candidates)
        if self._waits_for_lesson(request, waiting, candidates):
            parts.loads.release(view.id)
            return Wait.LESSON
        decision = self._claim(view, waiting, candidates)
        if isinstance(decision, Wait):
            return decision
        hit_length = decision.length if isinstance(decision, Entry) else 0
        if self.plan.by_next_block and self._waits_for_sibling(request, hit_length):
            return Wait.SIBLING
        # It was given those blocks for a longer state, which was then not to be had.
        hit_ends_in_shared_blocks = shared is not None and 0 < hit_length <= shared.tokens
        if hit_ends_in_shared_blocks:
            self.stop_sharing(view.id, view.local_tokens)
            return Wait.UNSHARED
        return decision

    def _candidates(self, view: RequestView) -> Candidates:
        return find_candidates(view, self.parts.catalog, self.parts.learner, self.parts.caching)

    def _claim(self, view: RequestView, waiting: Waiting, candidates: Candidates) -> Decision:
        """The longest usable state that is in memory, or that is worth waiting for."""
        states = candidates.usable(view.local_tokens)
        if isinstance(states, Miss):
            return states
        if view.other_connectors_tokens:
            states = [each for each in states if each.length >= view.other_connectors_tokens]
            if not states:
                return Miss.OTHER_CONNECTOR
        decision = self.parts.loads.claim(view.id, states, waiting.loading_since)
        if decision is Wait.LOAD and waiting.loading_since is None:
            waiting.loading_since = self.parts.clock()
        return decision

    def _add_to_history(self, view: RequestView, candidates: Candidates) -> HistoryEntry | None:
        if self.parts.learner is None:
            return self.parts.avoidable.record(view, candidates.longest_stored)
        return self.parts.learner.see(view)

    def _waits_for_lesson(self, request: Request, waiting: Waiting, candidates: Candidates) -> bool:
        """Take up what the learner proposes, which gives this request or a running one a pause. No
        other code has a client's request pause."""
        view, parts = request.view, self.parts
        if parts.learner is None or request.history_entry is None:
            return False
        running = self._running_teachers()
        proposal = parts.learner.propose(
            view, request.history_entry, candidates, self.plan.lessons, running, waiting.may_teach
        )
        if proposal is None:
            return False
        teacher = self._requests[proposal.teacher_id]
        _set_lesson(teacher.phase, proposal.lesson)
        if teacher is request:
            return False
        self.plan.lessons[proposal.teacher_id] = proposal.lesson
        if waiting.lesson_waits >= MOST_LESSON_WAITS:
            return False
        waiting.lesson_waits += 1
        request.is_delayed = True
        self._keep_place(view, proposal.lesson.pause)
        return True

    def _running_teachers(self) -> Iterator[Teacher]:
        """The unfinished prefills of this step that could still be given a pause."""
        for request_id, chunk in self.plan.chunks.items():
            request = self._requests[request_id]
            is_free_to_teach = request.phase.may_teach and not request.phase.pause
            if is_free_to_teach and request.history_entry is not None:
                yield Teacher(request.view, request.history_entry, chunk.end)

    def _may_teach(self, view: RequestView) -> bool:
        # Another connector's load may yet fail, and leave the request with a wrong state.
        if view.other_connectors_tokens or not view.can_pause:
            return False
        return not (self._doubts_cache(view) and view.local_hit() > 0)

    def _doubts_cache(self, view: RequestView) -> bool:
        return self.parts.mixed_steps is not None and self.parts.mixed_steps.doubts_cache(view)

    def _waits_for_sibling(self, request: Request, hit_length: int) -> bool:
        """Whether an earlier request has yet to compute a block that this one needs too, because
        of us. On stock it would be cached by now. If this one went on, both would compute it."""
        view, plan, chunking = request.view, self.plan, self.parts.chunking
        if view.is_internal:
            return False
        blocks = chunking.blocks_to_compute(view, max(view.local_tokens, hit_length))
        sibling_id = next(filter(None, map(plan.by_next_block.get, blocks)), None)
        if sibling_id is None:
            return False
        sibling = self._requests[sibling_id]
        if not (plan.chunks[sibling_id].is_shortened or sibling.is_delayed):
            return False
        request.is_delayed = True
        self._keep_place(view, chunking.tokens_in_common(view, sibling.view))
        return True

    def _keep_place(self, view: RequestView, shared_tokens: int) -> None:
        """Keep a slot and blocks for a request that is to wait, and then share so many tokens."""
        if not self.plan.is_latest_waiter(view.id):
            spared = self.parts.chunking.spared_blocks(view, shared_tokens, shared_tokens)
            self.plan.waiters.append(view.id)
            self.plan.reservations.append(Reservation(view.id, spared))

    # Ending a step

    def _take_in(self, step: Step) -> Orders:
        """Count the step's new requests, and order their copies and any loads."""
        parts, admissions, clients = self.parts, [], []
        for request_id, cached_tokens in step.admitted.items():
            request = self._requests[request_id]
            phase = request.phase
            assert isinstance(phase, Running)
            shared = 0 if request.history_entry is None else request.history_entry.shared
            admission = Admission(
                request.view, phase.decision, phase.external_tokens, cached_tokens, shared
            )
            admissions.append(admission)
            if request.is_counted:
                continue
            request.is_counted = True
            if request.view.is_internal:
                parts.trials.admit(admission)
                parts.telemetry.count_internal(admission, parts.trials.is_check(request_id))
            else:
                clients.append((admission, request.history_entry))
        if clients:
            self._count(clients)
        copies = parts.injections.plan(admissions, step) if admissions else []
        for request_id in step.admitted:
            parts.loads.release(request_id)
        orders = parts.loads.take_orders()
        orders.inject, orders.idle = copies, not step.tokens
        if copies:
            parts.telemetry.count_copies(orders)
        return orders

    def _count(self, clients: list[tuple[Admission, HistoryEntry | None]]) -> None:
        parts, admissions = self.parts, [admission for admission, _ in clients]
        parts.telemetry.count(admissions)
        parts.log_advice.count(admissions)
        parts.avoidable.count(clients)
        if parts.learner is not None:
            parts.learner.count(admissions)

    def _follow_chunk(self, request: Request, chunk: Chunk, step: Step, orders: Orders) -> None:
        """For a chunk that runs in this step, which vLLM may have shortened after we did."""
        view, phase, parts = request.view, request.phase, self.parts
        request.is_delayed |= chunk.is_shortened
        if not (phase.pause and isinstance(phase, Running)):
            return
        reached = chunk.start + step.tokens[view.id]
        if reached == phase.pause:
            phase.paused_at = reached
            parts.trials.note_pause(view.id)
        if phase.lesson is not None and parts.learner is not None:
            parts.learner.follow(phase.lesson, view, reached, step, orders)
            if reached >= phase.pause:
                _set_lesson(phase, None)

    def _guard_progress(self, step: Step) -> list[str]:
        """Returns the running requests that are to start again."""
        restarts = []
        for request_id in self.plan.with_hit_or_pause:
            request = self._requests[request_id]
            is_held_up = request_id not in step.tokens and is_held_up_by_us(
                request_id, self.plan, not step.tokens, self.parts.would_fit
            )
            request.phase.steps_held_up = request.phase.steps_held_up + 1 if is_held_up else 0
            if request.phase.steps_held_up >= most_steps_held_up(request.view):
                if isinstance(request.phase, Running):
                    restarts.append(request_id)
                request.phase = Waiting(is_as_on_stock=True)
                if request.history_entry is not None:
                    request.history_entry.checkpoint = 0
        return restarts

    def _distrust_mixed_step(self, step: Step) -> None:
        assert self.parts.mixed_steps is not None
        views = [self._requests[request_id].view for request_id in step.tokens]
        for view in self.parts.mixed_steps.wronged(views):
            self.parts.captures.interrupt(view.id, WHY_NO_STATE)
            _distrust(self._requests[view.id].phase)

    def _forget_learned(self) -> None:
        """With what running requests would go on to teach."""
        if self.parts.learner is not None:
            self.parts.learner.forget_all()
            self.plan.lessons.clear()
            for request in self._requests.values():
                _distrust(request.phase)


def _set_lesson(phase: Phase, lesson: Lesson | None) -> None:
    phase.lesson = lesson
    phase.pause = 0 if lesson is None else lesson.pause


def _distrust(phase: Phase) -> None:
    """Capture no state from what the request has computed."""
    phase.may_teach = False
    if phase.lesson is not None:
        _set_lesson(phase, None)


def _hit_length(phase: Phase) -> int:
    return phase.decision.length if isinstance(phase.decision, Entry) else 0


def _our_stops(phase: Phase) -> tuple[int, int]:
    """Where its hit ends, and where it last paused. Either may be 0."""
    paused_at = phase.paused_at if isinstance(phase, Running) else 0
    return _hit_length(phase), paused_at


def _checkpoint(request: Request) -> int:
    return 0 if request.history_entry is None else request.history_entry.checkpoint
