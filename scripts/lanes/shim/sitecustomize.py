"""Lets official vLLM run its Triton kernels in the interpreter on a machine with no GPU.

vLLM uses Triton on CPU only if a backend called "cpu" exists. This adds one that is never active.
"""

from types import SimpleNamespace

import triton.backends

triton.backends.backends["cpu"] = SimpleNamespace(
    driver=SimpleNamespace(is_active=lambda: False),
    compiler=SimpleNamespace(supports_target=lambda target: False),
)
