"""Prompts and states on disk. docs/format.md specifies the bytes."""
