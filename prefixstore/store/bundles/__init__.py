"""Stores published to a folder or an object store. docs/format.md specifies the bytes."""
