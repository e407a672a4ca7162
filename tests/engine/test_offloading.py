"""Beside the real scheduler half of vLLM's OffloadingConnector. There is no model."""

from contextlib import closing
from dataclasses import replace

import pytest

from engines import tokens, vllm_is_before

if vllm_is_before(36):
    pytest.skip("needs vLLM 0.36 or later", allow_module_level=True)

from modelless import ModellessEngine, Setup
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import (
    MultiKVConnectorWorkerMetadata,
)
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
from vllm.v1.core.kv_cache_utils import get_group_id
from vllm.v1.outputs import KVConnectorOutput

pytestmark = [pytest.mark.engine, pytest.mark.latest]
B = 576
OURS = Setup(B, connector=True)
OFFLOADER = {
    "kv_connector": "OffloadingConnector",
    "kv_role": "kv_both",
    "kv_connector_extra_config": {"cpu_bytes_to_use": 2**32},
}
PREFIX = tokens(8000, "prefix")
CONVERSATION = PREFIX + tokens(3000, "conversation")


def beside(policy):
    extra = {"connectors": [OFFLOADER], "load_policy": policy}
    return {"kv_connector": "MultiConnector", "kv_role": "kv_both"} | {
        "kv_connector_extra_config": extra
    }


class Offloading(ModellessEngine):
    """Its offloader's worker finishes each job in the step that brings it."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.loads = []

    def worker_output(self, metadata):
        *ours, theirs = getattr(metadata, "metadata", [metadata])
        self.loads += [list(job.dst_spec.block_ids) for job in theirs.load_jobs.values()]
        done = OffloadingWorkerMetadata(dict.fromkeys([*theirs.load_jobs, *theirs.store_jobs], 1))
        if ours:
            report = super().worker_output(ours[0]).kv_connector_worker_meta
            done = MultiKVConnectorWorkerMetadata((report, done))
        received = {job.req_id for job in theirs.load_jobs.values() if not job.sync}
        return KVConnectorOutput(finished_recving=received, kv_connector_worker_meta=done)

    def computes(self, prompt):
        before = self.computed
        self.add(prompt)
        self.run()
        return self.computed - before

    def settle(self):
        """Saves are ordered, and then reported, in later steps."""
        for number in range(3):
            self.computes(tokens(5, number))

    def offload_conversation(self):
        """Leaves vLLM only the prefix's attention blocks, and the offloader the conversation."""
        if self.parts:
            self.register("p", PREFIX)
        self.computes(CONVERSATION)
        self.settle()
        self.scheduler.reset_prefix_cache()
        self.computes(PREFIX + tokens(24, "another"))


def most_blocks_in_use(engine):
    with closing(engine):
        engine.register("p", PREFIX)
        pool, used = engine.scheduler.kv_cache_manager.block_pool, []
        engine.watch = lambda _: used.append(pool.num_gpu_blocks - pool.get_num_free_blocks())
        for number in range(32):
            engine.add(PREFIX + tokens(24, number))
        engine.run()
        assert engine.computed == 32 * 24
        return max(used)


@pytest.mark.parametrize("policy", [None, "range_aware"])
def test_hits_share_their_attention_blocks_as_they_do_alone(policy):
    alone = most_blocks_in_use(ModellessEngine(OURS))
    assert most_blocks_in_use(Offloading(OURS, beside(policy))) == alone < 32 * len(PREFIX) // B


@pytest.mark.parametrize("policy", [None, "range_aware"])
def test_the_offloader_serves_what_it_would_without_us(policy):
    def resume(engine):
        with closing(engine):
            engine.offload_conversation()
            engine.loads.clear()
            return engine.computes([*CONVERSATION, 7]), [*map(len, engine.loads)]

    computed, loads = resume(Offloading(OURS, beside(policy)))
    assert computed == resume(Offloading(replace(OURS, connector=False), OFFLOADER))[0] < B
    # It is told of no shared block, and so loads them all.
    assert loads == [len(CONVERSATION) // B + Setup.recurrent_groups]


def test_a_request_that_the_offloader_serves_past_our_state_loses_no_step():
    document = tokens(6 * B + 9, "document")

    def steps(engine):
        with closing(engine):
            if engine.parts:
                engine.register("p", document[: 2 * B + 96], is_loaded=True)
            engine.computes(document)
            engine.settle()
            pool = engine.scheduler.kv_cache_manager.block_pool
            cached = (block for block in pool.blocks if block.block_hash is not None)
            recurrent = (
                each for each in cached if get_group_id(each.block_hash) < Setup.recurrent_groups
            )
            pool.evict_blocks({block.block_id for block in recurrent})
            assert engine.computes([*document, 5]) == 10
            return engine.steps_taken[-1]

    stock = Offloading(replace(OURS, connector=False), OFFLOADER)
    assert steps(Offloading(OURS, OFFLOADER)) == steps(stock)


def test_the_offloader_keeps_its_polling_and_sees_every_block_that_is_reused(monkeypatch):
    with closing(Offloading(OURS, OFFLOADER)) as engine:
        multi, seen, steps = engine.scheduler.connector, [], []
        assert multi.supports_transfer_polling
        assert not multi.has_unordered_loads

        def note(step, build=multi._others[0].build_connector_meta):
            seen.extend(step.new_block_ids_to_zero or ())
            return build(step)

        monkeypatch.setattr(multi._others[0], "build_connector_meta", note)
        engine.register("p", PREFIX[:100])
        engine.watch = steps.append
        assert engine.computes([*PREFIX[:100], 7]) == 1
        assert len(seen) == 1
        assert not any(step.new_block_ids_to_zero for step in steps)
        # With no state of a whole block there is nothing to share, so its lookups are stock's.
        assert not multi.supports_divergent_local_hybrid_hits


@pytest.mark.parametrize("is_remote_prefill", [False, True])
def test_a_request_that_the_offloader_serves_does_not_wait_for_good(is_remote_prefill):
    with closing(Offloading(OURS, OFFLOADER)) as engine:
        engine.offload_conversation()
        request = engine.add([*CONVERSATION, 7])
        request.kv_transfer_params = {"do_remote_prefill": is_remote_prefill}
        for _ in range(4):
            engine.step()
        assert request.is_finished()


def test_a_neighbour_that_can_share_is_told_of_attention_blocks_as_on_stock(monkeypatch):
    with closing(Offloading(OURS, OFFLOADER)) as engine:
        (neighbour,), told = engine.scheduler.connector._others, []

        def note(request, local):
            told.append(local)
            return 0, False

        monkeypatch.setattr(type(neighbour), "supports_divergent_local_hybrid_hits", True)
        engine.computes(PREFIX)
        monkeypatch.setattr(neighbour, "get_num_new_matched_tokens", note)
        engine.computes([*PREFIX[: 5 * B + 9], 7])
        assert told == [5 * B]


def test_standing_down_while_the_offloader_looks_leaves_no_request_waiting(monkeypatch):
    monkeypatch.setattr("prefixstore.connector.front.is_tested", lambda version: False)
    with closing(Offloading(OURS, OFFLOADER)) as engine:
        multi = engine.scheduler.connector
        engine.offload_conversation()
        request = engine.add([*CONVERSATION, 7])
        with monkeypatch.context() as patch:
            patch.setattr(multi._others[0], "get_num_new_matched_tokens", lambda *_: (None, False))
            engine.step()
        multi._ours._stand_down(RuntimeError())
        for _ in range(4):
            engine.step()
        assert request.is_finished()
