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
# vLLM freezes the heap when an engine has started, and unfreezes all of it when the engine ends.
# That would hand the modules back to the collector, so both calls do nothing here.
gc.freeze = gc.unfreeze = lambda: None
gc.set_threshold(200_000)
atexit.register(freeze)
