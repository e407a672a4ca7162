"""Importing this makes Triton's interpreter faster, by skipping work that changes no result."""

import dataclasses

from triton.runtime import interpreter

# The interpreter checks integer arithmetic for overflow, but uses the result only in debug mode.
builder = interpreter.interpreter_builder
builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

# It patches triton.language for a launch, and again for every function that the kernel calls.
# Within one launch, once for each module is enough.
launch, patch_language = interpreter.GridExecutor.__call__, interpreter._patch_lang
patched_for = set()


def launch_afresh(self, *args, **kwargs):
    patched_for.clear()
    return launch(self, *args, **kwargs)


def patch_once_for_each_module(function):
    if function.__module__ in patched_for:
        return None
    patched_for.add(function.__module__)
    return patch_language(function)


interpreter.GridExecutor.__call__ = launch_afresh
interpreter._patch_lang = patch_once_for_each_module
