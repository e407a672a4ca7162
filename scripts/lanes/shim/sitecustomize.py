"""What the test lanes change in every Python process. None of it is part of the product."""

import multiprocessing
import os
import sys
from types import SimpleNamespace

if os.environ.get("LANE_CPU_TRITON"):
    # vLLM uses Triton on CPU only if a backend called "cpu" exists. This one is never active.
    import triton.backends

    triton.backends.backends["cpu"] = SimpleNamespace(
        driver=SimpleNamespace(is_active=lambda: False),
        compiler=SimpleNamespace(supports_target=lambda target: False),
    )
    import quick_interpreter  # noqa: F401

if os.environ.get("LANE_FORK"):
    # On CPU vLLM spawns its engine, for OpenMP's sake, and so imports itself again. With one thread
    # it can fork, as it does on CUDA, and a server starts in two thirds of the time.
    get_context = multiprocessing.get_context
    multiprocessing.get_context = lambda method=None: get_context(method and "fork")

if os.environ.get("LANE_RARE_GC"):
    import rare_gc  # noqa: F401

if version := os.environ.get("LANE_VLLM_VERSION"):
    sys.modules["vllm._version"] = SimpleNamespace(__version__=version, __version_tuple__=(0, 1))
