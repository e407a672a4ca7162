"""The model for the engine tests, which must run with or without the hub."""

import os

import pytest


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    from shapes import make_model, real_or_seeded

    if os.environ.get("LANE_CUDA"):
        return str(make_model("tiny", tmp_path_factory.mktemp("model")))
    named = os.environ.get("PREFIXSTORE_TEST_MODEL")
    return named or real_or_seeded("0.8B", tmp_path_factory.mktemp("model") / "seeded").name


@pytest.fixture
def model(checkpoint, monkeypatch):
    """pytest may run from an environment that is not activated, where vLLM would find no ninja."""
    from gpu_processes import search_path

    monkeypatch.setenv("PATH", search_path())
    return checkpoint
