"""vLLM's CUDA platform, rehearsed on CPU tensors."""

import os
from contextlib import contextmanager

import pytest


@pytest.fixture(scope="session")
def start(tmp_path_factory):
    import portable
    from vllm.v1.worker.workspace import init_workspace_manager

    from engines import Engine
    from prefixstore.worker.kernel import KernelCopier
    from shapes import make_model

    tiny = make_model("tiny", tmp_path_factory.mktemp("model"))
    usual = {"max_num_seqs": 4, "max_model_len": 512, "kv_cache_memory_bytes": 2**24}

    @contextmanager
    def engine(connector=None, model=tiny, **options):
        # The CUDA worker does this, and the CPU worker does not.
        init_workspace_manager(portable.torch.device("cpu"))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("prefixstore.connector.worker_half.make_copier", KernelCopier)
            store = tmp_path_factory.mktemp("store")
            with Engine(model, store, connector, **usual | portable.ENGINE_ARGS | options) as it:
                assert type(it.scheduler).__base__.__name__ == "AsyncScheduler"
                yield it

    return engine


def pytest_ignore_collect(collection_path):
    return None if os.environ.get("LANE_CUDA") else True
