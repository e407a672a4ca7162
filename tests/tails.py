"""Learned states and the requests that paused for them, against the oracle. For any lane."""

import pytest

from engines import ROUNDING, tokens

ONE = {"max_tokens": 1}


def ask(engine, prompt, salt):
    name = engine.submit(prompt, salt, **ONE)
    return engine.finish()[name]


def check_a_pause(engine, length, wrong_by, rest=20):
    """The second request pauses after `length` tokens, and has `rest` more."""
    salt, prefix, block = f"pause {length} {rest}", tokens(length, "pause"), engine.block
    ask(engine, prefix + tokens(rest, "first"), salt)
    engine.forget()  # so that the teacher computes all of it, as the oracle does
    teacher = prefix + tokens(rest, "teacher")
    paused, state = ask(engine, teacher, salt), engine.learned(prefix, salt)
    is_left_to_vllm = length % block == 0 and engine.learner._caching.block
    assert (paused.cached, state is None) == (0, bool(is_left_to_vllm))
    if is_left_to_vllm:
        assert paused.same(engine.cold(teacher, **ONE))
        return
    assert paused.same(engine.cold(teacher, length, as_built=True, **ONE))

    request = [*prefix, 7, 8]
    hit, right = ask(engine, request, salt), engine.cold(request, length, as_built=True, **ONE)
    assert (hit.cached, hit.same(right)) == (length, True)

    # vLLM's own hit on the block that the teacher paused in, or on a later one.
    last_block_end = (len(teacher) - 1) // block * block
    if last_block_end > length and engine.learner._caching.block:
        follower = [*teacher[:last_block_end], 7, 8]
        own = ask(engine, follower, salt)
        assert own.cached == last_block_end
        assert own.distance(engine.cold(follower, **ONE)) < ROUNDING
        if last_block_end - length < block:
            assert own.same(engine.cold(follower, length, as_built=True, **ONE))

    engine.zero_learned(state)
    wrong = ask(engine, [*prefix, 7, 8], salt)
    assert (wrong.cached, wrong.distance(right) > wrong_by) == (length, True)


def check_a_tail(engine, new_tokens):
    """A state that starts from vLLM's blocks, and needs them."""
    block, salt, connector = engine.block, "tenant", engine.scheduler.connector
    length = block + new_tokens
    document = tokens(length, "document")
    request = [*document, 7, 8]
    right = engine.cold(request, length, **ONE)

    # It pauses at the block's end, as the oracle does, so vLLM's block has the oracle's bytes.
    engine.cold([*document, 1, 2], block, salt, **ONE)
    state = engine.learn(document, salt)
    assert (state.cost, state.entry.start) == (new_tokens, block)
    hit = ask(engine, request, salt)
    assert (hit.cached, hit.same(right)) == (length, True)

    def allocate_then_evict(*arguments, allocate=connector.update_state_after_alloc):
        allocate(*arguments)
        connector.scheduler_half._cache.forget(())

    # Once it has its blocks, the request keeps them.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(connector, "update_state_after_alloc", allocate_then_evict)
        hit = ask(engine, request, salt)
    assert (hit.cached, hit.same(right)) == (length, True)

    # An offer that vLLM did not take at once is void when the blocks have gone.
    name = engine.submit(request, salt, **ONE)
    (waiting,) = engine.scheduler.requests.values()
    assert connector.get_num_new_matched_tokens(waiting, block) == (new_tokens, False)
    with engine.missing("blocks_evicted"):
        miss = engine.finish()[name]
    assert (miss.cached, miss.same(engine.cold(request, **ONE))) == (0, True)
    assert ask(engine, request, salt).cached == length  # that miss has filled vLLM's cache again


def check_a_tail_inside_a_longer_text(engine, new_tokens, wrong_by):
    """vLLM holds attention blocks far past the state, and no recurrent state before it."""
    block, salt = engine.block, "longer text"
    length, document = block + new_tokens, tokens(3 * block + 9, "longer text")
    state = engine.learn(document[:length], salt)
    request = [*document[: 2 * block + 9], 7, 8]
    right = engine.cold(request, length, **ONE)
    ask(engine, document, salt)  # only a new text gets a checkpoint from us

    def after_the_document():
        engine.forget()
        assert ask(engine, document, salt).cached == 0
        name = engine.submit(request, salt, **ONE)
        (waiting,) = engine.scheduler.requests.values()
        assert engine.scheduler.kv_cache_manager.get_computed_blocks(waiting)[1] == 0
        return engine.finish()[name]

    hit = after_the_document()
    assert (hit.cached, hit.distance(right) < ROUNDING) == (length, True)
    own = ask(engine, request, salt)
    assert (own.cached, own.distance(right) < ROUNDING) == (2 * block, True)

    engine.zero_learned(state)
    wrong = after_the_document()
    assert (wrong.cached, wrong.distance(right) > wrong_by) == (length, True)


def check_interruptions(engine, length, rest):
    """The teacher is aborted or preempted after each of its steps, while another waits for it."""
    prefix = tokens(length, "interrupted")
    teacher, waiter = prefix + tokens(rest, "teacher"), [*prefix, 7, 8]
    right = {"teacher": engine.cold(teacher, **ONE), "waiter": engine.cold(waiter, **ONE)}
    interrupted = 0
    for how in ("abort", "preempt"):
        for steps in range(1, 10):
            salt = f"{how} {steps}"
            ask(engine, prefix + tokens(rest, "first"), salt)
            engine.forget()
            names = {"teacher": engine.submit(teacher, salt, **ONE)}
            names["waiter"] = engine.submit(waiter, salt, **ONE)
            answers = {}
            for _ in range(steps):
                answers |= engine.step()
            if names["teacher"] in answers:
                break
            interrupted += 1
            if how == "abort":
                engine.steps.abort_request([names.pop("teacher")])
            else:
                assert engine.llm.reset_prefix_cache(reset_running_requests=True)
            answers |= engine.finish()
            for role, name in names.items():
                assert answers[name].distance(right[role]) < ROUNDING
            ask(engine, waiter, salt)
            hit = ask(engine, waiter, salt)
            assert (hit.cached, hit.distance(right["waiter"]) < ROUNDING) == (length, True)
    assert interrupted >= 2
    assert not engine.scheduler.connector.scheduler._requests
