"""A learned state that is built warm and holds only its tail, against the oracle. For any lane."""

import pytest

from engines import tokens


def check_a_tail(engine, new_tokens, wrong_by):
    block, salt, connector = engine.block, "tenant", engine.scheduler.connector
    length = block + new_tokens
    document = tokens(length, "document")
    request = [*document, 7, 8]
    right = engine.cold(request, length, max_tokens=1)

    def ask():
        name = engine.submit(request, salt, max_tokens=1)
        return engine.finish()[name]

    # It pauses at the block's end, as the oracle does, so vLLM's block has the oracle's bytes.
    engine.cold([*document, 1, 2], block, salt, max_tokens=1)
    engine.learn(document, salt)
    engine.finish()
    (state,) = (s for s in engine.learner.states.by_id.values() if s.entry.length == length)
    assert (state.cost, state.slot.start, state.hits) == (new_tokens, block, 1)
    hit = ask()
    assert (hit.cached, hit.same(right)) == (length, True)

    def allocate_then_evict(*arguments, allocate=connector.update_state_after_alloc):
        allocate(*arguments)
        connector._scheduler._cache.forget()

    # Once it has its blocks, the request keeps them.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(connector, "update_state_after_alloc", allocate_then_evict)
        hit = ask()
    assert (hit.cached, hit.same(right)) == (length, True)

    # An offer that vLLM did not take at once is void when the blocks have gone.
    name = engine.submit(request, salt, max_tokens=1)
    (waiting,) = engine.scheduler.requests.values()
    assert connector.get_num_new_matched_tokens(waiting, block) == (new_tokens, False)
    with engine.missing("blocks_evicted"):
        miss = engine.finish()[name]
    assert (miss.cached, miss.same(engine.cold(request, max_tokens=1))) == (0, True)

    # That miss has filled vLLM's cache again. The negative control zeroes every copy of the tail.
    from vllm.distributed.kv_transfer import get_kv_transfer_group

    runtime = connector._scheduler.runtime
    for slot in filter(None, (state.slot, runtime.residency.ready(state.id))):
        get_kv_transfer_group()._worker._tiers.memory(slot).zero_()
    wrong = ask()
    assert wrong.cached == length
    assert wrong.distance(right) > wrong_by
