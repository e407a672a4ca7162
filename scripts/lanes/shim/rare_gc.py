"""Importing this keeps Python's garbage collector away from what imports made.

vLLM's modules are millions of objects, and an engine collects a dozen times as it starts and ends.
Left alone, that takes half of a test's time.
"""

import atexit
import gc
import sys

MANY_MODULES = 300

collect, freeze = gc.collect, gc.freeze
modules_frozen = 0


def collect_what_is_new(generation=2):
    global modules_frozen
    if len(sys.modules) > modules_frozen + MANY_MODULES:
        modules_frozen = len(sys.modules)
        freeze()
    return collect(generation)


gc.collect = collect_what_is_new
gc.freeze = gc.unfreeze = lambda: None  # an engine would freeze itself, and later thaw everything
gc.set_threshold(200_000)
atexit.register(freeze)
