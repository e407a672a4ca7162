"""Prompts and states on disk and in bundles. docs/format.md specifies the bytes."""
