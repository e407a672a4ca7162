"""A real vLLM under a version number that we have never seen."""

import pytest

from engines import Engine, connector_log, tokens
from prefixstore import PrefixStoreError
from prefixstore.worker.copier import BulkCopier

pytestmark = pytest.mark.engine
REQUEST = tokens(60, "untested")
SMALL = {"max_model_len": 256}


@pytest.fixture(autouse=True)
def log(monkeypatch):
    monkeypatch.setattr("vllm.__version__", "0.1.dev20073")
    with connector_log() as lines:
        yield lines


def disabled(engine):
    return set(+engine.metric("disabled", "reason"))


def test_hits_begin_only_after_a_proof(tmp_path, log):
    with Engine("qwen3.5-small", tmp_path, max_model_len=700) as engine:
        with engine.missing("untested_vllm"):
            engine.ask(REQUEST)
        assert disabled(engine) == {"unproved"}
        engine.register("p", REQUEST[:50])
        engine.register("q", REQUEST[:9])
        engine.assert_exact_hit(REQUEST, 50)
        assert not disabled(engine)
        assert engine.blocks_in_use() == 0
    assert sum("Hits agree with cold prefills" in line for line in log) == 1


def skipping_a_page(self, copies, real=BulkCopier.__call__):
    real(self, copies[1:])


def raising(self, copies):
    raise TypeError("copy_() got an unexpected keyword")


@pytest.mark.parametrize(
    ("fault", "reason"), [(skipping_a_page, "proof_failed"), (raising, "interface")]
)
def test_a_fault_in_the_copy_leaves_a_stock_engine(tmp_path, monkeypatch, log, fault, reason):
    monkeypatch.setattr(BulkCopier, "__call__", fault)
    with Engine("qwen3.5-small", tmp_path, **SMALL) as engine:
        engine.api.explain(engine.llm, {"prompt": "x"})
        answer = engine.ask(REQUEST)
        assert answer.cached == 0
        assert answer.same(engine.cold(REQUEST))
        assert disabled(engine) == {reason}
        assert engine.blocks_in_use() == 0
    assert any("as stock vLLM would" in line for line in log)


def test_an_interface_that_is_gone_leaves_a_stock_engine_or_is_fatal(tmp_path, monkeypatch, log):
    monkeypatch.delattr("vllm.v1.core.block_pool.BlockPool.evict_blocks")
    with Engine("llama", tmp_path, **SMALL) as engine:
        assert len(engine.ask(REQUEST).tokens) == 3
        assert disabled(engine) == {"interface"}
    assert any("evict_blocks" in line for line in log)
    with pytest.raises(AttributeError, match="evict_blocks"):
        Engine("llama", tmp_path, untested="fatal", **SMALL)


def test_the_operator_may_allow_hits_unproved_or_make_a_failed_proof_fatal(tmp_path, monkeypatch):
    with Engine("llama", tmp_path, untested="allow", **SMALL) as engine:
        engine.register("p", REQUEST[:50])
        engine.assert_exact_hit(REQUEST, 50)
    monkeypatch.setattr(BulkCopier, "__call__", skipping_a_page)
    with (
        Engine("llama", tmp_path, untested="fatal", **SMALL) as engine,
        pytest.raises(PrefixStoreError, match="from a cold prefill"),
    ):
        engine.register("p", REQUEST[:50])
